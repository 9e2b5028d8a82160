"""A divergence between a student's row of logits and a teacher's, and its gradient; one program a row.

With `p` the student's softmax, `q` the teacher's and `m = (1 - beta) * p + beta * q`:

    beta = 0   KL(q || p)                                    dz = p - q
    beta = 1   KL(p || q)                                    dz = p * (log(p / q) - KL(p || q))
    between    beta * KL(q || m) + (1 - beta) * KL(p || m)   dz = (1 - beta) * p * (log(p / m) - KL(p || m))

Three passes read both fp32 rows: for the normalisers, the sums, and the gradient, which is rounded once.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.head.logits import LOWEST, epilogue_arguments, load_logits, times_slope
from logitless.kernels.head.types import Epilogue, PairStats
from logitless.kernels.launch import UNFUSED
from logitless.kernels.math import exp
from logitless.kernels.tiles import pair_tile


@triton.jit
def _normaliser(row_ptr, bias_ptr, width, scale, cap, BLOCK: tl.constexpr):
    shift, total = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.where(
            columns < width, load_logits(row_ptr, bias_ptr, columns, columns < width, scale, cap), -float("inf")
        )
        peak = tl.maximum(tl.max(z), shift)
        total = exp(shift - peak) * total + tl.sum(exp(z - peak))
        shift = peak
    return shift, tl.log(total)


@triton.jit
def _softmax(row_ptr, bias_ptr, columns, inside, shift, log_total, scale, cap):
    z = load_logits(row_ptr, bias_ptr, columns, inside, scale, cap)
    log_p = z - shift - log_total
    return z, log_p, tl.where(inside, exp(log_p), 0.0)


@triton.jit
def weighted(p, value):
    """Return `p * value`, and 0 where `p` is, even against an infinity."""
    return tl.where(p == 0, 0.0, p * value)


@triton.jit
def _log_mixture(p, log_p, q, log_q, beta, KIND: tl.constexpr):
    """Return log m, which both distributions are compared with."""
    if KIND == "forward":
        log_m = log_p
    elif KIND == "reverse":
        log_m = log_q
    else:
        m = (1.0 - beta) * p + beta * q
        log_m = tl.log(tl.where(m < 1e-37, 1e-37, m))
    return log_m


@triton.jit
def _divergence_rows(
    student_ptr, teacher_ptr, out_ptr, weight_ptr, bias_ptr, teacher_bias_ptr,
    shift_ptr, log_total_ptr, teacher_shift_ptr, teacher_log_total_ptr, student_kl_ptr, teacher_kl_ptr, entropy_ptr,
    stride, out_stride, width, beta, share, scale, cap, teacher_scale, teacher_cap,
    KIND: tl.constexpr, COMPUTE_STATS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    student_ptr += row * stride
    teacher_ptr += row * stride
    if COMPUTE_STATS:
        shift, log_total = _normaliser(student_ptr, bias_ptr, width, scale, cap, BLOCK)
        their_shift, their_total = _normaliser(teacher_ptr, teacher_bias_ptr, width, teacher_scale, teacher_cap, BLOCK)
        ours, theirs = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        entropy = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < width
            z, log_p, p = _softmax(student_ptr, bias_ptr, columns, inside, shift, log_total, scale, cap)
            z, log_q, q = _softmax(
                teacher_ptr, teacher_bias_ptr, columns, inside, their_shift, their_total, teacher_scale, teacher_cap
            )
            log_m = _log_mixture(p, log_p, q, log_q, beta, KIND)
            if KIND != "forward":
                ours += weighted(p, log_p - log_m)
            if KIND != "reverse":
                theirs += weighted(q, log_q - log_m)
            if entropy_ptr is not None:
                entropy -= weighted(p, log_p)
        student_kl = tl.sum(ours)
        tl.store(shift_ptr + row, shift)
        tl.store(log_total_ptr + row, log_total)
        tl.store(teacher_shift_ptr + row, their_shift)
        tl.store(teacher_log_total_ptr + row, their_total)
        tl.store(student_kl_ptr + row, student_kl)
        tl.store(teacher_kl_ptr + row, tl.sum(theirs))
        if entropy_ptr is not None:
            tl.store(entropy_ptr + row, tl.sum(entropy))
    else:
        shift, log_total = tl.load(shift_ptr + row), tl.load(log_total_ptr + row)
        their_shift, their_total = tl.load(teacher_shift_ptr + row), tl.load(teacher_log_total_ptr + row)
        student_kl = tl.load(student_kl_ptr + row)

    if out_ptr is not None:
        weight = tl.load(weight_ptr + row)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < width
            z, log_q, q = _softmax(
                teacher_ptr, teacher_bias_ptr, columns, inside, their_shift, their_total, teacher_scale, teacher_cap
            )
            z, log_p, p = _softmax(student_ptr, bias_ptr, columns, inside, shift, log_total, scale, cap)
            if KIND == "forward":
                dz = p - q
            else:
                dz = share * weighted(p, log_p - _log_mixture(p, log_p, q, log_q, beta, KIND) - student_kl)
            tl.store(out_ptr + row * out_stride + columns, times_slope(weight * dz, z, scale, cap), inside)


def divergence_rows(
    logits: tuple[Tensor, Tensor],
    epilogues: tuple[Epilogue, Epilogue],
    beta: float,
    stats: PairStats,
    *,
    compute_stats: bool,
    weight: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    """Fill `stats` if `compute_stats`, else read them, and write the gradient times `weight` [rows] to `out`.

    The pairs are the student's, then the teacher's. Both logits are [rows, vocabulary], with equal strides.
    """
    (height, width), (ours, theirs) = logits[0].shape, epilogues
    tile, kind = pair_tile(width), {0: "forward", 1: "reverse"}.get(beta, "mixture")  # type: ignore[call-overload]
    _divergence_rows[(height,)](
        *logits, out, weight, ours.bias, theirs.bias, *stats, logits[0].stride(0), 0 if out is None else out.stride(0),
        width, beta, 1.0 if beta == 1 else 1 - beta,
        *epilogue_arguments(ours.scale, ours.cap), *epilogue_arguments(theirs.scale, theirs.cap),
        KIND=kind, COMPUTE_STATS=compute_stats, BLOCK=tile.columns, num_warps=tile.warps, **UNFUSED,
    )  # fmt: skip
