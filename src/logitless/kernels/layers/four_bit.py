"""Decoding a matrix of 4-bit codes, with the statistics of its blocks, in one launch.

It reads half a byte for each entry and writes the entry. Each step is in fp32 and is rounded as bitsandbytes rounds it,
so there are no fused multiply-adds. Decoded to FP8, the matrix has one scale, which its statistics give.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.rounding import fp8_scale, to_fp8
from logitless.kernels.layers.types import FP8, Blocks, Fp8Rows


@triton.jit
def _entries(
    codes_ptr, levels_ptr, absmax_ptr, SIZE: tl.constexpr,
    nested_levels_ptr, nested_absmax_ptr, offset_ptr, NESTED_SIZE: tl.constexpr, words, inside, WORDS: tl.constexpr,
):  # fmt: skip
    """Decode `[WORDS, 1]` words to a flat tensor. A thread takes a 32-bit word, whose codes lie in one block."""
    blocks = words // (SIZE // 8)
    codes = tl.load(codes_ptr.to(tl.pointer_type(tl.int32)) + words, inside, 0)
    absmax = tl.load(absmax_ptr + blocks, inside, 0)
    if NESTED_SIZE is not None:
        nested_absmax = tl.load(nested_absmax_ptr + blocks // NESTED_SIZE, inside, 0)
        absmax = tl.load(nested_levels_ptr + absmax.to(tl.int32)) * nested_absmax + tl.load(offset_ptr)
    codes = (codes >> (tl.arange(0, 8)[None, :] ^ 1) * 4) & 15
    # Flat, the look-up takes the store's layout. As a matrix it would pass through shared memory.
    levels = tl.load(levels_ptr + tl.reshape(codes, (WORDS * 8,)))
    return levels * tl.reshape(tl.broadcast_to(absmax, (WORDS, 8)), (WORDS * 8,))


@triton.jit(do_not_specialize=["count", "height"])
def _decode(
    out_ptr, codes_ptr, levels_ptr, absmax_ptr, SIZE: tl.constexpr,
    nested_levels_ptr, nested_absmax_ptr, offset_ptr, NESTED_SIZE: tl.constexpr,
    largest_ptr, scales_ptr, height, count, WORDS: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * WORDS
    words = first + tl.arange(0, WORDS)[:, None]
    values = _entries(
        codes_ptr, levels_ptr, absmax_ptr, SIZE,
        nested_levels_ptr, nested_absmax_ptr, offset_ptr, NESTED_SIZE, words, words < count, WORDS,
    )  # fmt: skip
    if scales_ptr is not None:
        scale = fp8_scale(tl.load(largest_ptr) + (0.0 if NESTED_SIZE is None else tl.load(offset_ptr)))
        values = to_fp8(values, 1.0 / scale)
        tl.store(scales_ptr + words, scale, words < height)
    at = first * 8 + tl.arange(0, WORDS * 8)
    tl.store(out_ptr + at, values, at < count.to(tl.int64) * 8)


@triton.jit
def _transpose_to_fp8(
    out_ptr, codes_ptr, levels_ptr, absmax_ptr, SIZE: tl.constexpr,
    nested_levels_ptr, nested_absmax_ptr, offset_ptr, NESTED_SIZE: tl.constexpr,
    scale_ptr, out_stride, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    top, left = (tl.program_id(0) // across).to(tl.int64) * ROWS, (tl.program_id(0) % across).to(tl.int64) * COLUMNS
    WORDS: tl.constexpr = ROWS * COLUMNS // 8
    steps = tl.arange(0, WORDS)[:, None]
    rows, columns = top + steps // (COLUMNS // 8), left + steps % (COLUMNS // 8) * 8
    words, inside = (rows * width + columns) // 8, (rows < height) & (columns < width)
    values = _entries(
        codes_ptr, levels_ptr, absmax_ptr, SIZE,
        nested_levels_ptr, nested_absmax_ptr, offset_ptr, NESTED_SIZE, words, inside, WORDS,
    )  # fmt: skip
    tile = tl.trans(tl.reshape(to_fp8(values, 1.0 / tl.load(scale_ptr)), (ROWS, COLUMNS)))
    down, along = left + tl.arange(0, COLUMNS)[:, None], top + tl.arange(0, ROWS)[None, :]
    tl.store(out_ptr + down * out_stride + along, tile, (down < width) & (along < height))


def decode(blocks: Blocks, out: Tensor) -> None:
    """Fills `out`, which is contiguous. Its size and the blocks' are multiples of 8."""
    _launch_decode(blocks, out, None, None, 0)


def decode_to_fp8(blocks: Blocks, shape: torch.Size) -> Fp8Rows:
    """No level exceeds 1 in size, so the largest of the statistics bounds every entry."""
    largest = (blocks.absmax if blocks.nested[1] is None else blocks.nested[1]).amax()
    out = Fp8Rows(largest.new_empty(shape, dtype=FP8), largest.new_empty(shape[0]))
    _launch_decode(blocks, out.values, largest, out.scales, shape[0])
    return out


def _launch_decode(blocks: Blocks, out: Tensor, *scaling: Tensor | int | None) -> None:
    count, (words, warps) = out.numel() // 8, tiles.FOUR_BIT
    stored = *blocks[:4], *blocks.nested
    launch(_decode, -(-count // words), out, *stored, *scaling, count, words, warps=warps, fuse=False)


def decode_transposed(blocks: Blocks, scale: Tensor, out: Tensor) -> None:
    """Fills `out` `[inputs, outputs]`, whose rows are contiguous, with FP8 values of that one scale."""
    (width, height), tile = out.shape, tiles.FOUR_BIT_TRANSPOSE
    arguments = *blocks[:4], *blocks.nested, scale, out.stride(0), height, width, tile.rows, tile.columns
    launch(_transpose_to_fp8, tile.programs(height, width), out, *arguments, warps=tile.warps, fuse=False)
