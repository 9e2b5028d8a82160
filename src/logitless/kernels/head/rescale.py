"""Multiply a tensor in place by a number on the device, in fp32, and move no bytes if that number is 1.

Gradients are computed in the forward pass for an upstream gradient of 1, which is what usually arrives.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.launch import FUSED


@triton.jit
def _rescale(tensor_ptr, factor_ptr, size, BLOCK: tl.constexpr):
    factor = tl.load(factor_ptr)
    if factor != 1:
        for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(tensor_ptr + at, tl.load(tensor_ptr + at, at < size).to(tl.float32) * factor, at < size)


@triton.jit
def _rescale_columns(tensor_ptr, factor_ptr, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = tensor_ptr + rows * width + columns, (rows < height) & (columns < width)
    tl.store(at, tl.load(at, inside).to(tl.float32) * tl.load(factor_ptr + columns, columns < width), inside)


def rescale(tensor: Tensor, factor: Tensor) -> None:
    """`tensor` is contiguous. `factor` is one number, or a row with one for each column of a matrix."""
    if factor.dim() == 0:
        programs = 8 * hardware.multiprocessors(tensor.device)
        _rescale[(programs,)](tensor, factor, tensor.numel(), BLOCK=4096, num_warps=8, **FUSED)
    elif tensor.numel():
        height, width = tensor.shape
        programs = triton.cdiv(height, 32) * triton.cdiv(width, 128)
        _rescale_columns[(programs,)](tensor, factor, height, width, ROWS=32, COLUMNS=128, **FUSED)
