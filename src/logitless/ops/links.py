"""Saving for the backward pass first, and computing the result afterwards.

Checkpointing stops recomputing at the last tensor saved, but a Function saves only when its forward has ended. So one
Function saves and returns a link, which has the result's shape and no memory, and a second computes the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Compute = Callable[[], Tensor]


def new_link(like: Tensor, width: int) -> Tensor:
    return like.new_empty_strided((*like.shape[:-1], width), (0,) * like.dim())


def result_or_link(compute: Compute | None, like: Tensor, width: int) -> Tensor:
    """What the forward of a Function that is given to `apply_saving_first` returns."""
    # A Function's result that is a view, as `F.linear`'s can be, may not be edited in place.
    return new_link(like, width) if compute is None else compute().detach()


def apply_saving_first(function: Any, compute: Compute, *arguments: Any) -> Tensor:
    """Outside a backward pass nothing is being recomputed, and the host is spared the second Function.

    But not under a dispatch mode: that of selective checkpointing must see the same ops in both passes.
    """
    if torch._C._current_graph_task_id() == -1 and not torch._C._len_torch_dispatch_stack():
        return function.apply(compute, *arguments)
    return _Fill.apply(function.apply(None, *arguments), compute)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, compute: Compute) -> Tensor:
        return result_or_link(compute, link, link.shape[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None
