"""Saving for the backward pass first, and computing the result afterwards.

Checkpointing stops recomputing at the last tensor saved, but a Function saves only when its forward has ended. So one
Function saves and returns a link, which has the result's shape and no memory, and `fill` computes the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def new_link(like: Tensor, width: int) -> Tensor:
    return like.new_empty_strided((*like.shape[:-1], width), (0,) * like.dim())


def fill(link: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """What `compute` returns, with its gradient sent to `link`."""
    return _Fill.apply(link, compute)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute().detach()  # A Function's result that is a view, as `F.linear`'s can be, may not be edited.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None
