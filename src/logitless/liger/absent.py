"""The names of Liger that have no counterpart here, and why."""

import re

_RESEARCH = (
    "DyT|dyt|MHC|mhc|PolyNorm|poly_norm|Sparsemax|sparsemax|MultiTokenAttention|multi_token_attention|AttnRes|attn_res|"
    "FusedNeighborhoodAttention|fused_neighborhood_attention|ModulatedRMSNorm|modulated_rms_norm"
)
_REASONS = {
    rf"(Liger|liger_)?({_RESEARCH})\w*": "it is a research layer that no supported model uses",
    r"ISCorrection|\w+(ScoreCentering|score_centering)\w*": (
        "it is a research loss. logitless.linear_log_probs gives its terms, with score_ids for the sampler's top k"
    ),
    "triton_grpo_loss|GrpoLossFunction|fused_selective_log_softmax": (
        "it starts from logits. LigerFusedLinearGRPOLoss and logitless.linear_log_probs need none"
    ),
    "LigerORPOTrainer": "TRL's own ORPOTrainer runs on the fused head after logitless.patch(model)",
    r"LigerMegatron\w+|apply_liger_kernel_to_megatron": "Megatron's layers are not supported",
    "LigerExpertParallelFusedMoe": "there is no kernel for experts that are spread over ranks",
    r"[a-z]\w+_(forward|backward)": "it is half of one of Liger's autograd Functions. Call that Function's apply",
}


def reason_for(name: str) -> str | None:
    return next((reason for pattern, reason in _REASONS.items() if re.fullmatch(pattern, name)), None)
