"""Joining `exp_product`'s partial results into a row's, in a fixed order. They are under 2% of a block's bytes."""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.head.exp_matmul import Partials
from logitless.kernels.head.types import Stats

# A row's sum may reach this before its shift counts as too low. Its square must still fit in fp32.
LIMIT = tl.constexpr(2.0**60)
ROWS, PIECES = tl.constexpr(16), tl.constexpr(128)


@triton.jit
def _places(start, rows, height, pieces):
    piece = (start + tl.arange(0, PIECES))[:, None]
    return piece.to(tl.int64) * height + rows[None, :], (piece < pieces) & (rows < height)[None, :]


@triton.jit
def _sum(partial_ptr, out_ptr, rows, height, pieces):
    terms = tl.zeros((PIECES, ROWS), tl.float32)
    for start in range(0, pieces, PIECES):
        at, inside = _places(start, rows, height, pieces)
        terms += tl.load(partial_ptr + at, inside, 0.0)
    total = tl.sum(terms, 0)
    tl.store(out_ptr + rows, total, rows < height)
    return total


@triton.jit
def _max(partial_ptr, rows, height, pieces):
    """Each row's maximum, and the first piece that has it."""
    top, where = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for start in range(0, pieces, PIECES):
        at, inside = _places(start, rows, height, pieces)
        tops = tl.load(partial_ptr + at, inside, float("-inf"))
        best = tl.max(tops, 0)
        first = tl.min(tl.where(tops == best[None, :], start + tl.arange(0, PIECES)[:, None], pieces - 1), 0)
        top, where = tl.maximum(top, best), tl.where(best > top, first, where)
    return top, where


@triton.jit(do_not_specialize=["height", "pieces"])
def _add_up(
    rests_ptr, moments_ptr, squares_ptr, logit_sums_ptr, tops_ptr, top_ids_ptr,
    rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr, alarm_ptr, height, pieces,
    AGAIN: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if not AGAIN or tl.load(alarm_ptr) != 0:
        rest = _sum(rests_ptr, rest_ptr, rows, height, pieces)
        if not AGAIN:
            tl.atomic_max(alarm_ptr, 1, tl.min((rest <= LIMIT).to(tl.int32)) == 0)
        if moments_ptr is not None:
            _sum(moments_ptr, moment_ptr, rows, height, pieces)
        if squares_ptr is not None:
            _sum(squares_ptr, square_ptr, rows, height, pieces)
        if logit_sums_ptr is not None:
            _sum(logit_sums_ptr, logit_sum_ptr, rows, height, pieces)
        if tops_ptr is not None:
            top, piece = _max(tops_ptr, rows, height, pieces)
            tl.store(top_ptr + rows, top, rows < height)
            tl.store(
                top_id_ptr + rows,
                tl.load(top_ids_ptr + piece.to(tl.int64) * height + rows, rows < height),
                rows < height,
            )


def add_up(partials: Partials, stats: Stats, alarm: Tensor, *, again: bool) -> None:
    """The first time, set `alarm` if a row's sum is out of range. `again`, do nothing unless it is set."""
    assert partials.rest is not None
    pieces, height = partials.rest.shape
    totals = (getattr(stats, name) for name in Partials._fields)
    _add_up[(triton.cdiv(height, ROWS.value),)](*partials, *totals, alarm, height, pieces, AGAIN=again)


@triton.jit(do_not_specialize=["height", "pieces"])
def _raise_shift(tops_ptr, rest_ptr, shift_ptr, height, pieces):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    overflowed = ~(tl.load(rest_ptr + rows, rows < height, 0.0) <= LIMIT)
    if tl.max(overflowed.to(tl.int32)) > 0:
        tl.store(shift_ptr + rows, _max(tops_ptr, rows, height, pieces)[0], overflowed)


def raise_shift(tops: Tensor, stats: Stats) -> None:
    """Give each row whose sum overflowed its true maximum as its shift. Other rows keep their results to the bit."""
    pieces, height = tops.shape
    _raise_shift[(triton.cdiv(height, ROWS.value),)](tops, stats.rest, stats.shift, height, pieces)
