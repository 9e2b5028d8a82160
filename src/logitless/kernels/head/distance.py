"""Distances between two distributions that already exist, entry by entry; one program a row.

With `p = exp(x)`, `q = exp(y)` and `m = (1 - beta) * p + beta * q`:

    kl           y * (log(max(y, eps)) - x)                                dx = -y
    forward_kl   q * (y - x)                                               dx = -q
    reverse_kl   p * (x - y)                                               dx = p * (x - y + 1)
    jsd          beta * q * (y - log m) + (1 - beta) * p * (x - log m)     dx = (1 - beta) * p * (x - log m)
    tvd          abs(x - y) / 2                                            dx = sign(x - y) / 2

Each launch reads x and y once, and computes in fp32. The gradient is rounded once.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.head.divergence import weighted
from logitless.kernels.launch import launch
from logitless.kernels.math import exp
from logitless.kernels.tiles import row_tile


@triton.jit
def _term_and_slope(x, y, beta, eps, KIND: tl.constexpr):
    if KIND == "kl":
        term, slope = weighted(y, tl.log(tl.maximum(y, eps)) - x), -y
    elif KIND == "forward_kl":
        term, slope = weighted(exp(y), y - x), -exp(y)
    elif KIND == "reverse_kl":
        term = weighted(exp(x), x - y)
        slope = term + exp(x)
    elif KIND == "jsd":
        peak = tl.maximum(x, y)
        log_m = peak + tl.log((1.0 - beta) * exp(x - peak) + beta * exp(y - peak))
        slope = weighted((1.0 - beta) * exp(x), x - log_m)
        term = slope + weighted(beta * exp(y), y - log_m)
    else:
        term, slope = 0.5 * tl.abs(x - y), tl.where(x == y, 0.0, tl.where(x > y, 0.5, -0.5))
    return term, slope


@triton.jit
def _distance_rows(
    x_ptr, y_ptr, out_ptr, counted_ptr, upstream_ptr, width, beta, eps,
    KIND: tl.constexpr, SUMMED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    counted, total = width, tl.zeros((BLOCK,), tl.float32)
    if counted_ptr is not None:
        counted = tl.load(counted_ptr + row).to(tl.int32) * width
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at, inside = row * width + columns, columns < width
        x = tl.load(x_ptr + at, columns < counted, 0.0).to(tl.float32)
        y = tl.load(y_ptr + at, columns < counted, 0.0).to(tl.float32)
        term, slope = _term_and_slope(x, y, beta, eps, KIND)
        if upstream_ptr is not None:
            term = slope * (tl.load(upstream_ptr + row) if SUMMED else tl.load(upstream_ptr + at, inside))
        term = tl.where(columns < counted, term, 0.0)
        if SUMMED and upstream_ptr is None:
            total += term
        else:
            tl.store(out_ptr + at, term, inside)
    if SUMMED and upstream_ptr is None:
        tl.store(out_ptr + row, tl.sum(total))


def distance_rows(
    x: Tensor,
    y: Tensor,
    out: Tensor,
    counted: Tensor | None,
    upstream: Tensor | None,
    kind: str,
    beta: float,
    eps: float,
    summed: bool,
) -> None:
    """Write the terms [rows, width] to `out`, or their sums [rows]. Given their `upstream` gradient, write dx.

    Every tensor is contiguous. Rows that are not `counted` [rows] give 0, and are not read.
    """
    (height, width), tile = x.shape, row_tile(x.shape[1])
    arguments = x, y, out, counted, upstream, width, float(beta), float(eps), kind, summed, tile.columns
    launch(_distance_rows, height, *arguments, warps=2 * tile.warps)
