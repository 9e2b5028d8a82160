"""Scaling and rounding to FP8 e4m3, for the device code of any kernel that writes such an operand."""

import triton
import triton.language as tl

from logitless.kernels.layers import types

LARGEST, LEAST_SCALE = tl.constexpr(448.0), tl.constexpr(types.LEAST_SCALE)


@triton.jit
def fp8_scale(largest):
    return tl.maximum(largest * (1.0 / LARGEST), LEAST_SCALE)


@triton.jit
def to_fp8(x, gain):
    """It saturates, and keeps a NaN. So an infinity, whose row has a gain of 0, becomes NaN."""
    return (x.to(tl.float32) * gain).to(tl.float8e4nv)


@triton.jit
def paired_gain(scale_ptr, partner_ptr, scales, rows, height):
    """Return what rows with these scales are multiplied by for a `Transposed` copy that has a partner."""
    return tl.sqrt(tl.load(partner_ptr + rows, rows < height, 0.0)) * tl.rsqrt(scales) * (1.0 / tl.load(scale_ptr))


@triton.jit
def raise_scales(scales_ptr, magnitudes, rows, inside, height):
    """Make the rows' scales cover this tile. Positive floats are ordered as their bits are."""
    scales = fp8_scale(tl.max(tl.where(inside, magnitudes, 0.0), 1, keep_dims=True)).to(tl.int32, bitcast=True)
    tl.atomic_max(scales_ptr.to(tl.pointer_type(tl.int32)) + rows, scales, rows < height, sem="relaxed")
