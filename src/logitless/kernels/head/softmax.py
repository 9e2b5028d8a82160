"""Softmax statistics and the gradient of logits that are already in memory; one program a row.

The first pass reads the row and keeps a running maximum and sums. The second reads it again and writes the
gradient, in place or to another tensor. It runs backwards, to meet what the first pass left in L2.
Arithmetic is fp32; the only rounding is the gradient's, to its tensor's dtype.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.head.logits import LOWEST, epilogue_arguments, load_logits, load_or, row_scales, times_slope
from logitless.kernels.head.types import Epilogue, GradCoefficients, Stats
from logitless.kernels.launch import UNFUSED
from logitless.kernels.math import exp
from logitless.kernels.tiles import row_tile


@triton.jit
def _softmax_rows(
    logits_ptr, out_ptr, index_ptr, target_ptr, bias_ptr, class_weight_ptr,
    shift_ptr, target_logit_ptr, rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr,
    hard_ptr, soft_ptr, z_loss_ptr, entropy_ptr, flat_ptr,
    logits_stride, out_stride, width, scale, cap, COMPUTE_STATS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    place = row
    if index_ptr is not None:
        place = tl.load(index_ptr + row)
    row_ptr = logits_ptr + place * logits_stride
    target = tl.load(target_ptr + row).to(tl.int32)
    blocks = tl.cdiv(width, BLOCK)

    if COMPUTE_STATS:
        is_here = (target >= 0) & (target < width)
        target_logit = tl.where(is_here, load_logits(row_ptr, bias_ptr, target, is_here, scale, cap), float("-inf"))
        shift = tl.full((), LOWEST, tl.float32)
        rest, moment = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        square, logit_sum = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        top_id = tl.zeros((), tl.int32)
        for block in range(blocks):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            inside = columns < width
            z = load_logits(row_ptr, bias_ptr, columns, inside, scale, cap)
            if logit_sum_ptr is not None:
                logit_sum += tl.sum(tl.where(inside, z * load_or(class_weight_ptr, columns, inside, 1.0), 0.0))
            z = tl.where(inside, z, float("-inf"))
            peak = tl.maximum(tl.max(z), shift)
            if top_id_ptr is not None:
                top_id = tl.where(peak > shift, tl.min(tl.where(z == peak, columns, width)), top_id)
            decay = exp(shift - peak)
            e = tl.where(columns == target, 0.0, exp(z - peak))
            if moment_ptr is not None:
                moment = tl.where(decay > 0, decay * (moment + (shift - peak) * rest), 0.0)
                moment += tl.sum(tl.where(e > 0, e * (z - peak), 0.0))
            if square_ptr is not None:
                square = decay * decay * square + tl.sum(e * e)
            rest = decay * rest + tl.sum(e)
            shift = peak
        tl.store(shift_ptr + row, shift)
        tl.store(target_logit_ptr + row, target_logit)
        tl.store(rest_ptr + row, rest)
        if moment_ptr is not None:
            tl.store(moment_ptr + row, moment)
        if square_ptr is not None:
            tl.store(square_ptr + row, square)
        if logit_sum_ptr is not None:
            tl.store(logit_sum_ptr + row, logit_sum)
        if top_id_ptr is not None:
            tl.store(top_ptr + row, shift)
            tl.store(top_id_ptr + row, top_id)
    else:
        shift, target_logit, rest = tl.load(shift_ptr + row), tl.load(target_logit_ptr + row), tl.load(rest_ptr + row)

    if out_ptr is not None:
        soft, z_loss = load_or(soft_ptr, row, True, 0.0), load_or(z_loss_ptr, row, True, 0.0)
        entropy, flat = load_or(entropy_ptr, row, True, 0.0), load_or(flat_ptr, row, True, 0.0)
        weight, log_p_weight, target_grad = row_scales(
            shift, target_logit, rest, tl.load(hard_ptr + row), soft, z_loss, entropy
        )
        # Every thread has read the target's logit before any thread overwrites it.
        tl.debug_barrier()
        for block in range(blocks):
            columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            inside = columns < width
            z = load_logits(row_ptr, bias_ptr, columns, inside, scale, cap)
            e = exp(z - shift)
            dz = e * weight
            if entropy_ptr is not None:
                dz += tl.where(e > 0, e * log_p_weight * (z - shift), 0.0)
            dz = tl.where(columns == target, target_grad, dz)
            if flat_ptr is not None:
                dz -= flat * load_or(class_weight_ptr, columns, inside, 1.0)
            tl.store(out_ptr + place * out_stride + columns, times_slope(dz, z, scale, cap), inside)


def softmax_rows(
    logits: Tensor,
    target: Tensor,
    epilogue: Epilogue,
    stats: Stats,
    *,
    compute_stats: bool,
    coeffs: GradCoefficients | None = None,
    out: Tensor | None = None,
    index: Tensor | None = None,
) -> None:
    """Fill `stats` if `compute_stats`, else read them. Given `coeffs`, write dlogits to `out`, which may be `logits`.

    `index` lists the rows of `logits` and `out` that the per-row vectors describe.
    """
    width = logits.shape[1]
    tile = row_tile(width)
    _softmax_rows[(len(target),)](
        logits, out, index, target, epilogue.bias, epilogue.class_weight, *stats,
        *(coeffs or (None,) * len(GradCoefficients._fields)),
        logits.stride(0), 0 if out is None else out.stride(0), width, *epilogue_arguments(epilogue.scale, epilogue.cap),
        COMPUTE_STATS=compute_stats, BLOCK=tile.columns, num_warps=tile.warps, **UNFUSED,
    )  # fmt: skip
