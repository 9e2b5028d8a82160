"""`y = x / sqrt(mean(x * x) + eps) * (offset + weight)` for each row, in fp32.

`STEPWISE` also rounds to x's dtype before the weight, as Llama's norm does.

The forward reads x and writes y. The backward reads x and dy and writes dx: it recomputes each RMS, which moves no
bytes. Each of its programs keeps its own partial sum of dweight, so the result does not depend on timing.

All tensors but the weight have one layout, in which the rows follow each other in memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware, tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.rounding import fp8_scale, to_fp8
from logitless.kernels.layers.types import Fp8Rows

SUM_ROWS, SUM_COLUMNS = tl.constexpr(512), tl.constexpr(16)


@triton.jit
def _scale(weight_ptr, offset, columns, WIDTH: tl.constexpr):
    if weight_ptr is None:
        scale = tl.full(columns.shape, 1.0, tl.float32)
    else:
        scale = tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32) + offset
    return scale


@triton.jit
def _inverse_rms(x, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)


@triton.jit(do_not_specialize=["height"])
def _rms_norm(
    x_ptr, weight_ptr, residual_ptr, y_ptr, total_ptr, rounded_ptr, scales_ptr, height, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPWISE: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * WIDTH + columns, (rows < height) & (columns < WIDTH)
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        # The backward sees only the rounded sum, so that is what gets normalised.
        total = (x + tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + at, total, inside)
        x = total.to(tl.float32)
    normed = x * _inverse_rms(x, eps, WIDTH)
    if STEPWISE:
        normed = normed.to(x_ptr.dtype.element_ty).to(tl.float32)
    y = (normed * _scale(weight_ptr, offset, columns, WIDTH)).to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + at, y, inside)
    if rounded_ptr is not None:
        y = y.to(tl.bfloat16).to(tl.float32)  # As a kernel of its own would read it, also under autocast.
        scales = fp8_scale(tl.max(tl.abs(y), 1, keep_dims=True))
        tl.store(scales_ptr + rows, scales, rows < height)
        tl.store(rounded_ptr + at, to_fp8(y, 1.0 / scales), inside)


@triton.jit(do_not_specialize=["height"])
def _rms_norm_backward(
    x_ptr, weight_ptr, dy_ptr, dtotal_ptr, dx_ptr, partials_ptr, height, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)[None, :]
    scale = _scale(weight_ptr, offset, columns, WIDTH)
    partial = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(height, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = rows * WIDTH + columns, (rows < height) & (columns < WIDTH)
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
        # With eps = 0 a row past the end would put 0 * inf into the partial sum.
        inverse = tl.where(rows < height, _inverse_rms(x, eps, WIDTH), 0.0)
        normed = x * inverse
        along = dy * normed
        dx = (dy * scale - normed * (tl.sum(along * scale, 1, keep_dims=True) / WIDTH)) * inverse
        if dtotal_ptr is not None:
            dx += tl.load(dtotal_ptr + at, inside, 0.0).to(tl.float32)
        tl.store(dx_ptr + at, dx, inside)
        if partials_ptr is not None:
            partial += along
    if partials_ptr is not None:
        at = tl.program_id(0).to(tl.int64) * WIDTH + columns
        tl.store(partials_ptr + at, tl.sum(partial, 0, keep_dims=True), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _sum_dweight(partials_ptr, dweight_ptr, count, WIDTH: tl.constexpr):
    columns = tl.program_id(0) * SUM_COLUMNS + tl.arange(0, SUM_COLUMNS)
    total = tl.zeros((SUM_ROWS, SUM_COLUMNS), tl.float32)
    for start in range(0, count, SUM_ROWS):
        rows = start + tl.arange(0, SUM_ROWS)[:, None]
        total += tl.load(
            partials_ptr + rows * WIDTH + columns[None, :], (rows < count) & (columns < WIDTH)[None, :], 0.0
        )
    tl.store(dweight_ptr + columns, tl.sum(total, 0), columns < WIDTH)


def forward(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
    stepwise: bool,
    rounded: Fp8Rows | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return `y`, and `x + residual` if there is a residual. `x` is [..., width] and `weight` [width].

    Any `rounded` is filled with y in FP8.
    """
    width = x.shape[-1]
    height, tile = x.numel() // width, tiles.norm_tile(width)
    y, total = torch.empty_like(x, dtype=dtype), None if residual is None else torch.empty_like(x)
    numbers = height, eps, offset, width, tile.rows, tile.columns, stepwise
    outputs = y, total, *(rounded or (None, None))
    launch(_rms_norm, -(-height // tile.rows), x, weight, residual, *outputs, *numbers, warps=tile.warps)
    return y, total


def backward(
    x: Tensor, weight: Tensor | None, dy: Tensor, dtotal: Tensor | None, eps: float, offset: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """Return `dx`, and `dweight` if the weight `trains`."""
    width = x.shape[-1]
    height, tile = x.numel() // width, tiles.norm_tile(width)
    programs = min(-(-height // tile.rows), tile.per_multiprocessor * hardware.multiprocessors(x.device))
    dx, partials = torch.empty_like(x), x.new_empty((programs, width), dtype=torch.float32) if trains else None
    numbers = height, eps, offset, width, tile.rows, tile.columns, tile.stages
    launch(_rms_norm_backward, programs, x, weight, dy, dtotal, dx, partials, *numbers, warps=tile.warps)
    if partials is None or weight is None:
        return dx, None
    dweight = torch.empty_like(weight)
    launch(_sum_dweight, -(-width // SUM_COLUMNS.value), partials, dweight, programs, width)
    return dx, dweight
