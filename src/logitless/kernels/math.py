"""Elementary functions for device code, in fp32."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x):
    return tl.exp2(x * LOG2E)


@triton.jit
def tanh(x):
    """Good to about 2e-7. The hardware's own is good to 5e-4, which a cap of 30 turns into 1e-2 in a logit."""
    square = x * x
    near_zero = x * tl.fma(square, tl.fma(square, 2.0 / 15.0, -1.0 / 3.0), 1.0)
    root = tl.rsqrt(exp(2.0 * x) + 1.0)  # squared, this is a reciprocal without a division's range checks
    return tl.where(square < 0.015625, near_zero, tl.fma(-2.0 * root, root, 1.0))
