"""Device functions that the kernels share: the tail, its slope, and a row's gradient coefficients. All in fp32."""

import triton
import triton.language as tl

from logitless.kernels.math import exp, tanh

# Stands for the maximum of nothing. With -inf, a leading block of masked logits would give inf - inf.
LOWEST = tl.constexpr(-3.4028234e38)
# Where the largest logit is subtracted, it must cancel exactly. A fused multiply-add would leave the rounding
# error of `scale * product` in the exponent, which overflows for very large logits.
UNFUSED = {"enable_fp_fusion": False}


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
