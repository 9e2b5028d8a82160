"""The chunk loop with both backward products in FP8, but for the few heavy entries of each row.

The forward product is the Hopper route's, so the loss is the same. A chunk is kept at one byte an entry, which lets it
be large: every further chunk costs passes over the whole weight and its gradient.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from logitless.kernels.head import fp8, sparse
from logitless.kernels.head.types import Pull
from logitless.ops.head.chunks import Projector, Task
from logitless.ops.head.plan import ROW_MULTIPLE, Size, Sweep
from logitless.ops.head.routes.hopper import HopperRoute
from logitless.ops.head.routes.route import Tile
from logitless.ops.matmul import spans

# The weight's gradient is made this many rows at a time, each from a transposed copy of the tail's columns.
SLAB_ROWS = 32768
# For a part's bf16 block. The weight's FP8 copy takes about as much next, and smaller parts would wait for the host.
PART_BYTES = 600 * 2**20
SLOTS = fp8.SLOTS.value


class Split(NamedTuple):
    """A `Block` as `tail + heavy`, where row r of heavy has `values[r]` in `columns[r]`."""

    tail: Tensor
    columns: Tensor
    values: Tensor

    def times(self, w: Tensor, out: Tensor, *, add: bool) -> None:
        assert not add, "a split block covers the whole vocabulary"
        peak = _peak(w)
        _product(out, self.tail, fp8.transposed(w, peak), peak)
        sparse.add_listed(out, w, self.columns, self.values)

    def transposed_times(self, x: Tensor, out: Tensor, *, add: bool, alpha: float) -> None:
        assert alpha == 1, "only fp16 products are scaled"
        peak, heavy = _peak(x), self._by_column(len(out))
        rounded = fp8.transposed(x, peak)
        # The library's FP8 product cannot add to its result.
        spare = out.new_empty((min(len(out), SLAB_ROWS), out.shape[1])) if add else None
        for rows in spans(len(out), SLAB_ROWS):
            slab = out[rows] if spare is None else spare[: rows.stop - rows.start]
            _product(slab, fp8.transposed(self.tail[:, rows]), rounded, peak)
            sparse.add_sorted(slab, rows.start, x, *heavy)
            if add:
                out[rows] += slab

    def _by_column(self, width: int) -> tuple[Tensor, ...]:
        """The heavy entries as `sparse.add_sorted` takes them. Empty places come last."""
        columns, order = self.columns.view(-1).sort(stable=True)
        wanted = torch.arange(width + 1, dtype=columns.dtype, device=columns.device)
        return columns, torch.searchsorted(columns, wanted, out_int32=True), order // SLOTS, self.values.view(-1)[order]


def _peak(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, torch.inf).float().clamp_(min=1e-35)


def _product(out: Tensor, tail: Tensor, other: Tensor, peak: Tensor) -> None:
    """`out = tail @ other.T`. Hopper's fast accumulator keeps 14 bits, too few for a sum of many small terms."""
    scales = torch.ones_like(peak), peak / fp8.LARGEST.value
    torch._scaled_mm(tail, other.T, *scales, out_dtype=out.dtype, use_fast_accum=False, out=out)


def _part_rows(rows: int, columns: int) -> int:
    """Rows to exponentiate at once, in nearly equal parts."""
    most = max(PART_BYTES // (2 * columns) // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    return min(rows, -(-rows // (-(-rows // most) * ROW_MULTIPLE)) * ROW_MULTIPLE)


@dataclass(frozen=True)
class Fp8Route(HopperRoute):
    """Also tells the plan what a chunk takes beside its tail, at the worst of three moments."""

    depth: int

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        part, width, slab = _part_rows(rows, columns), fp8.padded(columns), min(columns, SLAB_ROWS)
        splitting = 2 * part * width + super().scratch_bytes(part, columns, stats=stats, block=block)
        for_inputs = self.depth * (width + 4 * rows)
        for_weights = slab * (fp8.padded(rows) + 4 * self.depth) + 3 * rows * self.depth + 8 * columns
        return rows * (48 * SLOTS + 16) + max(splitting, for_inputs, for_weights)


class Fp8Projector(Projector):
    """For a task that measures and differentiates in one sweep, with one term and no flat part in its pull."""

    def _size(self, task: Task) -> Size:
        return replace(super()._size(task), block_item=1)

    def _buffer(self, sweep: Sweep, lender: Tensor | None) -> Tensor:
        return self.terms[0].w.new_empty((sweep.rows, fp8.padded(sweep.columns)), dtype=fp8.FP8)

    def _fill(self, tile: Tile, pull: Pull, buffer: Tensor, measure: bool) -> tuple[Split, Tensor]:
        ((x, w),) = tile.terms
        lists = (x.new_empty((len(x), SLOTS), dtype=dtype) for dtype in (torch.int32, torch.float32))
        tail = buffer.as_strided((len(x), fp8.padded(len(w))), buffer.stride())
        split, factor = Split(tail, *lists), x.new_empty(len(x), dtype=torch.float32)
        scratch = x.new_empty((_part_rows(len(x), len(w)), tail.shape[1]))
        scratch[:, len(w) :] = 0
        for rows in spans(len(x), len(scratch)):
            guess = tile.guess if rows.start == 0 else None
            part = Tile([(x[rows], w)], tile.target[rows], tile.tails, tile.stats.rows(rows), guess, {})
            block = scratch[: rows.stop - rows.start, : len(w)]
            exact = cast(Tensor, self.route.run(part, measure=measure, pull=pull.rows(rows), block=block))
            fp8.split(block, part.stats.rest, exact, abs(tile.tail.scale), *(each[rows] for each in (*split, factor)))
        return split, factor
