"""Grouped matmuls: each expert multiplies its own run of rows, and the host never learns how long the runs are.

An operand with one row for each token is gathered as it is loaded, so no copy with `top_k` times the rows exists.
LoRA's update and the bias go into the same fp32 accumulator, which is rounded once. Each result has one writer and a
fixed order of additions. Rows outside every run are neither read nor written.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import launch
from logitless.kernels.layers import experts_types
from logitless.kernels.layers.experts_types import Routing

BAND = tl.constexpr(8)  # row tiles that run together, so that they share the weight's tiles in L2


@triton.jit
def _find_run(starts_ptr, row_tile, experts, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Expert e's tiles are numbered from `starts[e] // ROWS + e`. That leaves room for each, and needs no scan."""
    each = tl.arange(0, EXPERTS)
    firsts = tl.load(starts_ptr + each, each < experts, 0) // ROWS + each
    expert = tl.maximum(tl.sum(((firsts <= row_tile) & (each < experts)).to(tl.int32)) - 1, 0)
    start, end = tl.load(starts_ptr + expert), tl.load(starts_ptr + expert + 1)
    within = row_tile - start // ROWS - expert
    return expert.to(tl.int64), tl.where(within < 0, end, start + within * ROWS), end


@triton.jit
def _sources(slots_ptr, rows, live, TOP_K: tl.constexpr):
    """Name the rows to read: those of their tokens with `slots_ptr`, or else themselves."""
    if slots_ptr is not None:
        rows = tl.load(slots_ptr + rows, live, 0).to(tl.int32) // TOP_K
    return rows.to(tl.int64)


@triton.jit
def _accumulate(
    acc, x_ptrs, w_ptrs, w_stride, inside, SIZE: tl.constexpr, INNER: tl.constexpr, STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    steps = tl.arange(0, INNER)
    x_ptrs, w_ptrs = x_ptrs[:, None] + steps[None, :], w_ptrs[None, :] + steps[:, None] * w_stride
    for done in tl.range(0, SIZE, INNER, num_stages=STAGES):
        if SIZE % INNER == 0:
            x, w = tl.load(x_ptrs), tl.load(w_ptrs, inside[None, :], 0.0)
        else:
            left = steps < SIZE - done
            x, w = tl.load(x_ptrs, left[None, :], 0.0), tl.load(w_ptrs, left[:, None] & inside[None, :], 0.0)
        acc = tl.dot(x, w, acc, input_precision=PRECISION)
        x_ptrs, w_ptrs = x_ptrs + INNER, w_ptrs + INNER * w_stride
    return acc


@triton.jit(do_not_specialize=["experts", "row_tiles"])
def _grouped_matmul(
    out_ptr, x_ptr, slots_ptr, starts_ptr, w_ptr, w_expert, w_column, w_inner, bias_ptr,
    xa_ptr, b_ptr, b_expert, b_column, b_inner, RANK: tl.constexpr, scale, experts, row_tiles,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, EXPERTS: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    in_band = BAND * tl.cdiv(WIDTH, COLUMNS)
    band, within = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    band_size = tl.minimum(row_tiles - band, BAND)
    expert, first, end = _find_run(starts_ptr, band + within % band_size, experts, EXPERTS, ROWS)
    if first < end:
        rows, columns = first + tl.arange(0, ROWS), within // band_size * COLUMNS + tl.arange(0, COLUMNS)
        inside = columns < WIDTH if WIDTH % COLUMNS else tl.full((COLUMNS,), True, tl.int1)
        read = tl.minimum(rows, end - 1)  # Past the run's end its last row is read again, which needs no mask.
        x_ptrs = x_ptr + _sources(slots_ptr, read, read < end, TOP_K) * SIZE
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        if RANK > 0:
            xa_ptrs, b_ptrs = xa_ptr + read.to(tl.int64) * RANK, b_ptr + expert * b_expert + columns * b_column
            acc = _accumulate(acc, xa_ptrs, b_ptrs, b_inner, inside, RANK, 16, 1, PRECISION)
        w_ptrs = w_ptr + expert * w_expert + columns * w_column
        acc = _accumulate(acc, x_ptrs, w_ptrs, w_inner, inside, SIZE, INNER, STAGES, PRECISION)
        if scale is not None:
            acc *= scale
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + expert * WIDTH + columns, inside, 0.0).to(tl.float32)[None, :]
        out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        tl.store(out_ptrs, acc, (rows < end)[:, None] & inside[None, :])


@triton.jit
def _grouped_gradient(
    out_ptr, left_ptr, left_slots_ptr, right_ptr, right_slots_ptr, starts_ptr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    column_tiles = tl.cdiv(WIDTH, COLUMNS)
    tiles = tl.cdiv(HEIGHT, ROWS) * column_tiles
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    down = tile // column_tiles * ROWS + tl.arange(0, ROWS)
    across = tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    in_height, in_width = (down < HEIGHT)[None, :], (across < WIDTH)[None, :]
    start, end = tl.load(starts_ptr + expert), tl.load(starts_ptr + expert + 1)
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(start, end, INNER, num_stages=STAGES):
        rows = first + tl.arange(0, INNER)
        live = rows < end
        left_ptrs = left_ptr + _sources(left_slots_ptr, rows, live, TOP_K)[:, None] * HEIGHT + down[None, :]
        right_ptrs = right_ptr + _sources(right_slots_ptr, rows, live, TOP_K)[:, None] * WIDTH + across[None, :]
        left = tl.load(left_ptrs, live[:, None] & in_height, 0.0)
        right = tl.load(right_ptrs, live[:, None] & in_width, 0.0)
        acc = tl.dot(left.T, right, acc, input_precision=PRECISION)
    out_ptrs = out_ptr + (expert.to(tl.int64) * HEIGHT + down[:, None]) * WIDTH + across[None, :]
    tl.store(out_ptrs, acc, (down < HEIGHT)[:, None] & in_width)


def _precision(x: Tensor) -> str | None:
    """Triton's default for fp32 is TF32, and torch's is not."""
    return "ieee" if x.dtype is torch.float32 else None


def matmul(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    routing: Routing,
    gather: bool,
    bias: Tensor | None = None,
    update: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
) -> None:
    """Fill each expert's rows of `out` with `(x @ weight[e].T + xa @ b[e].T) * scale + bias[e]`.

    `weight` is `[experts, width, size]` and `update` is xa `[rows, rank]` with b `[experts, width, rank]`. Those two
    stacks may have any strides, and all else is contiguous. With `gather`, x has a row for each token.
    """
    experts, width, size = weight.shape
    tile = experts_types.matmul_tile(width, x.device, x.dtype)
    row_tiles = len(out) // tile.rows + experts
    lora: tuple[Any, ...] = (*update, *update[1].stride(), update[0].shape[1]) if update else (*[None] * 5, 0)
    launch(
        _grouped_matmul, row_tiles * -(-width // tile.columns), out, x, routing.slots if gather else None,
        routing.starts, weight, *weight.stride(), bias, *lora, scale, experts, row_tiles, width, size,
        routing.rows.shape[1], 1 << (experts - 1).bit_length(), _precision(x), *tile[:3], tile.stages, warps=tile.warps,
    )  # fmt: skip


def gradient(out: Tensor, left: Tensor, right: Tensor, routing: Routing, gather: tuple[bool, bool]) -> None:
    """Fill `out[e]` with `left.T @ right` over expert e's rows, which is zero if it has none. All are contiguous."""
    experts, height, width = out.shape
    tile = experts_types.gradient_tile(height, width, out.device, out.dtype)
    stages = tile.stages + (tile.stages - 1) * any(gather)  # Half of them go to the indices of what is gathered.
    left_slots, right_slots = (routing.slots if each else None for each in gather)
    launch(
        _grouped_gradient, experts * -(-height // tile.rows) * -(-width // tile.columns), out, left, left_slots, right,
        right_slots, routing.starts, height, width, routing.rows.shape[1], _precision(out), *tile[:3], stages,
        warps=tile.warps,
    )  # fmt: skip
