"""Rounding the operands of the decoder's matmuls to FP8 e4m3.

A row's scale is its largest magnitude over 448, in fp32, and the row is divided by it. Hopper's FP8 matmuls want both
operands contiguous along the axis that is summed, and no scale may vary along that axis. So the backward pass needs
transposed copies, which have one scale in all.

Every kernel reads its input from memory once, and writes one byte an entry for each layout. `_cast_rows` finds the
scales itself. The others are given them, and `_cast_and_multiply` does LoRA's two thin matmuls on the unrounded tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.partial_sums import finish, room_for, split
from logitless.kernels.layers.rounding import fp8_scale, paired_gain, to_fp8
from logitless.kernels.layers.types import Fp8Rows, Transposed, new_fp8_rows


@triton.jit
def _cast_rows(x_ptr, out_ptr, scales_ptr, RAISE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The second pass over the row finds it in the cache."""
    row, steps = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x_ptr, largest = x_ptr + row * WIDTH + steps, tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        largest = tl.maximum(largest, tl.abs(tl.load(x_ptr + start, start + steps < WIDTH, 0.0).to(tl.float32)))
    scale = fp8_scale(tl.max(largest))
    if RAISE:
        scale = tl.maximum(scale, tl.load(scales_ptr + row))
        tl.debug_barrier()
    tl.store(scales_ptr + row, scale)
    if out_ptr is not None:
        for start in tl.static_range(0, WIDTH, BLOCK):
            x = tl.load(x_ptr + start, start + steps < WIDTH, 0.0, eviction_policy="evict_first")
            tl.store(out_ptr + row * WIDTH + start + steps, to_fp8(x, 1.0 / scale), start + steps < WIDTH)


def cast_rows(x: Tensor) -> Fp8Rows:
    """Round a contiguous x `[..., width]`."""
    out, width = new_fp8_rows(x), x.shape[-1]
    height, tile = x.numel() // width, tiles.fp8_row_tile(width)
    launch(_cast_rows, height, x, *out, False, width, tile.columns, warps=tile.warps)
    return out


def row_scales(*matrices: Tensor) -> Tensor:
    """Return the scales that contiguous matrices would have side by side."""
    scales = matrices[0].new_empty(len(matrices[0]), dtype=torch.float32)
    for at, x in enumerate(matrices):
        tile = tiles.fp8_row_tile(x.shape[1])
        launch(_cast_rows, len(x), x, None, scales, at > 0, x.shape[1], tile.columns, warps=tile.warps)
    return scales


@triton.jit(do_not_specialize=["height"])
def _cast_tiles(
    x_ptr, scales_ptr, out_ptr, transposed_ptr, scale_ptr, partner_ptr, out_stride, transposed_stride, padded,
    height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    x = tl.load(x_ptr + rows[:, None] * width + columns[None, :], inside, 0.0)
    if scales_ptr is not None:
        scales = tl.load(scales_ptr + rows, rows < height, 1.0)[:, None]
    if out_ptr is not None:
        tl.store(out_ptr + rows[:, None] * out_stride + columns[None, :], to_fp8(x, 1.0 / scales), inside)
    if transposed_ptr is not None:
        if partner_ptr is None:
            gain = 1.0 / tl.load(scale_ptr)
        else:
            gain = paired_gain(scale_ptr, partner_ptr, scales, rows[:, None], height)
        at = columns[:, None] * transposed_stride + rows[None, :]
        tl.store(transposed_ptr + at, tl.trans(to_fp8(x, gain)), (columns < width)[:, None] & (rows < padded)[None, :])


def cast_tiles(x: Tensor, scales: Tensor | None, out: Tensor | None, transposed: Transposed | None = None) -> None:
    """Round a contiguous matrix into `out`, whose rows are contiguous, or into a transposed copy, or both."""
    (height, width), tile = x.shape, tiles.FP8_CAST if transposed is None else tiles.FP8_TRANSPOSE
    layout = (0, 0) if transposed is None else (transposed.out.stride(0), transposed.out.shape[1])
    outputs = out, *(transposed or (None, None, None)), 0 if out is None else out.stride(0), *layout
    extent = height, width, tile.rows, tile.columns
    launch(_cast_tiles, tile.programs(height, width), x, scales, *outputs, *extent, warps=tile.warps)


@triton.jit(do_not_specialize=["height", "steps"])
def _cast_and_multiply(
    x_ptr, scales_ptr, out_ptr, factor_ptr, product_ptr, other_ptr, dfactor_ptr, scale,
    out_stride, height, width, steps,
    BY_RANK: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes `steps` tiles along its rows. It has one part of the product, and its rows one of dfactor."""
    down = tl.cdiv(height, ROWS)
    part, band = (tl.program_id(0) // down).to(tl.int64), (tl.program_id(0) % down).to(tl.int64)
    rows, ranks = band * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, RANKS)[None, :]
    thin_at, in_thin = rows * RANK + ranks, (rows < height) & (ranks < RANK)
    if out_ptr is not None:
        gain = 1.0 / tl.load(scales_ptr + rows, rows < height, 1.0)
    if other_ptr is not None:
        other = tl.load(other_ptr + thin_at, in_thin, 0.0)
    total, first = tl.zeros((ROWS, RANKS), tl.float32), tl.program_id(0) // down * steps
    for step in range(first, tl.minimum(first + steps, tl.cdiv(width, COLUMNS))):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)
        inside = (rows < height) & (columns < width)[None, :]
        x = tl.load(x_ptr + rows * width + columns[None, :], inside, 0.0)
        factor_at = ranks * width + columns[:, None] if BY_RANK else columns[:, None] * RANK + ranks
        in_factor = (columns < width)[:, None] & (ranks < RANK)
        total = tl.dot(x, tl.load(factor_ptr + factor_at, in_factor, 0.0), total)
        if out_ptr is not None:
            tl.store(out_ptr + rows * out_stride + columns[None, :], to_fp8(x, gain), inside)
        if other_ptr is not None:
            tl.store(dfactor_ptr + band * RANK * width + factor_at, tl.dot(tl.trans(x), other) * scale, in_factor)
    tl.store(product_ptr + part * height * RANK + thin_at, total * scale, in_thin)


def cast_and_multiply(
    x: Tensor,
    out: Fp8Rows | None,
    factor: Tensor,
    by_rank: bool,
    other: Tensor | None,
    scale: float,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Round a contiguous matrix into any `out` by its scales, and return `scale` times `x @ factor` and `x.T @ other`.

    `factor` is `[width, rank]`, or with `by_rank` its transpose. The second result has that layout, and any `dtype`.
    """
    (height, width), rank = x.shape, factor.shape[0 if by_rank else 1]
    *shape, warps, per_multiprocessor = tiles.fp8_lora_tile(rank, both=other is not None)
    down = -(-height // shape[1])
    count, steps = split(x, down, -(-width // shape[2]), per_multiprocessor)
    product, dfactor = x.new_empty((height, rank)), None if other is None else x.new_empty(factor.shape, dtype=dtype)
    parts, dparts = room_for(count, product), None if dfactor is None else room_for(down, dfactor)
    rounded, stride = ((None, None), 0) if out is None else (out[::-1], out.values.stride(0))
    thin = factor.contiguous(), parts, None if other is None else other.contiguous(), dparts, float(scale)
    extent = stride, height, width, steps, by_rank, rank, *shape
    launch(_cast_and_multiply, count * down, x, *rounded, *thin, *extent, warps=warps)
    finish(parts, product)
    if dfactor is not None and dparts is not None:
        finish(dparts, dfactor)
    return product, dfactor
