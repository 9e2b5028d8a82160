"""Device functions that the head's kernels share: the epilogue, its derivative, and a row's scales. All in fp32.

Kernels that subtract the largest logit are launched `UNFUSED`, since it must cancel exactly. A fused multiply-add would
leave the rounding error of `scale * acc` in the exponent, which overflows for very large logits.
"""

import triton
import triton.language as tl

from logitless.kernels.math import exp, tanh

# Stands for the maximum of nothing. With -inf, a leading block of masked logits would give inf - inf.
LOWEST = tl.constexpr(-3.4028234e38)


@triton.jit
def apply_epilogue(acc, scale, cap):
    """Turn the matmul's accumulator into logits. `scale` is None for 1, and `cap` for no cap."""
    z = acc
    if scale is not None:
        z = z * scale
    if cap is not None:
        z = cap * tanh(z * (1.0 / cap))
    return z


@triton.jit
def load_logits(row_ptr, bias_ptr, columns, mask, scale, cap):
    acc = tl.load(row_ptr + columns, mask, 0.0).to(tl.float32)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + columns, mask, 0.0)
    return apply_epilogue(acc, scale, cap)


@triton.jit
def times_slope(dz, z, scale, cap):
    """Backpropagate `dz` through the scale and the soft-cap."""
    if cap is not None:
        ratio = z * (1.0 / cap)
        dz = dz * (1.0 - ratio * ratio)
    if scale is not None:
        dz = dz * scale
    return dz


@triton.jit
def load_or(pointer, index, mask, absent: tl.constexpr):
    """Load an optional vector's entries, or `absent` where there is no vector."""
    value = tl.full(index.shape, absent, tl.float32)
    if pointer is not None:
        value = tl.load(pointer + index, mask, absent)
    return value


@triton.jit
def row_scales(shift, target_logit, rest, hard, soft, z_loss, entropy):
    """Return weight, log_p_weight, target_grad. Off the target, `dz = e * (weight + log_p_weight * (z - shift))`."""
    gap = target_logit - shift
    target_e = exp(gap)
    total = rest + target_e
    log_total = tl.log(total)
    soft = soft + z_loss * (shift + log_total)
    target_log_p = tl.where(target_e > 0, gap - log_total, 0.0)
    target_grad = target_e / total * (soft + entropy * target_log_p) - hard * (rest / total)
    return (hard + soft - entropy * log_total) / total, entropy / total, target_grad


def epilogue_arguments(scale: float, cap: float | None) -> tuple[float | None, float | None]:
    """Replace a scale of 1 by None, which compiles the step away."""
    return None if scale == 1 else scale, cap
