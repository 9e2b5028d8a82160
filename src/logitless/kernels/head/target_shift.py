"""The per-row steps around `exp_matmul`.

A softmax needs a shift, and any value near the row's logits will do. The target's logit is known after one
dot product, before the matmul starts, so no pass over the logits is needed to find a maximum.
Each kernel here moves O(rows) or O(rows x hidden) bytes, except `smooth`, which rewrites the block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.head.exp_matmul import RowScales
from logitless.kernels.head.gather_dot import dot
from logitless.kernels.head.logits import apply_epilogue, epilogue_arguments, load_or, row_scales, times_slope
from logitless.kernels.head.types import Epilogue, GradCoefficients, Stats
from logitless.kernels.launch import FUSED, UNFUSED

# Shifting a little above the target leaves more of bf16's range for logits that top it: 63 nats in all.
HEADROOM = tl.constexpr(22.0)
ROWS = 128


@triton.jit
def _set_shift(
    x_ptr, w_ptr, bias_ptr, target_ptr, shift_ptr, target_logit_ptr, overflow_ptr, width, hidden_size, scale, cap
):
    row = tl.program_id(0).to(tl.int64)
    tl.store(overflow_ptr, 0, row == 0)
    target = tl.load(target_ptr + row)
    is_here = (target >= 0) & (target < width)
    # Where another rank holds the target, any column's logit serves as the shift.
    column = tl.where(is_here, target, 0)
    acc = dot(x_ptr + row * hidden_size, w_ptr + column * hidden_size, hidden_size)
    z = apply_epilogue(acc + load_or(bias_ptr, column, True, 0.0), scale, cap)
    tl.store(shift_ptr + row, z + HEADROOM)
    tl.store(target_logit_ptr + row, tl.where(is_here, z, float("-inf")))


def set_shift(x: Tensor, w: Tensor, target: Tensor, epilogue: Epilogue, stats: Stats) -> Tensor:
    """Fill `stats.target_logit` and `stats.shift`. Return a cleared flag for `sum_partials`, which saves a launch."""
    overflow = x.new_empty((), dtype=torch.int32)
    _set_shift[(x.shape[0],)](
        x, w, epilogue.bias, target, stats.shift, stats.target_logit, overflow, *w.shape,
        *epilogue_arguments(epilogue.scale, epilogue.cap), **UNFUSED,
    )  # fmt: skip
    return overflow


@triton.jit(do_not_specialize=["height"])
def _row_scales(
    shift_ptr, target_logit_ptr, rest_ptr, hard_ptr, soft_ptr, z_loss_ptr, entropy_ptr,
    weight_ptr, log_p_weight_ptr, target_grad_ptr, block_ptr, target_ptr, block_stride, height, scale, cap,
    ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < height
    target_logit = tl.load(target_logit_ptr + rows, live, 0.0)
    rest, hard = tl.load(rest_ptr + rows, live, 0.0), tl.load(hard_ptr + rows, live, 0.0)
    weight, log_p_weight, target_grad = row_scales(
        tl.load(shift_ptr + rows, live, 0.0), target_logit, rest, hard,
        load_or(soft_ptr, rows, live, 0.0), load_or(z_loss_ptr, rows, live, 0.0), load_or(entropy_ptr, rows, live, 0.0),
    )  # fmt: skip
    if block_ptr is None:
        tl.store(target_grad_ptr + rows, target_grad, live)
        if log_p_weight_ptr is not None:
            tl.store(log_p_weight_ptr + rows, log_p_weight, live)
    else:
        # A z-loss can cancel the weight exactly. One at the level of that sum's rounding keeps the entry finite.
        least = 1e-7 * tl.abs(target_grad) / (rest + 1.0)
        weight = tl.where(tl.abs(weight) < least, least, weight)
        stored = times_slope(target_grad / tl.where(weight == 0, 1.0, weight), target_logit, scale, cap)
        tl.store(block_ptr + rows * block_stride + tl.load(target_ptr + rows, live, 0), stored, live)
    tl.store(weight_ptr + rows, weight, live)


def compute_row_scales(stats: Stats, coeffs: GradCoefficients) -> RowScales:
    weight, target_grad = (stats.rest.new_empty(len(stats.rest)) for _ in range(2))
    scales = RowScales(weight, None if coeffs.entropy is None else torch.empty_like(weight), target_grad, coeffs.flat)
    _launch_row_scales(stats, coeffs, scales, None, None, (None, None))
    return scales


def complete_block(block: Tensor, target: Tensor, epilogue: Epilogue, stats: Stats, coeffs: GradCoefficients) -> Tensor:
    """Write the target's entries into a block of exponentials. Times the returned row factors, it is the gradient."""
    factor = stats.rest.new_empty(len(block))
    _launch_row_scales(
        stats, coeffs, RowScales(factor), block, target, epilogue_arguments(epilogue.scale, epilogue.cap)
    )
    return factor


def _launch_row_scales(
    stats: Stats,
    coeffs: GradCoefficients,
    scales: RowScales,
    block: Tensor | None,
    target: Tensor | None,
    epilogue: tuple[float | None, ...],
) -> None:
    height = len(stats.rest)
    _row_scales[(triton.cdiv(height, ROWS),)](
        stats.shift, stats.target_logit, stats.rest, coeffs.hard, coeffs.soft, coeffs.z_loss, coeffs.entropy,
        scales.weight, scales.log_p_weight, scales.target_grad, block, target,
        0 if block is None else block.stride(0), height, *epilogue, ROWS=ROWS, **FUSED,
    )  # fmt: skip


@triton.jit
def _smooth(block_ptr, target_ptr, weight_ptr, target_grad_ptr, flat_ptr, class_weight_ptr, stride, width, scale,
            BLOCK: tl.constexpr):  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    at = block_ptr + row * stride + columns
    dz = tl.load(at, inside).to(tl.float32) * tl.load(weight_ptr + row)
    dz = tl.where(columns == tl.load(target_ptr + row), scale * tl.load(target_grad_ptr + row), dz)
    tl.store(at, dz - scale * tl.load(flat_ptr + row) * load_or(class_weight_ptr, columns, inside, 1.0), inside)


def smooth(block: Tensor, target: Tensor, epilogue: Epilogue, scales: RowScales) -> None:
    """Turn a block of exponentials into dlogits with label smoothing, which no row factor can express.

    Not for a soft-cap, whose derivative would be needed for each entry.
    """
    height, width = block.shape
    _smooth[(height * triton.cdiv(width, 2048),)](
        block, target, scales.weight, scales.target_grad, scales.flat, epilogue.class_weight, block.stride(0), width,
        epilogue.scale, BLOCK=2048, **FUSED,
    )  # fmt: skip
