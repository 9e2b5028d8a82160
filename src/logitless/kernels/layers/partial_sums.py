"""Splitting a thin matmul's sum between programs.

A second launch adds up the parts, since atomic additions would change the bits from run to run.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from logitless.kernels import hardware
from logitless.kernels.launch import launch

BLOCK = 512


@triton.jit(do_not_specialize=["parts", "size"])
def _add_up(parts_ptr, out_ptr, parts, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.range(parts, loop_unroll_factor=4):
        total += tl.load(parts_ptr + part * size.to(tl.int64) + at, at < size, 0.0)
    tl.store(out_ptr + at, total, at < size)


def split(like: Tensor, programs: int, steps: int, per_multiprocessor: int) -> tuple[int, int]:
    """Share out the `steps` of each of so many programs until they fill the GPU. Return the parts and their steps."""
    parts = max(per_multiprocessor * hardware.multiprocessors(like.device) // programs, 1)
    each = -(-steps // parts)
    return -(-steps // each), each


def room_for(parts: int, out: Tensor) -> Tensor:
    return out if parts == 1 else out.new_empty((parts, *out.shape), dtype=float32)


def finish(parts: Tensor, out: Tensor) -> None:
    if parts is not out:
        launch(_add_up, -(-out.numel() // BLOCK), parts, out, parts.shape[0], out.numel(), BLOCK)
