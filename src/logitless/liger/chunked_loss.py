"""The calls of `liger_kernel.chunked_loss.functional`, and their `Function` classes.

`logitless.liger` has them too, but for the JSD's two: there Liger's other loss of the same names comes first.
"""

from logitless.liger.distillation import LigerFusedLinearCosineSimilarityLoss, LigerFusedLinearJSDLoss
from logitless.liger.grpo import LigerFusedLinearGRPOLoss
from logitless.liger.loss_calls import as_call, as_function
from logitless.liger.preference import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)

_PAIRED = "_input weight target bias"
_REFERENCE = "ref_input ref_weight ref_bias"
_DISTILLED = (
    "student_input student_weight teacher_input teacher_weight true_labels student_bias teacher_bias weight_hard_loss "
    "weight_soft_loss beta ignore_index temperature compiled chunk_size return_soft_hard_loss"
)

liger_fused_linear_dpo = as_call(
    LigerFusedLinearDPOLoss,
    "liger_fused_linear_dpo",
    f"{_PAIRED} {_REFERENCE} ignore_index beta compute_nll_loss compiled use_ref_model average_log_prob chunk_size "
    "loss_type label_smoothing discopop_tau alpha",
)
liger_fused_linear_cpo = as_call(
    LigerFusedLinearCPOLoss,
    "liger_fused_linear_cpo",
    f"{_PAIRED} ignore_index beta alpha label_smoothing compute_nll_loss compiled average_log_prob chunk_size",
)
liger_fused_linear_simpo = as_call(
    LigerFusedLinearSimPOLoss,
    "liger_fused_linear_simpo",
    f"{_PAIRED} ignore_index beta alpha label_smoothing compute_nll_loss compiled gamma chunk_size",
    compute_nll_loss=False,
)
liger_fused_linear_orpo = as_call(
    LigerFusedLinearORPOLoss,
    "liger_fused_linear_orpo",
    f"{_PAIRED} ignore_index beta compute_nll_loss nll_target compiled chunk_size",
)
liger_fused_linear_kto = as_call(
    LigerFusedLinearKTOLoss,
    "liger_fused_linear_kto",
    f"_input weight target preference_labels bias {_REFERENCE} kl ignore_index beta compiled use_ref_model "
    "average_log_prob chunk_size",
    use_ref_model=True,
)
liger_fused_linear_grpo = as_call(
    LigerFusedLinearGRPOLoss,
    "liger_fused_linear_grpo",
    "_input weight selected_token_ids attention_mask advantages bias ref_per_token_logps old_per_token_logps "
    f"{_REFERENCE} beta epsilon_low epsilon_high loss_type max_completion_length importance_sampling_level "
    "sapo_temperature_pos sapo_temperature_neg temperature compiled use_ref_model chunk_size vllm_is_ratio delta "
    "use_bias_correction_kl vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg num_items_in_batch",
)
liger_fused_linear_jsd = as_call(LigerFusedLinearJSDLoss, "liger_fused_linear_jsd", _DISTILLED)
liger_fused_linear_cosine = as_call(LigerFusedLinearCosineSimilarityLoss, "liger_fused_linear_cosine", _DISTILLED)

LigerFusedLinearDPOFunction = as_function("LigerFusedLinearDPOFunction", liger_fused_linear_dpo)
LigerFusedLinearCPOFunction = as_function("LigerFusedLinearCPOFunction", liger_fused_linear_cpo)
LigerFusedLinearSimPOFunction = as_function("LigerFusedLinearSimPOFunction", liger_fused_linear_simpo)
LigerFusedLinearORPOFunction = as_function("LigerFusedLinearORPOFunction", liger_fused_linear_orpo)
LigerFusedLinearKTOFunction = as_function("LigerFusedLinearKTOFunction", liger_fused_linear_kto)
LigerFusedLinearGRPOFunction = as_function("LigerFusedLinearGRPOFunction", liger_fused_linear_grpo)
LigerFusedLinearJSDFunction = as_function("LigerFusedLinearJSDFunction", liger_fused_linear_jsd)
LigerFusedLinearCosineSimilarityFunction = as_function(
    "LigerFusedLinearCosineSimilarityFunction", liger_fused_linear_cosine
)
