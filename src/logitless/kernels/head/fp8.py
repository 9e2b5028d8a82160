"""Splitting dlogits into a dense part in FP8 e4m3 and a few sparse outliers, and multiplying by the outliers.

Each row is scaled so that its entries off the target add up to at most `UNITS`. No more than 31 of them can then pass
448, the largest e4m3 value. Those and the target's are listed in fp32. The others are rounded to 4 significant bits,
and become 0 below 7e-8 of the row's sum.

`split` reads 2 bytes an entry and writes 1. Hopper's FP8 matmuls want both operands contiguous along the axis that is
summed, so `transposed` reads and writes the dense part once more for the weight's gradient. In the sparse matmuls each
outlier reads one row of the other operand. One program sums a row in fp32, in a fixed order, and rounds once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.launch import FUSED

FP8 = torch.float8_e4m3fn
LARGEST, SLOTS = tl.constexpr(448.0), tl.constexpr(32)
UNITS = tl.constexpr(448.0 * 31)
BLOCK, TILE = tl.constexpr(2048), tl.constexpr(128)
SPARSE_ENTRIES, SPARSE_COLUMNS = tl.constexpr(8), tl.constexpr(1024)


def padded(size: int) -> int:
    """Round up to a multiple of 16, which the library's FP8 matmul needs."""
    return -(-size // 16) * 16


@triton.jit
def _split(
    block_ptr, rest_ptr, factor_ptr, dense_ptr, column_ptr, value_ptr, new_factor_ptr, stride, width, max_slope
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    # The floor keeps the entries finite for a token so sure that the others have all vanished.
    unit = tl.maximum(tl.load(rest_ptr + row) * max_slope, 1e-20, tl.PropagateNan.ALL) / UNITS
    tl.store(new_factor_ptr + row, tl.load(factor_ptr + row) * unit)
    source, target, gain = block_ptr + row * stride, dense_ptr + row * stride, 1.0 / unit
    steps, count = tl.arange(0, BLOCK), 0
    for start in range(0, stride, BLOCK):
        entries = tl.load(source + start + steps, start + steps < stride, 0.0).to(tl.float32) * gain
        is_outlier = tl.abs(entries) > LARGEST
        tl.store(target + start + steps, tl.where(is_outlier, 0.0, entries).to(tl.float8e4nv), start + steps < stride)
        outliers = tl.where(is_outlier, steps, BLOCK)
        step = tl.min(outliers)
        while (step < BLOCK) & (count < SLOTS):
            tl.store(column_ptr + row * SLOTS + count, start + step)
            tl.store(value_ptr + row * SLOTS + count, tl.load(source + start + step).to(tl.float32) * gain)
            outliers = tl.where(outliers == step, BLOCK, outliers)
            step, count = tl.min(outliers), count + 1
    slots = tl.arange(0, SLOTS)
    tl.store(column_ptr + row * SLOTS + slots, width, slots >= count)


def split(
    block: Tensor, rest: Tensor, factor: Tensor, max_slope: float, dense: Tensor, columns: Tensor, values: Tensor,
    new_factor: Tensor,
) -> None:  # fmt: skip
    """Rewrite `block * factor` as `(dense + outliers) * new_factor`.

    Off the target a row's sum is at most `rest * max_slope`. `block` is padded with zeros to the width of `dense`.
    `columns` and `values` [rows, SLOTS] list the outliers. An empty slot has the block's width as its column.
    """
    height, width = block.shape
    _split[(height,)](
        block, rest, factor, dense, columns, values, new_factor, dense.shape[1], width, max_slope, **FUSED
    )


@triton.jit(do_not_specialize=["height"])
def _transpose(source_ptr, amax_ptr, out_ptr, source_stride, height, width, out_width):
    across = tl.cdiv(width, TILE)
    rows = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tile = tl.load(source_ptr + rows[:, None] * source_stride + columns[None, :], inside, 0)
    if amax_ptr is not None:
        tile = (tile.to(tl.float32) * (LARGEST / tl.load(amax_ptr))).to(tl.float8e4nv)
    inside = (columns < width)[:, None] & (rows < out_width)[None, :]
    tl.store(out_ptr + columns[:, None] * out_width + rows[None, :], tl.trans(tile), inside)


def transposed(matrix: Tensor, amax: Tensor | None = None) -> Tensor:
    """Return `matrix.T` in FP8, with its rows padded by zeros. Any other dtype is scaled so that `amax` becomes 448."""
    height, width = matrix.shape
    out = matrix.new_empty((width, padded(height)), dtype=FP8)
    source, target = (matrix.view(torch.uint8), out.view(torch.uint8)) if amax is None else (matrix, out)
    programs = triton.cdiv(height, TILE.value) * triton.cdiv(width, TILE.value)
    _transpose[(programs,)](source, amax, target, matrix.stride(0), height, width, out.shape[1], num_warps=8, **FUSED)
    return out


@triton.jit
def _add_row(out_ptr, other_ptr, index_ptr, value_ptr, first, last, height, width):
    """Add the rows of `other` that entries `first` to `last` name. One that names row `height` is empty."""
    columns = tl.program_id(1) * SPARSE_COLUMNS + tl.arange(0, SPARSE_COLUMNS)
    total = tl.load(out_ptr + columns, columns < width, 0.0).to(tl.float32)
    for start in range(first, last, SPARSE_ENTRIES):
        at = start + tl.arange(0, SPARSE_ENTRIES)
        rows = tl.load(index_ptr + at, at < last, height).to(tl.int64)
        values = tl.load(value_ptr + at, rows < height, 0.0)
        inside = (rows < height)[:, None] & (columns < width)[None, :]
        gathered = tl.load(other_ptr + rows[:, None] * width + columns[None, :], inside, 0.0)
        total += tl.sum(gathered.to(tl.float32) * values[:, None], 0)
    tl.store(out_ptr + columns, total, columns < width)


@triton.jit(do_not_specialize=["height"])
def _add_listed(out_ptr, other_ptr, index_ptr, value_ptr, slots, height, width):
    row = tl.program_id(0).to(tl.int64)
    _add_row(out_ptr + row * width, other_ptr, index_ptr, value_ptr, row * slots, (row + 1) * slots, height, width)


def add_listed(out: Tensor, other: Tensor, index: Tensor, values: Tensor) -> None:
    """Add `sparse @ other` to `out`. `index` and `values` are [rows, slots]; an index of `len(other)` is empty."""
    across = triton.cdiv(other.shape[1], SPARSE_COLUMNS.value)
    _add_listed[(len(out), across)](out, other, index, values, index.shape[1], *other.shape, **FUSED)


@triton.jit(do_not_specialize=["first_row", "last_row", "height"])
def _add_sorted(out_ptr, other_ptr, row_ptr, start_ptr, index_ptr, value_ptr, first_row, last_row, height, width):
    # Most rows have no entry, so the programs share out the entries, and a row's first one stands for the row.
    begin = tl.load(start_ptr + first_row) + tl.program_id(0)
    for entry in range(begin, tl.load(start_ptr + last_row), tl.num_programs(0)):
        row = tl.load(row_ptr + entry).to(tl.int64)
        if tl.load(start_ptr + row) == entry:
            out_row = out_ptr + (row - first_row) * width
            _add_row(out_row, other_ptr, index_ptr, value_ptr, entry, tl.load(start_ptr + row + 1), height, width)


def add_sorted(
    out: Tensor, first_row: int, other: Tensor, rows: Tensor, starts: Tensor, index: Tensor, values: Tensor
) -> None:
    """Add `sparse @ other` to `out`, which begins at `first_row`. Row r's entries, sorted, begin at `starts[r]`."""
    programs, across = 4 * hardware.multiprocessors(out.device), triton.cdiv(other.shape[1], SPARSE_COLUMNS.value)
    last_row = first_row + len(out)
    _add_sorted[(programs, across)](out, other, rows, starts, index, values, first_row, last_row, *other.shape, **FUSED)
