"""torch's variable-length flash attention."""

from collections.abc import Callable
from typing import Any

import torch


def _find_flash_varlen() -> Callable[..., Any] | None:
    """The public `torch.nn.attention.varlen` calls this op, but has no dropout and is missing from older versions."""
    op = getattr(getattr(torch.ops.aten, "_flash_attention_forward", None), "default", None)
    names = [argument.name for argument in op._schema.arguments] if op is not None else []
    leading = ["query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    named = {"dropout_p", "is_causal", "return_debug_mask", "scale", "window_size_left", "window_size_right"}
    return op if names[: len(leading)] == leading and named <= set(names) else None


flash_varlen = _find_flash_varlen()
"""None if the op has gone or changed. Attention then runs in plain torch."""
