"""`y = x / sqrt(mean(x * x) + eps) * (offset + weight)` for each row, in fp32.

`STEPWISE` also rounds to x's dtype before the weight, as Llama's norm does.

The forward reads x and writes y. The backward reads x and dy and writes dx: it measures each row again, which moves no
bytes. Each of its programs adds up its own share of dweight, so the result does not depend on timing.

All tensors but the weight have one layout, in which the rows follow each other in memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware, tiles
from logitless.kernels.launch import launch

SHARE_ROWS, SHARE_COLUMNS = tl.constexpr(512), tl.constexpr(16)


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
    x_ptr,
    weight_ptr,
    residual_ptr,
    y_ptr,
    total_ptr,
    height,
    eps,
    offset,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPWISE: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * WIDTH + columns, (rows < height) & (columns < WIDTH)
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        # The backward sees only the rounded sum, so that is what gets normalised.
        total = (x + tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + at, total, inside)
        x = total.to(tl.float32)
    unit = x * _inverse_rms(x, eps, WIDTH)
    if STEPWISE:
        unit = unit.to(x_ptr.dtype.element_ty).to(tl.float32)
    tl.store(y_ptr + at, unit * _scale(weight_ptr, offset, columns, WIDTH), inside)


@triton.jit(do_not_specialize=["height"])
def _rms_norm_backward(
    x_ptr,
    weight_ptr,
    dy_ptr,
    dtotal_ptr,
    dx_ptr,
    shares_ptr,
    height,
    eps,
    offset,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    columns = tl.arange(0, COLUMNS)[None, :]
    scale = _scale(weight_ptr, offset, columns, WIDTH)
    share = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(height, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = rows * WIDTH + columns, (rows < height) & (columns < WIDTH)
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
        # With eps = 0 a row past the end would put 0 * inf into the share.
        inverse = tl.where(rows < height, _inverse_rms(x, eps, WIDTH), 0.0)
        unit = x * inverse
        along = dy * unit
        dx = (dy * scale - unit * (tl.sum(along * scale, 1, keep_dims=True) / WIDTH)) * inverse
        if dtotal_ptr is not None:
            dx += tl.load(dtotal_ptr + at, inside, 0.0).to(tl.float32)
        tl.store(dx_ptr + at, dx, inside)
        if shares_ptr is not None:
            share += along
    if shares_ptr is not None:
        at = tl.program_id(0).to(tl.int64) * WIDTH + columns
        tl.store(shares_ptr + at, tl.sum(share, 0, keep_dims=True), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _add_shares(shares_ptr, dweight_ptr, count, WIDTH: tl.constexpr):
    columns = tl.program_id(0) * SHARE_COLUMNS + tl.arange(0, SHARE_COLUMNS)
    total = tl.zeros((SHARE_ROWS, SHARE_COLUMNS), tl.float32)
    for start in range(0, count, SHARE_ROWS):
        rows = start + tl.arange(0, SHARE_ROWS)[:, None]
        total += tl.load(shares_ptr + rows * WIDTH + columns[None, :], (rows < count) & (columns < WIDTH)[None, :], 0.0)
    tl.store(dweight_ptr + columns, tl.sum(total, 0), columns < WIDTH)


def forward(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
    stepwise: bool,
) -> tuple[Tensor, Tensor | None]:
    """`y`, and `x + residual` if there is a residual."""
    width = x.shape[-1]
    height, tile = x.numel() // width, tiles.norm_tile(width)
    y, total = torch.empty_like(x, dtype=dtype), None if residual is None else torch.empty_like(x)
    numbers = height, eps, offset, width, tile.rows, tile.columns, stepwise
    launch(_rms_norm, -(-height // tile.rows), x, weight, residual, y, total, *numbers, warps=tile.warps)
    return y, total


def backward(
    x: Tensor, weight: Tensor | None, dy: Tensor, dtotal: Tensor | None, eps: float, offset: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """`dx`, and `dweight` if the weight `trains`."""
    width = x.shape[-1]
    height, tile = x.numel() // width, tiles.norm_tile(width)
    programs = min(-(-height // tile.rows), tile.per_multiprocessor * hardware.multiprocessors(x.device))
    dx, shares = torch.empty_like(x), x.new_empty((programs, width), dtype=torch.float32) if trains else None
    numbers = height, eps, offset, width, tile.rows, tile.columns, tile.stages
    launch(_rms_norm_backward, programs, x, weight, dy, dtotal, dx, shares, *numbers, warps=tile.warps)
    if shares is None or weight is None:
        return dx, None
    dweight = torch.empty_like(weight)
    launch(_add_shares, -(-width // SHARE_COLUMNS.value), shares, dweight, programs, width)
    return dx, dweight
