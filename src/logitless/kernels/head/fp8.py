"""Splitting a block of logit gradients into a few heavy entries and a light tail in FP8 e4m3.

Each row is scaled so that its entries off the target add up to at most `UNITS`. No more than 31 of them can then pass
448, the largest e4m3 value. Those and the target's are listed in fp32. The others are rounded to 4 significant bits,
and become 0 below 7e-8 of the row's sum.

`split` reads 2 bytes an entry and writes 1. Hopper's FP8 products want both operands contiguous along the axis that is
summed, so `transposed` reads and writes the tail once more for the weight's gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST, SLOTS = tl.constexpr(448.0), tl.constexpr(32)
UNITS = tl.constexpr(448.0 * 31)
BLOCK, TILE = tl.constexpr(2048), tl.constexpr(128)


def padded(size: int) -> int:
    """The library's FP8 product takes multiples of 16."""
    return -(-size // 16) * 16


@triton.jit
def _split(
    block_ptr, rest_ptr, factor_ptr, tail_ptr, column_ptr, value_ptr, new_factor_ptr, stride, width, steepest
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    # The floor keeps the entries finite for a token so sure that the others have all vanished.
    unit = tl.maximum(tl.load(rest_ptr + row) * steepest, 1e-20, tl.PropagateNan.ALL) / UNITS
    tl.store(new_factor_ptr + row, tl.load(factor_ptr + row) * unit)
    source, target, gain = block_ptr + row * stride, tail_ptr + row * stride, 1.0 / unit
    steps, count = tl.arange(0, BLOCK), 0
    for start in range(0, stride, BLOCK):
        entries = tl.load(source + start + steps, start + steps < stride, 0.0).to(tl.float32) * gain
        is_heavy = tl.abs(entries) > LARGEST
        tl.store(target + start + steps, tl.where(is_heavy, 0.0, entries).to(tl.float8e4nv), start + steps < stride)
        heavy = tl.where(is_heavy, steps, BLOCK)
        step = tl.min(heavy)
        while (step < BLOCK) & (count < SLOTS):
            tl.store(column_ptr + row * SLOTS + count, start + step)
            tl.store(value_ptr + row * SLOTS + count, tl.load(source + start + step).to(tl.float32) * gain)
            heavy = tl.where(heavy == step, BLOCK, heavy)
            step, count = tl.min(heavy), count + 1
    slots = tl.arange(0, SLOTS)
    tl.store(column_ptr + row * SLOTS + slots, width, slots >= count)


def split(
    block: Tensor, rest: Tensor, factor: Tensor, steepest: float, tail: Tensor, columns: Tensor, values: Tensor,
    new_factor: Tensor,
) -> None:  # fmt: skip
    """From `block * factor` to `(tail + heavy) * new_factor`. Off the target a row's sum is at most `rest * steepest`.

    `block` is padded with zeros to the tail's width. `columns` and `values` list the heavy entries in `SLOTS` places a
    row. An empty place has the block's width as its column.
    """
    height, width = block.shape
    _split[(height,)](block, rest, factor, tail, columns, values, new_factor, tail.shape[1], width, steepest)


@triton.jit(do_not_specialize=["height"])
def _transpose(source_ptr, peak_ptr, out_ptr, source_stride, height, width, out_width):
    across = tl.cdiv(width, TILE)
    rows = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tile = tl.load(source_ptr + rows[:, None] * source_stride + columns[None, :], inside, 0)
    if peak_ptr is not None:
        tile = (tile.to(tl.float32) * (LARGEST / tl.load(peak_ptr))).to(tl.float8e4nv)
    inside = (columns < width)[:, None] & (rows < out_width)[None, :]
    tl.store(out_ptr + columns[:, None] * out_width + rows[None, :], tl.trans(tile), inside)


def transposed(matrix: Tensor, peak: Tensor | None = None) -> Tensor:
    """`matrix.T` in FP8, with its rows padded by zeros. A wider matrix is scaled so that `peak` becomes 448."""
    height, width = matrix.shape
    out = matrix.new_empty((width, padded(height)), dtype=FP8)
    source, target = (matrix.view(torch.uint8), out.view(torch.uint8)) if peak is None else (matrix, out)
    programs = triton.cdiv(height, TILE.value) * triton.cdiv(width, TILE.value)
    _transpose[(programs,)](source, peak, target, matrix.stride(0), height, width, out.shape[1], num_warps=8)
    return out
