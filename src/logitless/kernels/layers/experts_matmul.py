"""Grouped matmuls: each expert multiplies its own run of rows, and the host never learns how long the runs are.

An operand with one row for each token is gathered as it is loaded, so no copy with `top_k` times the rows exists.
LoRA's update and the bias go into the same fp32 accumulator, which is rounded once. Each result has one writer and a
fixed order of additions. Rows outside every run are neither read nor written.

On Hopper a large matmul has one program for each multiprocessor, whose next tile loads while the last is stored, and
takes the weight through the copy engine. That is as fast as torch's grouped matmul, which cannot gather.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.launch import FUSED, launch
from logitless.kernels.layers import experts_types
from logitless.kernels.layers.experts_types import GroupedTile, Routing

BAND = tl.constexpr(8)  # row tiles that run together, so that they share the weight's tiles in L2
RANKS = tl.constexpr(16)  # of LoRA that are added at a time


@triton.jit
def _sources(tokens_ptr, rows, live):
    """Name the rows to read: those of their tokens with `tokens_ptr`, or else themselves."""
    if tokens_ptr is not None:
        rows = tl.load(tokens_ptr + rows, live, 0)
    return rows.to(tl.int64)


@triton.jit
def _load_step(ptr, offsets, stride, inside, done, SIZE: tl.constexpr, INNER: tl.constexpr):
    """Load `INNER` entries from `done` on, of each vector of `SIZE` that starts at one of `offsets`."""
    steps = done + tl.arange(0, INNER)[None, :]
    live = inside[:, None] if SIZE // INNER * INNER == SIZE else inside[:, None] & (steps < SIZE)
    return tl.load(ptr + (offsets[:, None] + steps * stride), live, 0.0)


@triton.jit(do_not_specialize=["programs"])
def _grouped_matmul(
    out_ptr, x_ptr, tokens_ptr, tiles_ptr, w, w_expert, w_column, w_inner, bias_ptr,
    xa_ptr, b_ptr, b_expert, b_column, b_inner, RANK: tl.constexpr, scale, programs,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, DESCRIBED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    row_tiles, column_tiles, every_row = tl.load(tiles_ptr), tl.cdiv(WIDTH, COLUMNS), tl.full((ROWS,), True, tl.int1)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, programs, flatten=DESCRIBED is not None):
        band = tl.cast(tile, tl.int32) // (BAND * column_tiles) * BAND
        within = tile - band * column_tiles
        band_size = tl.minimum(row_tiles - band, BAND)
        entry, first_column = tiles_ptr + 1 + 3 * (band + within % band_size), within // band_size * COLUMNS
        expert, rows, end = tl.load(entry), tl.load(entry + 1) + tl.arange(0, ROWS), tl.load(entry + 2)
        columns = first_column + tl.arange(0, COLUMNS)
        inside = columns < WIDTH if WIDTH % COLUMNS else tl.full((COLUMNS,), True, tl.int1)
        read = tl.minimum(rows, end - 1)  # Past the run's end its last row is read again, which needs no mask.
        sources = _sources(tokens_ptr, read, every_row)
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        if RANK > 0:
            for rank in tl.range(0, RANK, RANKS.value, num_stages=1):
                xa = _load_step(xa_ptr, read.to(tl.int64) * RANK, 1, every_row, rank, RANK, RANKS)
                factor = b_ptr + expert.to(tl.int64) * b_expert
                b = _load_step(factor, columns * b_column, b_inner, inside, rank, RANK, RANKS)
                acc = tl.dot(xa, b.T, acc, input_precision=PRECISION)
        for step in tl.range(tl.cdiv(SIZE, INNER), num_stages=STAGES):
            done = step * INNER
            if DESCRIBED is None:
                matrix = w + expert.to(tl.int64) * w_expert
                weight = _load_step(matrix, columns * w_column, w_inner, inside, done, SIZE, INNER).T
            elif DESCRIBED == "by column":
                weight = w.load([expert, first_column, done]).reshape(COLUMNS, INNER).T
            else:
                weight = w.load([expert, done, first_column]).reshape(INNER, COLUMNS)
            x = _load_step(x_ptr, sources * SIZE, 1, every_row, done, SIZE, INNER)
            acc = tl.dot(x, weight, acc, input_precision=PRECISION)
        if scale is not None:
            acc *= scale
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + expert * WIDTH + columns, inside, 0.0).to(tl.float32)[None, :]
        out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        tl.store(out_ptrs, acc, (rows < end)[:, None] & inside[None, :])


@triton.jit
def _grouped_gradient(
    out_ptr, left_ptr, left_tokens_ptr, right_ptr, right_tokens_ptr, starts_ptr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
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
        left_ptrs = left_ptr + _sources(left_tokens_ptr, rows, live)[:, None] * HEIGHT + down[None, :]
        right_ptrs = right_ptr + _sources(right_tokens_ptr, rows, live)[:, None] * WIDTH + across[None, :]
        left = tl.load(left_ptrs, live[:, None] & in_height, 0.0)
        right = tl.load(right_ptrs, live[:, None] & in_width, 0.0)
        acc = tl.dot(left.T, right, acc, input_precision=PRECISION)
    out_ptrs = out_ptr + (expert.to(tl.int64) * HEIGHT + down[:, None]) * WIDTH + across[None, :]
    tl.store(out_ptrs, acc, (down < HEIGHT)[:, None] & in_width)


def _precision(x: Tensor) -> str | None:
    """Triton's default for fp32 is TF32, and torch's is not."""
    return "ieee" if x.dtype is torch.float32 else None


def _described(weight: Tensor, tile: GroupedTile) -> tuple[Any, str | None]:
    """Return a descriptor of the weight and the order of its tiles, or the weight and None if it can have none."""
    by_column = weight.stride(2) == 1
    stored, block = (weight, [tile.columns, tile.inner]) if by_column else (weight.mT, [tile.inner, tile.columns])
    is_aligned = stored.is_contiguous() and stored.shape[2] % 8 == 0 and stored.data_ptr() % 16 == 0
    if tile.columns < 256 or not is_aligned:
        return weight, None
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(stored, [1, *block]), "by column" if by_column else "by row"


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
    _, width, size = weight.shape
    tile = experts_types.matmul_tile(width, x.device, x.dtype)
    # LoRA's operands would stall the loop over tiles, for longer than the copy engine saves.
    source, order = (weight, None) if update else _described(weight, tile)
    programs = hardware.multiprocessors(x.device) if order else len(routing.tiles) // 3 * -(-width // tile.columns)
    lora: tuple[Any, ...] = (*update, *update[1].stride(), update[0].shape[1]) if update else (*[None] * 5, 0)
    arguments = (
        out, x, routing.tokens if gather else None, routing.tiles, source, *weight.stride(), bias, *lora, scale,
        programs, width, size, order, _precision(x), *tile[:3], tile.stages,
    )  # fmt: skip
    if order is None:
        launch(_grouped_matmul, programs, *arguments, warps=tile.warps)
        return
    with hardware.launching_on(x.device):
        _grouped_matmul[(programs,)](*arguments, num_warps=tile.warps, num_stages=tile.stages, **FUSED)


def gradient(out: Tensor, left: Tensor, right: Tensor, routing: Routing, gather: tuple[bool, bool]) -> None:
    """Fill `out[e]` with `left.T @ right` over expert e's rows, which is zero if it has none. All are contiguous."""
    experts, height, width = out.shape
    tile = experts_types.gradient_tile(height, width, out.device, out.dtype)
    stages = tile.stages + (tile.stages - 1) * any(gather)  # Half of them go to the indices of what is gathered.
    left_tokens, right_tokens = (routing.tokens if each else None for each in gather)
    launch(
        _grouped_gradient, experts * -(-height // tile.rows) * -(-width // tile.columns), out, left, left_tokens, right,
        right_tokens, routing.starts, height, width, _precision(out), *tile[:3], stages,
        warps=tile.warps,
    )  # fmt: skip
