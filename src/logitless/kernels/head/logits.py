"""Device functions that the kernels share: the tail, its slope, and a row's gradient coefficients. All in fp32."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
# Stands for the maximum of nothing. With -inf, a leading block of masked logits would give inf - inf.
LOWEST = tl.constexpr(-3.4028234e38)
# Where the largest logit is subtracted, it must cancel exactly. A fused multiply-add would leave the rounding
# error of `scale * product` in the exponent, which overflows for very large logits.
UNFUSED = {"enable_fp_fusion": False}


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


@triton.jit
def apply_tail(product, scale, cap):
    """`scale` is None for 1 and `cap` for no cap."""
    z = product
    if scale is not None:
        z = z * scale
    if cap is not None:
        z = cap * tanh(z * (1.0 / cap))
    return z


@triton.jit
def load_logits(row_ptr, bias_ptr, columns, mask, scale, cap):
    product = tl.load(row_ptr + columns, mask, 0.0).to(tl.float32)
    if bias_ptr is not None:
        product += tl.load(bias_ptr + columns, mask, 0.0)
    return apply_tail(product, scale, cap)


@triton.jit
def times_slope(dz, z, scale, cap):
    """From the gradient of the logits to that of the product."""
    if cap is not None:
        ratio = z * (1.0 / cap)
        dz = dz * (1.0 - ratio * ratio)
    if scale is not None:
        dz = dz * scale
    return dz


@triton.jit
def load_or(pointer, index, mask, absent: tl.constexpr):
    """An optional vector's entries."""
    value = tl.full(index.shape, absent, tl.float32)
    if pointer is not None:
        value = tl.load(pointer + index, mask, absent)
    return value


@triton.jit
def row_terms(shift, target_logit, rest, hard, soft, growth, tilt):
    """`dz` is `e * (weight + lean * (z - shift))` off the target and `entry` on it, before label smoothing."""
    gap = target_logit - shift
    own = exp(gap)
    total = rest + own
    log_total = tl.log(total)
    soft = soft + growth * (shift + log_total)
    own_log_p = tl.where(own > 0, gap - log_total, 0.0)
    entry = own / total * (soft + tilt * own_log_p) - hard * (rest / total)
    return (hard + soft - tilt * log_total) / total, tilt / total, entry


def tail_arguments(scale: float, cap: float | None) -> tuple[float | None, float | None]:
    """None compiles the step away."""
    return None if scale == 1 else scale, cap
