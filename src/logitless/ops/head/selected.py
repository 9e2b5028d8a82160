"""The logits of a few chosen ids for each token, and their part in the gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, Pull
from logitless.ops.head.objective import Softmax
from logitless.ops.head.routes.torch_rows import apply_tail
from logitless.ops.matmul import spans, widened


class Entries(NamedTuple):
    """Values that replace the route's in a block. Adding to its rounded ones would lose `1 - p` for likely ids."""

    ids: Tensor
    values: Tensor

    def write(self, block: Tensor, rows: slice, columns: slice) -> None:
        ids, values = self.ids[rows] - columns.start, self.values[rows].to(block.dtype)
        inside = (ids >= 0) & (ids < block.shape[1])
        # A mask's size would have to be read from the device. So an id outside the block repeats a write of its row:
        # that of an id inside, or else column 0's own value.
        has_any, first = inside.max(1, keepdim=True)
        spare_id = torch.where(has_any, ids.gather(1, first), 0)
        spare_value = torch.where(has_any, values.gather(1, first), block[:, :1])
        block.scatter_(1, torch.where(inside, ids, spare_id), torch.where(inside, values, spare_value))


def picked_logits(
    terms: Sequence[tuple[Tensor, Tensor, torch.dtype]],
    tail: Epilogue,
    index: Tensor | None,
    ids: Tensor,
    in_torch: bool,
    scratch_bytes: int,
) -> Tensor:
    """0 for an id that is not among the terms' rows."""
    _, w, dtype = terms[0]
    inside = (ids >= 0) & (ids < len(w))
    ids = ids.clamp(0, len(w) - 1)
    dots = _dots_in_torch
    if not in_torch:
        from logitless.kernels.head.gather_dot import picked_dots as dots
    products = torch.zeros_like(ids, dtype=widened(dtype))
    for x, w, _ in terms:
        weight = w.to(dtype).contiguous()
        # A token's input is gathered and cast; in torch, so are the weight's rows, and then multiplied.
        token_bytes = 3 * products.itemsize * x.shape[1] * (1 + in_torch * ids.shape[1])
        for rows in spans(len(ids), max(1, scratch_bytes // (2 * token_bytes))):
            products[rows] += dots((x[rows] if index is None else x[index[rows]]).to(dtype), weight, ids[rows])
    # fp16 routes round their logits, and a probability must come from the logit that its sum was made of.
    products = products.half().float() if dtype == torch.float16 else products
    bias = None if tail.bias is None else tail.bias[ids]
    return torch.where(inside, apply_tail(products, tail._replace(bias=bias)), 0)


def _dots_in_torch(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    dtype = widened(x.dtype)
    return (w[ids].to(dtype) * x[:, None].to(dtype)).sum(-1)


def picked_gradient(z: Tensor, ids: Tensor, upstream: Tensor, pull: Pull, softmax: Softmax, tail: Epilogue) -> Tensor:
    """The whole gradient at `ids`: the logits' own `upstream` one, and what `pull` gives there."""
    stats, is_target = softmax.stats, ids == softmax.labels[:, None]
    z = torch.where(is_target, stats.target_logit[:, None], z)
    log_p = (z - stats.shift[:, None] - softmax.total.log()[:, None]).clamp(min=-1000)
    p = log_p.exp()
    dz = pull.hard[:, None] * torch.where(is_target, -(stats.rest / softmax.total)[:, None], p)
    dz += _sum_over_equal(ids, upstream)
    if pull.soft is not None:
        dz += p * pull.soft[:, None]
    if pull.tilt is not None:
        dz += p * log_p * pull.tilt[:, None]
    if pull.flat is not None:
        dz -= pull.flat[:, None]
    return dz * tail.scale * (1 if tail.cap is None else 1 - (z / tail.cap).square())


def _sum_over_equal(ids: Tensor, values: Tensor) -> Tensor:
    """In fp64, so that the order of a GPU's atomic additions does not show."""
    first = torch.searchsorted(ids.sort(1).values, ids)
    sums = torch.zeros_like(values, dtype=torch.float64).scatter_add_(1, first, values.double())
    return sums.gather(1, first).to(values.dtype)
