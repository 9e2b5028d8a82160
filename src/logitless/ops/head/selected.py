"""The logits of a few selected ids for each token, and their part in the gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.head.types import Epilogue, GradCoefficients
from logitless.ops.head.objective import Softmax
from logitless.ops.head.routes.torch_rows import apply_epilogue
from logitless.ops.matmul import at_least_fp32, spans


class Entries(NamedTuple):
    """Exact dlogits at `ids`, which replace the route's. Adding to its rounded ones would lose a small `1 - p`."""

    ids: Tensor
    values: Tensor

    def write(self, block: Tensor, rows: slice, columns: slice) -> None:
        ids, values = self.ids[rows] - columns.start, self.values[rows].to(block.dtype)
        inside = (ids >= 0) & (ids < block.shape[1])
        # A mask's size would have to be read from the device. So an id outside the block repeats a write of its row:
        # that of an id inside, or else column 0's own value.
        has_any, first = inside.max(1, keepdim=True)
        filler_id = torch.where(has_any, ids.gather(1, first), 0)
        filler_value = torch.where(has_any, values.gather(1, first), block[:, :1])
        block.scatter_(1, torch.where(inside, ids, filler_id), torch.where(inside, values, filler_value))


def selected_logits(
    terms: Sequence[tuple[Tensor, Tensor, torch.dtype]],
    epilogue: Epilogue,
    index: Tensor | None,
    ids: Tensor,
    in_torch: bool,
    scratch_bytes: int,
) -> Tensor:
    """Return the logits at `ids` [tokens, K], and 0 for an id that is not among the terms' rows."""
    _, w, dtype = terms[0]
    inside = (ids >= 0) & (ids < len(w))
    ids = ids.clamp(0, len(w) - 1)
    dots = _dots_in_torch
    if not in_torch:
        from logitless.kernels.head.gather_dot import gather_dot as dots
    acc = torch.zeros_like(ids, dtype=at_least_fp32(dtype))
    for x, w, _ in terms:
        weight = w.to(dtype).contiguous()
        # A token's input is gathered and cast; in torch, so are the weight's rows, and then multiplied.
        token_bytes = 3 * acc.itemsize * x.shape[1] * (1 + in_torch * ids.shape[1])
        for rows in spans(len(ids), max(1, scratch_bytes // (2 * token_bytes))):
            acc[rows] += dots((x[rows] if index is None else x[index[rows]]).to(dtype), weight, ids[rows])
    # fp16 routes round their logits, and a probability must come from the logit that its sum was made of.
    acc = acc.half().float() if dtype == torch.float16 else acc
    bias = None if epilogue.bias is None else epilogue.bias[ids]
    return torch.where(inside, apply_epilogue(acc, epilogue._replace(bias=bias)), 0)


def _dots_in_torch(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    dtype = at_least_fp32(x.dtype)
    return (w[ids].to(dtype) * x[:, None].to(dtype)).sum(-1)


def selected_gradient(
    z: Tensor, ids: Tensor, upstream: Tensor, coeffs: GradCoefficients, softmax: Softmax, epilogue: Epilogue
) -> Tensor:
    """Return the whole dlogits at `ids` [tokens, K]: their own `upstream` gradient plus what `coeffs` give there."""
    stats, is_target = softmax.stats, ids == softmax.labels[:, None]
    z = torch.where(is_target, stats.target_logit[:, None], z)
    log_p = (z - stats.shift[:, None] - softmax.total.log()[:, None]).clamp(min=-1000)
    p = log_p.exp()
    dz = coeffs.hard[:, None] * torch.where(is_target, -(stats.rest / softmax.total)[:, None], p)
    dz += _sum_over_equal(ids, upstream)
    if coeffs.soft is not None:
        dz += p * coeffs.soft[:, None]
    if coeffs.entropy is not None:
        dz += p * log_p * coeffs.entropy[:, None]
    if coeffs.flat is not None:
        dz -= coeffs.flat[:, None]
    return dz * epilogue.scale * (1 if epilogue.cap is None else 1 - (z / epilogue.cap).square())


def _sum_over_equal(ids: Tensor, values: Tensor) -> Tensor:
    """Sum `values` over a row's equal ids, in fp64 so that the order of a GPU's atomic additions does not show."""
    first = torch.searchsorted(ids.sort(1).values, ids)
    exact = values.to(hardware.widest_float(values.device))
    sums = torch.zeros_like(exact).scatter_add_(1, first, exact)
    return sums.gather(1, first).to(values.dtype)
