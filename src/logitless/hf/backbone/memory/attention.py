"""Keeping attention's output in a layer that is otherwise recomputed.

Attention's time grows with the square of a row's length, and its output only with the length. The kernel's results are
caught below autograd, so a recomputation builds the same graph from them. Only the attention function runs in this
mode, which would slow the host down and keep the other ops from reusing their buffers.
"""

from typing import Any

import torch

from logitless.compat.attention import is_attention_without_dropout
from logitless.compat.dispatch import TorchDispatchMode


class KeptAttention(TorchDispatchMode):
    """One layer's call. Attention with dropout is computed again, since skipping it would shift the later masks."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[tuple[Any, ...]] = []
        self._next = 0

    def rewind(self) -> None:
        """Start a pass over the layer."""
        self._next = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_attention_without_dropout(op, args, kwargs):
            return op(*args, **kwargs)
        if self._next == len(self._results):
            self._results.append(op(*args, **kwargs))
        self._next += 1
        # New tensors each time, since autograd makes them outputs of its node.
        return tuple(each.detach() if torch.is_tensor(each) else each for each in self._results[self._next - 1])
