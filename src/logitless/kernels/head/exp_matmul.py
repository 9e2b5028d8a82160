"""The product `x @ w.T` with the softmax's exponentials in its epilogue, for bf16 on Hopper.

Each tile turns its fp32 accumulator into `e = exp(z - shift)` and leaves partial row sums, so the logits
never reach memory and are never rounded. Beyond the product's own reads, it writes 2 bytes an entry when a
gradient is wanted (the one rounding, to bf16) and next to nothing otherwise. No atomics: the caller adds
the partial sums in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from logitless.kernels import hardware
from logitless.kernels.head.logits import UNFUSED, apply_tail, load_or, tail_arguments, times_slope
from logitless.kernels.head.types import Epilogue
from logitless.kernels.math import exp
from logitless.kernels.tiles import ProductTile


class Partials(NamedTuple):
    """`[pieces, rows]` tensors with the meanings that `Stats` gives them; None for those not wanted."""

    rest: Tensor | None = None
    moment: Tensor | None = None
    square: Tensor | None = None
    logit_sum: Tensor | None = None
    top: Tensor | None = None
    top_id: Tensor | None = None


class Terms(NamedTuple):
    """Per-row terms that make the stored block the finished gradient, when the statistics are known."""

    weight: Tensor | None = None
    lean: Tensor | None = None
    entry: Tensor | None = None
    flat: Tensor | None = None


@triton.jit
def _epilogue(
    product, first_row, piece, out_desc, target_ptr, shift_ptr, bias_ptr, class_weight_ptr,
    rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr, weight_ptr, lean_ptr, entry_ptr, flat_ptr,
    height, width, scale, cap, RAGGED: tl.constexpr,
):  # fmt: skip
    rows = first_row + tl.arange(0, product.shape[0])
    first_column = piece * product.shape[1]
    steps = tl.arange(0, product.shape[1])
    live, inside = rows < height, steps < width - first_column
    at = piece.to(tl.int64) * height + rows
    if bias_ptr is not None:
        product += tl.load(bias_ptr + first_column + steps, inside, 0.0)[None, :]
    z = apply_tail(product, scale, cap)
    class_weight = load_or(class_weight_ptr, first_column + steps, inside, 1.0)

    if logit_sum_ptr is not None:
        tl.store(logit_sum_ptr + at, tl.sum(z * tl.where(inside, class_weight, 0.0)[None, :], 1), live)
    if top_ptr is not None:
        visible = tl.where(inside[None, :], z, float("-inf")) if RAGGED else z
        top = tl.max(visible, 1)
        tl.store(top_ptr + at, top, live)
        if top_id_ptr is not None:
            step = tl.min(tl.where(visible == top[:, None], steps[None, :], product.shape[1] - 1), 1)
            tl.store(top_id_ptr + at, first_column + step, live)

    if shift_ptr is not None:
        is_target = steps[None, :] == (tl.load(target_ptr + rows, live, 0).to(tl.int32) - first_column)[:, None]
        lowered = z - tl.load(shift_ptr + rows, live, 0.0)[:, None]
        e = exp(lowered)
        if entry_ptr is None:
            e = tl.where(is_target | ~inside[None, :] if RAGGED else is_target, 0.0, e)
            tl.store(rest_ptr + at, tl.sum(e, 1), live)
            if moment_ptr is not None:
                # The floor keeps a masked logit's 0 * -inf out of the sum.
                tl.store(moment_ptr + at, tl.sum(e * tl.maximum(lowered, -128.0), 1), live)
            if square_ptr is not None:
                tl.store(square_ptr + at, tl.sum(e * e, 1), live)
        else:
            weight = tl.load(weight_ptr + rows, live, 0.0)[:, None]
            if lean_ptr is not None:
                weight = tl.fma(tl.load(lean_ptr + rows, live, 0.0)[:, None], tl.maximum(lowered, -128.0), weight)
            e = tl.where(is_target, tl.load(entry_ptr + rows, live, 0.0)[:, None], e * weight)
            if flat_ptr is not None:
                e -= tl.load(flat_ptr + rows, live, 0.0)[:, None] * class_weight[None, :]
        if out_desc is not None:
            out_desc.store([first_row, first_column], times_slope(e, z, scale, cap).to(tl.bfloat16))


@triton.jit
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit(do_not_specialize=["height"])
def _exp_product(
    x_desc, w_desc, out_desc, gate_ptr, target_ptr, shift_ptr, bias_ptr, class_weight_ptr,
    rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr, weight_ptr, lean_ptr, entry_ptr, flat_ptr,
    height, width, depth, scale, cap,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, PIECES: tl.constexpr,
    PROGRAMS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    row_tiles, column_tiles = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    tiles = row_tiles * column_tiles
    if gate_ptr is not None:
        tiles = tl.where(tl.load(gate_ptr) != 0, tiles, 0)
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        band, within = tile // (GROUP * column_tiles) * GROUP, tile % (GROUP * column_tiles)
        band_size = tl.minimum(row_tiles - band, GROUP)
        first_row, column_tile = (band + within % band_size) * ROWS, within // band_size
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(depth, DEPTH)):
            x = x_desc.load([first_row, step * DEPTH])
            product = tl.dot(x, w_desc.load([column_tile * COLUMNS, step * DEPTH]).T, product)
        if PIECES == 1:
            pieces = (product,)
        elif PIECES == 2:
            pieces = _halves(product)
        else:
            left, right = _halves(product)
            pieces = _halves(left) + _halves(right)
        for piece in tl.static_range(PIECES):
            _epilogue(
                pieces[piece], first_row, column_tile * PIECES + piece, out_desc, target_ptr, shift_ptr, bias_ptr,
                class_weight_ptr, rest_ptr, moment_ptr, square_ptr, logit_sum_ptr, top_ptr, top_id_ptr,
                weight_ptr, lean_ptr, entry_ptr, flat_ptr, height, width, scale, cap, RAGGED,
            )  # fmt: skip


def piece_count(width: int, tile: ProductTile) -> int:
    return -(-width // tile.columns) * tile.pieces


def exp_product(
    x: Tensor,
    w: Tensor,
    tail: Epilogue,
    tile: ProductTile,
    *,
    target: Tensor | None = None,
    shift: Tensor | None = None,
    partials: Partials = Partials(),
    terms: Terms = Terms(),
    out: Tensor | None = None,
    gate: Tensor | None = None,
) -> None:
    """Without `terms`, `out` gets `e` times the tail's slope, and 0 at the target.

    With a `gate` the launch does nothing if that number is 0, so the host need not wait to decide.
    """
    (height, depth), width = x.shape, len(w)
    programs = hardware.multiprocessors(x.device) * tile.per_multiprocessor
    _exp_product[(programs,)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(w, [tile.columns, tile.depth]),
        None if out is None else TensorDescriptor.from_tensor(out, [tile.rows, tile.piece]),
        gate, target, shift, tail.bias, tail.class_weight, *partials, *terms,
        height, width, depth, *tail_arguments(tail.scale, tail.cap),
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, GROUP=tile.group, PIECES=tile.pieces,
        PROGRAMS=programs, RAGGED=width % tile.columns != 0, num_warps=tile.warps, num_stages=tile.stages, **UNFUSED,
    )  # fmt: skip
