"""Decoding a matrix of 4-bit codes, with the statistics of its blocks, in one launch.

It reads half a byte for each entry and writes the entry. Each step is in fp32 and is rounded as bitsandbytes rounds it,
so there are no fused multiply-adds.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.types import Blocks


@triton.jit(do_not_specialize=["count"])
def _decode(
    out_ptr, codes_ptr, levels_ptr, absmax_ptr, SIZE: tl.constexpr,
    nested_levels_ptr, nested_absmax_ptr, offset_ptr, NESTED_SIZE: tl.constexpr, count, WORDS: tl.constexpr,
):  # fmt: skip
    """A thread takes a 32-bit word of eight codes, which lie in one block."""
    words = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)[:, None]
    inside, blocks = words < count, words // (SIZE // 8)
    codes = tl.load(codes_ptr.to(tl.pointer_type(tl.int32)) + words, inside, 0)
    absmax = tl.load(absmax_ptr + blocks, inside, 0)
    if NESTED_SIZE is not None:
        nested_absmax = tl.load(nested_absmax_ptr + blocks // NESTED_SIZE, inside, 0)
        absmax = tl.load(nested_levels_ptr + absmax.to(tl.int32)) * nested_absmax + tl.load(offset_ptr)
    codes = (codes >> (tl.arange(0, 8)[None, :] ^ 1) * 4) & 15
    # Flat, the look-up takes the store's layout. As a matrix it would pass through shared memory.
    levels = tl.load(levels_ptr + tl.reshape(codes, (WORDS * 8,)))
    values = levels * tl.reshape(tl.broadcast_to(absmax, (WORDS, 8)), (WORDS * 8,))
    at = tl.program_id(0).to(tl.int64) * WORDS * 8 + tl.arange(0, WORDS * 8)
    tl.store(out_ptr + at, values, at < count.to(tl.int64) * 8)


def decode(blocks: Blocks, out: Tensor) -> None:
    """Fills `out`, which is contiguous. Its size and the blocks' are multiples of 8."""
    count, (words, warps) = out.numel() // 8, tiles.FOUR_BIT
    launch(_decode, -(-count // words), out, *blocks[:4], *blocks.nested, count, words, warps=warps, fuse=False)
