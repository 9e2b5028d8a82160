"""Matmuls in which each expert has its own run of rows. They run inside an autograd Function."""

from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels import layers as kernels
from logitless.kernels.layers.experts_types import Routing

_ZEROES_EMPTY_GROUPS = torch.__version__ >= "2.11"
"""The first version whose grouped matmul is known to write zeros for an expert without rows."""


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
    out = x.tensor.new_empty(len(routing.slots), weight.shape[1])
    kernels.experts_matmul.matmul(
        out, x.tensor, weight, routing, x.gather, None if bias is None else bias.contiguous(), update, scale
    )
    return out


def gradient(left: Rows, right: Rows, routing: Routing) -> Tensor:
    """Return `left.T @ right` over each expert's rows, `[experts, left's width, right's width]`."""
    if _prefers_torch(left, right):
        rows = [each.tensor.index_select(0, routing.tokens) if each.gather else each.tensor for each in (left, right)]
        return torch.nn.functional.grouped_mm(rows[0].T, rows[1], offs=routing.starts[1:])
    out = left.tensor.new_empty(len(routing.starts) - 1, left.tensor.shape[1], right.tensor.shape[1])
    kernels.experts_matmul.gradient(out, left.tensor, right.tensor, routing, (left.gather, right.gather))
    return out


def _prefers_torch(left: Rows, right: Rows) -> bool:
    """On Hopper torch's kernel takes 30% less time than one that gathers along its sum, which can pay for a copy."""
    tensor, widths = left.tensor, [each.tensor.shape[1] for each in (left, right)]
    if not (_ZEROES_EMPTY_GROUPS and tensor.dtype is torch.bfloat16 and hardware.is_hopper(tensor.device)):
        return False
    return min(widths) > 64 and widths[left.gather] >= 1024 and not any(width % 8 for width in widths)
