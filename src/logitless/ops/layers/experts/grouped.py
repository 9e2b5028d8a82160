"""Matmuls in which each expert has its own run of rows. They run inside an autograd Function."""

from typing import NamedTuple

from torch import Tensor

from logitless.kernels.layers.experts_types import Routing


class Rows(NamedTuple):
    """An operand with a row for each slot, in the routing's order."""

    tensor: Tensor
    gather: bool = False
    """Whether `tensor` has a row for each token instead, which stands for all of that token's slots."""


def matmul(
    x: Rows,
    weight: Tensor,
    routing: Routing,
    bias: Tensor | None = None,
    update: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
) -> Tensor:
    """Return `(x @ weight[e].T + xa @ b[e].T) * scale + bias[e]` for each row's expert e. `update` is xa and b."""
    from logitless.kernels.layers import experts_matmul as kernel

    out = x.tensor.new_empty(len(routing.slots), weight.shape[1])
    kernel.matmul(out, x.tensor, weight, routing, x.gather, None if bias is None else bias.contiguous(), update, scale)
    return out


def gradient(left: Rows, right: Rows, routing: Routing) -> Tensor:
    """Return `left.T @ right` over each expert's rows, `[experts, left's width, right's width]`."""
    from logitless.kernels.layers import experts_matmul as kernel

    out = left.tensor.new_empty(len(routing.starts) - 1, left.tensor.shape[1], right.tensor.shape[1])
    kernel.gradient(out, left.tensor, right.tensor, routing, (left.gather, right.gather))
    return out
