"""The Hopper route: exponentials straight from the matmul's accumulator, shifted by the target's logit."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.head import target_shift
from logitless.kernels.head.exp_matmul import Partials, exp_matmul, piece_count, raise_shift, sum_partials
from logitless.kernels.head.types import GradCoefficients, Stats, count_sums
from logitless.ops.head.routes.route import Tile


@dataclass(frozen=True)
class HopperRoute:
    def run(
        self, tile: Tile, *, compute_stats: bool, coeffs: GradCoefficients | None, block: Tensor | None
    ) -> Tensor | None:
        ((x, w),) = tile.terms
        shape = tiles.matmul_tile(len(x), count_sums(tile.stats) if compute_stats else 0)
        if compute_stats:
            _compute_stats(tile, shape, block)
        if coeffs is None or block is None:
            return None
        if compute_stats and coeffs.flat is None:
            return target_shift.complete_block(block, tile.target, tile.epilogue, tile.stats, coeffs)
        scales = tile.memo["scales"] = tile.memo.get("scales") or target_shift.compute_row_scales(tile.stats, coeffs)
        if compute_stats:
            target_shift.smooth(block, tile.target, tile.epilogue, scales)
        else:
            exp_matmul(x, w, tile.epilogue, shape, target=tile.target, shift=tile.stats.shift, scales=scales, out=block)
        return None

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        return stats * 4 * rows * piece_count(columns, tiles.matmul_tile(rows, stats))


def _compute_stats(tile: Tile, shape: tiles.MatmulTile, block: Tensor | None) -> None:
    ((x, w),), stats = tile.terms, tile.stats
    overflow = target_shift.set_shift(x, w, tile.target, tile.epilogue, stats)
    partials = _allocate(stats, piece_count(len(w), shape))
    matmul = partial(exp_matmul, x, w, tile.epilogue, shape)
    exponentiate = partial(matmul, target=tile.target, shift=stats.shift, partials=partials, out=block)
    exponentiate(enabled=None if tile.speculation is None else tile.speculation.holds)
    if tile.speculation is not None:
        tile.speculation.confirm()
    sum_partials(partials, stats, overflow, retry=False)
    # If a logit tops the target's by too much, find the true maxima and start over. Asking the device whether that
    # happened would stall it, so the retry is always launched, and exits at once without an overflow.
    tops = cast(Tensor, partials.rest if partials.top is None else partials.top)
    if partials.top is None:
        matmul(partials=Partials(top=tops), enabled=overflow)
    raise_shift(tops, stats)
    exponentiate(enabled=overflow)
    sum_partials(partials, stats, overflow, retry=True)


def _allocate(stats: Stats, pieces: int) -> Partials:
    def field(name: str) -> Tensor | None:
        if getattr(stats, name) is None:
            return None
        return stats.rest.new_empty((pieces, len(stats.rest)), dtype=torch.int32 if name == "top_id" else None)

    return Partials._make(map(field, Partials._fields))
