"""The Hopper route: exponentials straight from the product's accumulator, shifted by the target's logit."""

from typing import cast

import torch
from torch import Tensor

from logitless.kernels import target_shift, tiles
from logitless.kernels.exp_product import Partials, exp_product, piece_count
from logitless.kernels.rows import Pull, Stats
from logitless.ops.routes.route import Tile


class HopperRoute:
    def run(self, tile: Tile, *, measure: bool, pull: Pull | None, block: Tensor | None) -> Tensor | None:
        ((x, w),) = tile.terms
        shape = tiles.product_tile(len(x))
        if measure:
            _measure(tile, shape, block)
        if pull is None or block is None:
            return None
        if measure and pull.flat is None:
            return target_shift.complete_block(block, tile.target, tile.tail, tile.stats, pull)
        terms = target_shift.gradient_terms(tile.stats, pull)
        if measure:
            target_shift.smooth(block, tile.target, tile.tail, terms)
        else:
            exp_product(x, w, tile.tail, shape, target=tile.target, shift=tile.stats.shift, terms=terms, out=block)
        return None

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        return stats * 4 * rows * (columns // tiles.NARROWEST_PIECE + 4)


def _measure(tile: Tile, shape: tiles.ProductTile, block: Tensor | None) -> None:
    ((x, w),), stats = tile.terms, tile.stats
    target_shift.anchor(x, w, tile.target, tile.tail, stats)
    partials = _allocate(stats, piece_count(len(w), shape))
    rest = cast(Tensor, partials.rest)

    def exponentiate(gate: Tensor | None) -> None:
        exp_product(
            x, w, tile.tail, shape, target=tile.target, shift=stats.shift, partials=partials, out=block, gate=gate
        )

    exponentiate(None)
    # If a logit tops the target's by too much, find the true maxima and start over. Asking the device whether that
    # happened would stall it, so the rescue is always launched, and exits at once when `worst` is in range.
    worst = torch.sum(rest, 0, out=stats.rest).max()
    tops = rest if partials.top is None else partials.top
    if partials.top is None:
        exp_product(x, w, tile.tail, shape, partials=Partials(top=tops), gate=worst)
    target_shift.raise_shift(tops, stats)
    exponentiate(worst)
    _add_up(partials, stats)


def _allocate(stats: Stats, pieces: int) -> Partials:
    def partial(name: str) -> Tensor | None:
        if getattr(stats, name) is None:
            return None
        return stats.rest.new_empty((pieces, len(stats.rest)), dtype=torch.int32 if name == "top_id" else None)

    return Partials._make(map(partial, Partials._fields))


def _add_up(partials: Partials, stats: Stats) -> None:
    for name in ("rest", "moment", "square", "logit_sum"):
        if (partial := getattr(partials, name)) is not None:
            torch.sum(partial, 0, out=getattr(stats, name))
    if partials.top is not None and partials.top_id is not None:
        top, piece = partials.top.max(0)
        cast(Tensor, stats.top).copy_(top)
        cast(Tensor, stats.top_id).copy_(partials.top_id.gather(0, piece[None])[0])
