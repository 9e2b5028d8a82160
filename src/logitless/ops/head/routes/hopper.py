"""The Hopper route: exponentials straight from the product's accumulator, shifted by the target's logit."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.head import target_shift
from logitless.kernels.head.exp_matmul import Partials, exp_product, piece_count
from logitless.kernels.head.partial_sums import add_up, raise_shift
from logitless.kernels.head.types import Pull, Stats, count_sums
from logitless.ops.head.routes.route import Tile


@dataclass(frozen=True)
class HopperRoute:
    def run(self, tile: Tile, *, measure: bool, pull: Pull | None, block: Tensor | None) -> Tensor | None:
        ((x, w),) = tile.terms
        shape = tiles.product_tile(len(x), count_sums(tile.stats) if measure else 0)
        if measure:
            _measure(tile, shape, block)
        if pull is None or block is None:
            return None
        if measure and pull.flat is None:
            return target_shift.complete_block(block, tile.target, tile.tail, tile.stats, pull)
        terms = tile.memo["terms"] = tile.memo.get("terms") or target_shift.gradient_terms(tile.stats, pull)
        if measure:
            target_shift.smooth(block, tile.target, tile.tail, terms)
        else:
            exp_product(x, w, tile.tail, shape, target=tile.target, shift=tile.stats.shift, terms=terms, out=block)
        return None

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        return stats * 4 * rows * piece_count(columns, tiles.product_tile(rows, stats))


def _measure(tile: Tile, shape: tiles.ProductTile, block: Tensor | None) -> None:
    ((x, w),), stats = tile.terms, tile.stats
    alarm = target_shift.anchor(x, w, tile.target, tile.tail, stats)
    partials = _allocate(stats, piece_count(len(w), shape))
    product = partial(exp_product, x, w, tile.tail, shape)
    exponentiate = partial(product, target=tile.target, shift=stats.shift, partials=partials, out=block)
    exponentiate(gate=None if tile.guess is None else tile.guess.holds)
    if tile.guess is not None:
        tile.guess.confirm()
    add_up(partials, stats, alarm, again=False)
    # If a logit tops the target's by too much, find the true maxima and start over. Asking the device whether that
    # happened would stall it, so the rescue is always launched, and exits at once without an alarm.
    tops = cast(Tensor, partials.rest if partials.top is None else partials.top)
    if partials.top is None:
        product(partials=Partials(top=tops), gate=alarm)
    raise_shift(tops, stats)
    exponentiate(gate=alarm)
    add_up(partials, stats, alarm, again=True)


def _allocate(stats: Stats, pieces: int) -> Partials:
    def field(name: str) -> Tensor | None:
        if getattr(stats, name) is None:
            return None
        return stats.rest.new_empty((pieces, len(stats.rest)), dtype=torch.int32 if name == "top_id" else None)

    return Partials._make(map(field, Partials._fields))
