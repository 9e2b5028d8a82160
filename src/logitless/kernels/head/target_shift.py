"""The per-row steps around `exp_product`.

A softmax needs a shift, and any value near the row's logits will do. The target's logit is known after one
dot product, before the large product starts, so no pass over the logits is needed to find a maximum.
Each kernel here moves O(rows) or O(rows x hidden) bytes, except `smooth`, which rewrites the block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.head.exp_matmul import Terms
from logitless.kernels.head.gather_dot import dot
from logitless.kernels.head.logits import UNFUSED, apply_tail, load_or, row_terms, tail_arguments, times_slope
from logitless.kernels.head.types import Epilogue, Pull, Stats

# Shifting a little above the target leaves more of bf16's range for logits that top it: 63 nats in all.
HEADROOM = tl.constexpr(22.0)
ROWS = 128


@triton.jit
def _anchor(x_ptr, w_ptr, bias_ptr, target_ptr, shift_ptr, target_logit_ptr, alarm_ptr, width, depth, scale, cap):
    row = tl.program_id(0).to(tl.int64)
    tl.store(alarm_ptr, 0, row == 0)
    target = tl.load(target_ptr + row)
    is_here = (target >= 0) & (target < width)
    # Where another rank holds the target, any column's logit serves as the shift.
    column = tl.where(is_here, target, 0)
    product = dot(x_ptr + row * depth, w_ptr + column * depth, depth)
    z = apply_tail(product + load_or(bias_ptr, column, True, 0.0), scale, cap)
    tl.store(shift_ptr + row, z + HEADROOM)
    tl.store(target_logit_ptr + row, tl.where(is_here, z, float("-inf")))


def anchor(x: Tensor, w: Tensor, target: Tensor, tail: Epilogue, stats: Stats) -> Tensor:
    """Fill `stats.target_logit` and `stats.shift`. Returns a cleared alarm for `add_up`, which saves a launch."""
    alarm = x.new_empty((), dtype=torch.int32)
    _anchor[(x.shape[0],)](
        x, w, tail.bias, target, stats.shift, stats.target_logit, alarm, *w.shape,
        *tail_arguments(tail.scale, tail.cap), **UNFUSED,
    )  # fmt: skip
    return alarm


@triton.jit(do_not_specialize=["height"])
def _gradient_terms(
    shift_ptr, target_logit_ptr, rest_ptr, hard_ptr, soft_ptr, growth_ptr, tilt_ptr, weight_ptr, lean_ptr, entry_ptr,
    block_ptr, target_ptr, block_stride, height, scale, cap, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < height
    target_logit = tl.load(target_logit_ptr + rows, live, 0.0)
    rest, hard = tl.load(rest_ptr + rows, live, 0.0), tl.load(hard_ptr + rows, live, 0.0)
    weight, lean, entry = row_terms(
        tl.load(shift_ptr + rows, live, 0.0), target_logit, rest, hard,
        load_or(soft_ptr, rows, live, 0.0), load_or(growth_ptr, rows, live, 0.0), load_or(tilt_ptr, rows, live, 0.0),
    )  # fmt: skip
    if block_ptr is None:
        tl.store(entry_ptr + rows, entry, live)
        if lean_ptr is not None:
            tl.store(lean_ptr + rows, lean, live)
    else:
        # A z-loss can cancel the weight exactly. One at the level of that sum's rounding keeps the entry finite.
        least = 1e-7 * tl.abs(entry) / (rest + 1.0)
        weight = tl.where(tl.abs(weight) < least, least, weight)
        stored = times_slope(entry / tl.where(weight == 0, 1.0, weight), target_logit, scale, cap)
        tl.store(block_ptr + rows * block_stride + tl.load(target_ptr + rows, live, 0), stored, live)
    tl.store(weight_ptr + rows, weight, live)


def gradient_terms(stats: Stats, pull: Pull) -> Terms:
    weight, entry = (stats.rest.new_empty(len(stats.rest)) for _ in range(2))
    terms = Terms(weight, None if pull.tilt is None else weight.new_empty(len(weight)), entry, pull.flat)
    _launch_terms(stats, pull, terms, None, None, (None, None))
    return terms


def complete_block(block: Tensor, target: Tensor, tail: Epilogue, stats: Stats, pull: Pull) -> Tensor:
    """Write the target's entries into a block of exponentials. Times the returned row factors, it is the gradient."""
    factor = stats.rest.new_empty(len(block))
    _launch_terms(stats, pull, Terms(factor), block, target, tail_arguments(tail.scale, tail.cap))
    return factor


def _launch_terms(
    stats: Stats, pull: Pull, terms: Terms, block: Tensor | None, target: Tensor | None, tail: tuple[float | None, ...]
) -> None:
    height = len(stats.rest)
    _gradient_terms[(triton.cdiv(height, ROWS),)](
        stats.shift, stats.target_logit, stats.rest, pull.hard, pull.soft, pull.growth, pull.tilt,
        terms.weight, terms.lean, terms.entry, block, target, 0 if block is None else block.stride(0), height, *tail,
        ROWS=ROWS,
    )  # fmt: skip


@triton.jit
def _smooth(block_ptr, target_ptr, weight_ptr, entry_ptr, flat_ptr, class_weight_ptr, stride, width, scale,
            BLOCK: tl.constexpr):  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    at = block_ptr + row * stride + columns
    dz = tl.load(at, inside).to(tl.float32) * tl.load(weight_ptr + row)
    dz = tl.where(columns == tl.load(target_ptr + row), scale * tl.load(entry_ptr + row), dz)
    tl.store(at, dz - scale * tl.load(flat_ptr + row) * load_or(class_weight_ptr, columns, inside, 1.0), inside)


def smooth(block: Tensor, target: Tensor, tail: Epilogue, terms: Terms) -> None:
    """Turn a block of exponentials into the gradient with label smoothing, which no row factor can express.

    Not for a capped tail, whose slope would be needed for each entry.
    """
    height, width = block.shape
    _smooth[(height * triton.cdiv(width, 2048),)](
        block, target, terms.weight, terms.entry, terms.flat, tail.class_weight, block.stride(0), width, tail.scale,
        BLOCK=2048,
    )  # fmt: skip
