"""Load a frozen base in 4 bits, experts included, through bitsandbytes."""

from typing import Any

import torch
from transformers import AutoConfig

from logitless.finetune.model.pretrained import Pretrained
from logitless.hf.layers.experts.loading import nf4_config


def stored_quantization(architecture: Any) -> str | None:
    """Name the way in which a checkpoint with this config is quantised already."""
    if not (stored := getattr(architecture, "quantization_config", None)):
        return None
    if stored.get("load_in_4bit"):
        return stored.get("bnb_4bit_quant_type", "fp4")
    return "int8" if stored.get("load_in_8bit") else stored.get("quant_method", "an unknown method")


def quantization_options(source: Pretrained, quantize: str | None, compute: torch.dtype | None) -> dict[str, Any]:
    """Return `from_pretrained`'s options for `quantize`, with matmuls in `compute` or else in the stored dtype."""
    if quantize is None or stored_quantization(architecture := source.load(AutoConfig)):
        return {}
    return {"quantization_config": nf4_config(compute or architecture.dtype, bnb_4bit_quant_type=quantize)}


def keep_trainable(model: Any) -> None:
    """On some CPUs bitsandbytes repacks a weight at its first evaluation, after which it has no backward pass."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
