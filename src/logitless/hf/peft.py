"""PEFT's layers that change the head's arithmetic, so that the linear inside them cannot fuse alone."""

from typing import Any

import torch

from logitless.hf.head import sharding
from logitless.hf.head.call import Call
from logitless.hf.head.fused import fuse


def lora_obstacle(layer: Any) -> str | None:
    for name in active(layer, layer.lora_A):
        if name in layer.lora_variant:
            return f"the head's LoRA is a variant ({type(layer.lora_variant[name]).__name__})"
        if layer.lora_bias.get(name):
            return "the head's LoRA has a bias"
    return None


def lora_forward(layer: Any, call: Call, hidden: torch.Tensor) -> torch.Tensor | None:
    """LoRA as a low-rank term of the fused op. Each factor comes from its own module's call."""
    names = active(layer, layer.lora_A)
    if not names:
        return None
    downs, ups = [], []
    for name in names:
        cast = layer._cast_input_dtype(hidden, layer.lora_A[name].weight.dtype)
        down = sharding.whole(layer.lora_A[name](layer.lora_dropout[name](cast)))
        identity = torch.eye(down.shape[-1], dtype=down.dtype, device=down.device)
        downs.append(down * layer.scaling[name])
        ups.append(sharding.whole(layer.lora_B[name](identity)).T)
    down, up = (downs[0], ups[0]) if len(names) == 1 else (torch.cat(downs, -1), torch.cat(ups, -1))
    call.low_rank = down, up
    output = layer.base_layer(hidden)
    call.low_rank = None
    # If the linear declined, `output` is its logits without the adapter, and PEFT's own forward starts again.
    return None if call.result is None else output


def trainable_tokens_forward(layer: Any, call: Call, hidden: torch.Tensor) -> torch.Tensor | None:
    """This layer never calls the linear inside it: it builds a weight with the trained rows, and projects."""
    names = active(layer, layer.trainable_tokens_delta)
    if not names:
        return None
    layer._check_overlapping_tokens(names)
    return fuse(call, layer.base_layer, hidden, layer.get_merged_weights(names))


def active(layer: Any, adapters: Any) -> list[str]:
    """With no adapter at work PEFT's own forward calls the linear inside, after any unmerging that is due."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in adapters]
