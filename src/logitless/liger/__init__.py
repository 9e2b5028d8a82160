"""Liger Kernel's names, with its arguments and return values, over this package's ops. Liger need not be installed.

Whatever came from `liger_kernel.transformers`, `liger_kernel.chunked_loss`, `liger_kernel.ops` or a module inside them
comes from here.
"""

import importlib
import importlib.util
from typing import Any

from logitless.liger.absent import reason_for
from logitless.liger.chunked_loss import (
    LigerFusedLinearCosineSimilarityFunction,
    LigerFusedLinearCPOFunction,
    LigerFusedLinearDPOFunction,
    LigerFusedLinearGRPOFunction,
    LigerFusedLinearKTOFunction,
    LigerFusedLinearORPOFunction,
    LigerFusedLinearSimPOFunction,
    liger_fused_linear_cosine,
    liger_fused_linear_cpo,
    liger_fused_linear_dpo,
    liger_fused_linear_grpo,
    liger_fused_linear_kto,
    liger_fused_linear_orpo,
    liger_fused_linear_simpo,
)
from logitless.liger.cross_entropy import CrossEntropyOutput, LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss
from logitless.liger.distances import (
    LigerFusedCETVDFunction,
    LigerFusedCETVDLoss,
    LigerJSD,
    LigerJSDFunction,
    LigerKLDIVLoss,
    LigerKLDivLossFunction,
    LigerTVDLoss,
    LigerTVDLossFunction,
    liger_jsd,
    liger_kl_div,
    liger_tvd,
)
from logitless.liger.distillation import (
    LigerFusedLinearCosineSimilarityLoss,
    LigerFusedLinearJSD,
    LigerFusedLinearJSDLoss,
    LigerFusedLinearKLDivLoss,
)
from logitless.liger.experts import LigerExperts, LigerFusedMoEFunction
from logitless.liger.grpo import LigerFusedLinearGRPOLoss
from logitless.liger.layer_calls import (
    LigerFusedAddRMSNormFunction,
    LigerFusedGateUpSiLUMulFunction,
    LigerGELUMulFunction,
    LigerMLPFunction,
    LigerRMSNormFunction,
    LigerSiLUMulFunction,
    liger_fused_add_rms_norm,
    liger_geglu,
    liger_rms_norm,
    liger_swiglu,
)
from logitless.liger.layers import LigerFusedAddRMSNorm, LigerGEGLUMLP, LigerRMSNorm, LigerSwiGLUMLP
from logitless.liger.log_probs import (
    LigerFusedLinearScaledCrossEntropyFunction,
    LigerFusedLinearScaledCrossEntropyTPFunction,
    LigerVocabParallelCrossEntropy,
    liger_fused_linear_scaled_cross_entropy_tp,
)
from logitless.liger.loss_calls import (
    LigerCrossEntropyFunction,
    LigerFusedLinearCrossEntropyFunction,
    LigerFusedLinearJSDFunction,
    LigerFusedLinearKLDivFunction,
    LigerVocabParallelCEFunction,
    liger_cross_entropy,
    liger_fused_linear_cross_entropy,
    liger_fused_linear_jsd,
    liger_fused_linear_kl_div,
)
from logitless.liger.model_layers import (
    LigerBlockSparseTop2MLP,
    LigerFalconH1MLP,
    LigerFalconH1SwiGLUMLP,
    LigerGEGLUMLPForGemma4,
    LigerHunyuanV1SwiGLUMLP,
    LigerMLP,
    LigerPhi3SwiGLUMLP,
    LigerQwen3MoeSwiGLUMLP,
    LigerRMSNormForGemma,
    LigerRMSNormForGemma2,
    LigerRMSNormForGemma3,
    LigerRMSNormForGemma4,
    LigerRMSNormForGlm4,
    LigerRMSNormForMuseGlimmer,
    LigerRMSNormForMuseGlimmerTextCentered,
    LigerRMSNormForOlmo2,
    LigerRMSNormForQwen3Next,
    LigerSwiGLUMLPForMuseGlimmer,
)
from logitless.liger.preference import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)
from logitless.liger.rope import (
    LigerLlama4RopeFunction,
    LigerQwen2VLMRopeFunction,
    LigerRopeFunction,
    LigerStridedRopeFunction,
    liger_llama4_text_rotary_pos_emb,
    liger_llama4_vision_rotary_pos_emb,
    liger_multimodal_rotary_pos_emb,
    liger_qwen2vl_mrope,
    liger_rope,
    liger_rotary_pos_emb,
    liger_rotary_pos_emb_gpt_oss,
    liger_rotary_pos_emb_vision,
)
from logitless.liger.tiled_mlp import LigerTiledGEGLUMLP, LigerTiledMLPFunction, LigerTiledSwiGLUMLP, apply_tiled_mlp
from logitless.liger.torch_layers import (
    LigerEmbedding,
    LigerEmbeddingFunction,
    LigerGroupNorm,
    LigerGroupNormFunction,
    LigerLayerNorm,
    LigerLayerNormFunction,
    LigerReLUSquared,
    LigerReLUSquaredFunction,
    LigerSoftmax,
    LigerSoftmaxFunction,
    liger_group_norm,
    liger_layer_norm,
    liger_relu_squared,
    liger_softmax,
)

__all__ = [
    "CrossEntropyOutput",
    "LigerBlockSparseTop2MLP",
    "LigerCrossEntropyFunction",
    "LigerCrossEntropyLoss",
    "LigerEmbedding",
    "LigerEmbeddingFunction",
    "LigerExperts",
    "LigerFalconH1MLP",
    "LigerFalconH1SwiGLUMLP",
    "LigerFusedAddRMSNorm",
    "LigerFusedAddRMSNormFunction",
    "LigerFusedCETVDFunction",
    "LigerFusedCETVDLoss",
    "LigerFusedGateUpSiLUMulFunction",
    "LigerFusedLinearCPOFunction",
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCosineSimilarityFunction",
    "LigerFusedLinearCosineSimilarityLoss",
    "LigerFusedLinearCrossEntropyFunction",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearDPOFunction",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOFunction",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDFunction",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKLDivFunction",
    "LigerFusedLinearKLDivLoss",
    "LigerFusedLinearKTOFunction",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOFunction",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearScaledCrossEntropyFunction",
    "LigerFusedLinearScaledCrossEntropyTPFunction",
    "LigerFusedLinearSimPOFunction",
    "LigerFusedLinearSimPOLoss",
    "LigerFusedMoEFunction",
    "LigerGEGLUMLP",
    "LigerGEGLUMLPForGemma4",
    "LigerGELUMulFunction",
    "LigerGroupNorm",
    "LigerGroupNormFunction",
    "LigerHunyuanV1SwiGLUMLP",
    "LigerJSD",
    "LigerJSDFunction",
    "LigerKLDIVLoss",
    "LigerKLDivLossFunction",
    "LigerLayerNorm",
    "LigerLayerNormFunction",
    "LigerLlama4RopeFunction",
    "LigerMLP",
    "LigerMLPFunction",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen2VLMRopeFunction",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerRMSNorm",
    "LigerRMSNormForGemma",
    "LigerRMSNormForGemma2",
    "LigerRMSNormForGemma3",
    "LigerRMSNormForGemma4",
    "LigerRMSNormForGlm4",
    "LigerRMSNormForMuseGlimmer",
    "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerRMSNormForOlmo2",
    "LigerRMSNormForQwen3Next",
    "LigerRMSNormFunction",
    "LigerReLUSquared",
    "LigerReLUSquaredFunction",
    "LigerRopeFunction",
    "LigerSiLUMulFunction",
    "LigerSoftmax",
    "LigerSoftmaxFunction",
    "LigerStridedRopeFunction",
    "LigerSwiGLUMLP",
    "LigerSwiGLUMLPForMuseGlimmer",
    "LigerTVDLoss",
    "LigerTVDLossFunction",
    "LigerTiledGEGLUMLP",
    "LigerTiledMLPFunction",
    "LigerTiledSwiGLUMLP",
    "LigerVocabParallelCEFunction",
    "LigerVocabParallelCrossEntropy",
    "apply_tiled_mlp",
    "is_transformers_available",
    "liger_cross_entropy",
    "liger_fused_add_rms_norm",
    "liger_fused_linear_cosine",
    "liger_fused_linear_cpo",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_dpo",
    "liger_fused_linear_grpo",
    "liger_fused_linear_jsd",
    "liger_fused_linear_kl_div",
    "liger_fused_linear_kto",
    "liger_fused_linear_orpo",
    "liger_fused_linear_scaled_cross_entropy_tp",
    "liger_fused_linear_simpo",
    "liger_geglu",
    "liger_group_norm",
    "liger_jsd",
    "liger_kl_div",
    "liger_layer_norm",
    "liger_llama4_text_rotary_pos_emb",
    "liger_llama4_vision_rotary_pos_emb",
    "liger_multimodal_rotary_pos_emb",
    "liger_qwen2vl_mrope",
    "liger_relu_squared",
    "liger_rms_norm",
    "liger_rope",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss",
    "liger_rotary_pos_emb_vision",
    "liger_softmax",
    "liger_swiglu",
    "liger_tvd",
]

_APPLY = "apply_liger_kernel_to_"


def is_transformers_available() -> bool:
    return importlib.util.find_spec("transformers") is not None


def __getattr__(name: str) -> Any:
    """Import the names that need transformers, which the losses and layers do without."""
    if name in ("AutoLigerKernelForCausalLM", "_apply_liger_kernel", "_apply_liger_kernel_to_instance"):
        return getattr(importlib.import_module("logitless.liger.models"), name)
    if name.startswith(_APPLY):
        function = importlib.import_module("logitless.liger.models").function_for(name.removeprefix(_APPLY))
        if function is not None:
            return function
    if (reason := reason_for(name)) is not None:
        # Not an AttributeError, whose message `from ... import` would drop.
        raise ImportError(f"logitless.liger has no {name}: {reason}")
    raise AttributeError(f"module 'logitless.liger' has no attribute {name!r}")
