"""The matmul `x @ w.T` with the softmax's exponentials in its epilogue, for bf16 on Hopper.

Each tile turns its fp32 accumulator into `e = exp(z - shift)` and leaves partial row sums, so the logits
never reach memory and are never rounded. Beyond the matmul's own reads, it writes 2 bytes an entry when a
gradient is wanted (the one rounding, to bf16) and next to nothing otherwise. No atomics: `sum_partials` adds
the partial sums, which are under 2% of a block's bytes, in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from logitless.kernels import hardware
from logitless.kernels.head.logits import apply_epilogue, epilogue_arguments, load_or, times_slope
from logitless.kernels.head.types import Epilogue, Stats
from logitless.kernels.launch import FUSED, UNFUSED
from logitless.kernels.math import exp
from logitless.kernels.tiles import MatmulTile

# A row's sum may reach this before its shift counts as too low. Its square must still fit in fp32.
MAX_SUM = tl.constexpr(2.0**60)
SUM_ROWS, SUM_PIECES = tl.constexpr(16), tl.constexpr(128)


class Partials(NamedTuple):
    """`[pieces, rows]` tensors with the meanings that `Stats` gives them; None for those not wanted."""

    rest: Tensor | None = None
    moment: Tensor | None = None
    square: Tensor | None = None
    logit_sum: Tensor | None = None
    top: Tensor | None = None
    top_id: Tensor | None = None


class RowScales(NamedTuple):
    """[rows] vectors that make the stored block the finished dlogits, when the statistics are known."""

    weight: Tensor | None = None
    log_p_weight: Tensor | None = None
    target_grad: Tensor | None = None
    flat: Tensor | None = None


@triton.jit
def _epilogue(
    acc, first_row, piece, out_desc, target_ptr, shift_ptr, bias_ptr, class_weight_ptr,
    rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr,
    weight_ptr, log_p_weight_ptr, target_grad_ptr, flat_ptr, height, width, scale, cap, RAGGED: tl.constexpr,
):  # fmt: skip
    rows = first_row + tl.arange(0, acc.shape[0])
    first_column = piece * acc.shape[1]
    steps = tl.arange(0, acc.shape[1])
    live, inside = rows < height, steps < width - first_column
    at = piece.to(tl.int64) * height + rows
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + first_column + steps, inside, 0.0)[None, :]
    z = apply_epilogue(acc, scale, cap)
    class_weight = load_or(class_weight_ptr, first_column + steps, inside, 1.0)

    if logit_sum_ptr is not None:
        tl.store(logit_sum_ptr + at, tl.sum(z * tl.where(inside, class_weight, 0.0)[None, :], 1), live)
    if top_ptr is not None:
        visible = tl.where(inside[None, :], z, float("-inf")) if RAGGED else z
        top = tl.max(visible, 1)
        tl.store(top_ptr + at, top, live)
        if top_id_ptr is not None:
            step = tl.min(tl.where(visible == top[:, None], steps[None, :], acc.shape[1] - 1), 1)
            tl.store(top_id_ptr + at, first_column + step, live)

    if shift_ptr is not None:
        is_target = steps[None, :] == (tl.load(target_ptr + rows, live, 0).to(tl.int32) - first_column)[:, None]
        shifted = z - tl.load(shift_ptr + rows, live, 0.0)[:, None]
        e = exp(shifted)
        if target_grad_ptr is None:
            e = tl.where(is_target | ~inside[None, :] if RAGGED else is_target, 0.0, e)
            tl.store(rest_ptr + at, tl.sum(e, 1), live)
            if moment_ptr is not None:
                # The floor keeps a masked logit's 0 * -inf out of the sum.
                tl.store(moment_ptr + at, tl.sum(e * tl.maximum(shifted, -128.0), 1), live)
            if square_ptr is not None:
                tl.store(square_ptr + at, tl.sum(e * e, 1), live)
        else:
            weight = tl.load(weight_ptr + rows, live, 0.0)[:, None]
            if log_p_weight_ptr is not None:
                log_p_weight = tl.load(log_p_weight_ptr + rows, live, 0.0)[:, None]
                weight = tl.fma(log_p_weight, tl.maximum(shifted, -128.0), weight)
            e = tl.where(is_target, tl.load(target_grad_ptr + rows, live, 0.0)[:, None], e * weight)
            if flat_ptr is not None:
                e -= tl.load(flat_ptr + rows, live, 0.0)[:, None] * class_weight[None, :]
        if out_desc is not None:
            out_desc.store([first_row, first_column], times_slope(e, z, scale, cap).to(tl.bfloat16))


@triton.jit
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit(do_not_specialize=["height"])
def _exp_matmul(
    x_desc, w_desc, out_desc, enabled_ptr, target_ptr, shift_ptr, bias_ptr, class_weight_ptr,
    rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr,
    weight_ptr, log_p_weight_ptr, target_grad_ptr, flat_ptr, height, width, hidden_size, scale, cap,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr, PIECES: tl.constexpr,
    PROGRAMS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    row_tiles, column_tiles = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    tiles = row_tiles * column_tiles
    if enabled_ptr is not None:
        tiles = tl.where(tl.load(enabled_ptr) != 0, tiles, 0)
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        band, within = tile // (GROUP * column_tiles) * GROUP, tile % (GROUP * column_tiles)
        band_size = tl.minimum(row_tiles - band, GROUP)
        first_row, column_tile = (band + within % band_size) * ROWS, within // band_size
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(hidden_size, INNER)):
            x = x_desc.load([first_row, step * INNER])
            acc = tl.dot(x, w_desc.load([column_tile * COLUMNS, step * INNER]).T, acc)
        if PIECES == 1:
            pieces = (acc,)
        elif PIECES == 2:
            pieces = _halves(acc)
        else:
            left, right = _halves(acc)
            pieces = _halves(left) + _halves(right)
        for piece in tl.static_range(PIECES):
            _epilogue(
                pieces[piece], first_row, column_tile * PIECES + piece, out_desc, target_ptr, shift_ptr, bias_ptr,
                class_weight_ptr, rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr,
                weight_ptr, log_p_weight_ptr, target_grad_ptr, flat_ptr, height, width, scale, cap, RAGGED,
            )  # fmt: skip


def piece_count(width: int, tile: MatmulTile) -> int:
    return -(-width // tile.columns) * tile.pieces


def exp_matmul(
    x: Tensor,
    w: Tensor,
    epilogue: Epilogue,
    tile: MatmulTile,
    *,
    target: Tensor | None = None,
    shift: Tensor | None = None,
    partials: Partials = Partials(),
    scales: RowScales = RowScales(),
    out: Tensor | None = None,
    enabled: Tensor | None = None,
) -> None:
    """Fill `partials`, and write `out` [rows, columns]: dlogits with `scales`, else `e * dz/dacc` and 0 at the target.

    The launch does nothing if `enabled` holds 0 on the device, so the host need not wait to decide.
    """
    (height, hidden_size), width = x.shape, len(w)
    programs = hardware.multiprocessors(x.device) * tile.per_multiprocessor
    _exp_matmul[(programs,)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.inner]),
        TensorDescriptor.from_tensor(w, [tile.columns, tile.inner]),
        None if out is None else TensorDescriptor.from_tensor(out, [tile.rows, tile.piece]),
        enabled, target, shift, epilogue.bias, epilogue.class_weight, *partials, *scales,
        height, width, hidden_size, *epilogue_arguments(epilogue.scale, epilogue.cap),
        ROWS=tile.rows, COLUMNS=tile.columns, INNER=tile.inner, GROUP=tile.group, PIECES=tile.pieces,
        PROGRAMS=programs, RAGGED=width % tile.columns != 0, num_warps=tile.warps, num_stages=tile.stages, **UNFUSED,
    )  # fmt: skip


@triton.jit
def _offsets(start, rows, height, pieces):
    piece = (start + tl.arange(0, SUM_PIECES))[:, None]
    return piece.to(tl.int64) * height + rows[None, :], (piece < pieces) & (rows < height)[None, :]


@triton.jit
def _sum(partial_ptr, out_ptr, rows, height, pieces):
    scales = tl.zeros((SUM_PIECES, SUM_ROWS), tl.float32)
    for start in range(0, pieces, SUM_PIECES):
        at, inside = _offsets(start, rows, height, pieces)
        scales += tl.load(partial_ptr + at, inside, 0.0)
    total = tl.sum(scales, 0)
    tl.store(out_ptr + rows, total, rows < height)
    return total


@triton.jit
def _max(partial_ptr, rows, height, pieces):
    """Return each row's maximum, and the first piece that has it."""
    top, where = tl.full((SUM_ROWS,), float("-inf"), tl.float32), tl.zeros((SUM_ROWS,), tl.int32)
    for start in range(0, pieces, SUM_PIECES):
        at, inside = _offsets(start, rows, height, pieces)
        tops = tl.load(partial_ptr + at, inside, float("-inf"))
        best = tl.max(tops, 0)
        first = tl.min(tl.where(tops == best[None, :], start + tl.arange(0, SUM_PIECES)[:, None], pieces - 1), 0)
        top, where = tl.maximum(top, best), tl.where(best > top, first, where)
    return top, where


@triton.jit(do_not_specialize=["height", "pieces"])
def _sum_partials(
    rests_ptr, moments_ptr, squares_ptr, logit_sums_ptr, tops_ptr, top_ids_ptr,
    rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr, overflow_ptr, height, pieces,
    RETRY: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * SUM_ROWS + tl.arange(0, SUM_ROWS)
    if not RETRY or tl.load(overflow_ptr) != 0:
        rest = _sum(rests_ptr, rest_ptr, rows, height, pieces)
        if not RETRY:
            tl.atomic_max(overflow_ptr, 1, tl.min((rest <= MAX_SUM).to(tl.int32)) == 0)
        if moments_ptr is not None:
            _sum(moments_ptr, moment_ptr, rows, height, pieces)
        if squares_ptr is not None:
            _sum(squares_ptr, square_ptr, rows, height, pieces)
        if logit_sums_ptr is not None:
            _sum(logit_sums_ptr, logit_sum_ptr, rows, height, pieces)
        if tops_ptr is not None:
            top, piece = _max(tops_ptr, rows, height, pieces)
            tl.store(top_ptr + rows, top, rows < height)
            at = top_id_ptr + rows
            tl.store(at, tl.load(top_ids_ptr + piece.to(tl.int64) * height + rows, rows < height), rows < height)


def sum_partials(partials: Partials, stats: Stats, overflow: Tensor, *, retry: bool) -> None:
    """Sum `partials` into `stats`, and set `overflow` if a sum is out of range. A `retry` runs only if it is set."""
    assert partials.rest is not None
    pieces, height = partials.rest.shape
    totals = (getattr(stats, name) for name in Partials._fields)
    _sum_partials[(triton.cdiv(height, SUM_ROWS.value),)](
        *partials, *totals, overflow, height, pieces, RETRY=retry, **FUSED
    )


@triton.jit(do_not_specialize=["height", "pieces"])
def _raise_shift(tops_ptr, rest_ptr, shift_ptr, height, pieces):
    rows = tl.program_id(0) * SUM_ROWS + tl.arange(0, SUM_ROWS)
    overflowed = ~(tl.load(rest_ptr + rows, rows < height, 0.0) <= MAX_SUM)
    if tl.max(overflowed.to(tl.int32)) > 0:
        tl.store(shift_ptr + rows, _max(tops_ptr, rows, height, pieces)[0], overflowed)


def raise_shift(tops: Tensor, stats: Stats) -> None:
    """Give each row whose sum overflowed its true maximum as its shift. Other rows keep their results to the bit."""
    pieces, height = tops.shape
    _raise_shift[(triton.cdiv(height, SUM_ROWS.value),)](tops, stats.rest, stats.shift, height, pieces, **FUSED)
