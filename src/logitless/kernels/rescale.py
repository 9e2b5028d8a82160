"""Multiply a tensor in place by a number on the device, in fp32, and move no bytes if that number is 1.

Gradients are computed in the forward pass for an upstream gradient of 1, which is what usually arrives.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware


@triton.jit
def _rescale(tensor_ptr, factor_ptr, size, BLOCK: tl.constexpr):
    factor = tl.load(factor_ptr)
    if factor != 1:
        for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(tensor_ptr + at, tl.load(tensor_ptr + at, at < size).to(tl.float32) * factor, at < size)


def rescale(tensor: Tensor, factor: Tensor) -> None:
    """`tensor` is contiguous."""
    _rescale[(8 * hardware.multiprocessors(tensor.device),)](tensor, factor, tensor.numel(), BLOCK=4096, num_warps=8)
