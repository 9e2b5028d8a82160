"""The ops behind torch's fused attention, and its variable-length flash kernel."""

from collections.abc import Callable
from typing import Any

import torch

_FUSED = {
    "aten::_flash_attention_forward",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
}
"""As a dispatch mode sees them. One that is not listed is only recomputed."""


def _find_flash_varlen() -> Callable[..., Any] | None:
    """The public `torch.nn.attention.varlen` calls this op, but has no dropout and is missing from older versions."""
    op = getattr(getattr(torch.ops.aten, "_flash_attention_forward", None), "default", None)
    names = [argument.name for argument in op._schema.arguments] if op is not None else []
    leading = ["query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    named = {"dropout_p", "is_causal", "return_debug_mask", "scale", "window_size_left", "window_size_right"}
    return op if names[: len(leading)] == leading and named <= set(names) else None


flash_varlen = _find_flash_varlen()
"""None if the op has gone or changed. Attention then runs in plain torch."""


def is_attention_without_dropout(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    schema = getattr(op, "_schema", None)
    if schema is None or schema.name not in _FUSED:
        return False
    names = [each.name for each in schema.arguments]
    return "dropout_p" in names and not (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p")
