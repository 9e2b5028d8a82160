"""The chunk loop with both backward matmuls in FP8, but for the few outliers in each row of dlogits.

The forward matmul is the Hopper route's, so the loss is the same. A chunk is kept at one byte an entry, which lets it
be large: every further chunk costs passes over the whole weight and its gradient.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from logitless.compat.cuda import scaled_mm
from logitless.kernels.head import fp8
from logitless.kernels.head.types import GradCoefficients
from logitless.ops.head.chunks import ChunkLoop, Task
from logitless.ops.head.plan import ROW_MULTIPLE, Size, TilePass
from logitless.ops.head.routes.hopper import HopperRoute
from logitless.ops.head.routes.route import Tile
from logitless.ops.matmul import spans

# The weight's gradient is made this many rows at a time, each from a transposed copy of the dense part's columns.
SLAB_ROWS = 32768
# For a part's bf16 block. The weight's FP8 copy takes about as much next, and smaller parts would wait for the host.
PART_BYTES = 600 * 2**20
SLOTS = fp8.SLOTS.value


class SplitBlock(NamedTuple):
    """A `Block` as an FP8 dense part plus sparse outliers, whose row r has `values[r]` in `columns[r]`."""

    dense: Tensor
    columns: Tensor
    values: Tensor

    def times(self, w: Tensor, out: Tensor, *, add: bool) -> None:
        assert not add, "a split block covers the whole vocabulary"
        amax = _amax(w)
        _fp8_matmul(out, self.dense, fp8.transposed(w, amax), amax)
        fp8.add_listed(out, w, self.columns, self.values)

    def transposed_times(self, x: Tensor, out: Tensor, *, add: bool, alpha: float) -> None:
        assert alpha == 1, "only fp16 matmuls are scaled"
        amax, outliers = _amax(x), self._by_column(len(out))
        rounded = fp8.transposed(x, amax)
        # The library's FP8 matmul cannot add to its result.
        addend = out.new_empty((min(len(out), SLAB_ROWS), out.shape[1])) if add else None
        for rows in spans(len(out), SLAB_ROWS):
            slab = out[rows] if addend is None else addend[: rows.stop - rows.start]
            _fp8_matmul(slab, fp8.transposed(self.dense[:, rows]), rounded, amax)
            fp8.add_sorted(slab, rows.start, x, *outliers)
            if add:
                out[rows] += slab

    def _by_column(self, width: int) -> tuple[Tensor, ...]:
        """Sort the outliers by column, as `fp8.add_sorted` takes them. Empty slots come last."""
        columns, order = self.columns.view(-1).sort(stable=True)
        wanted = torch.arange(width + 1, dtype=columns.dtype, device=columns.device)
        return columns, torch.searchsorted(columns, wanted, out_int32=True), order // SLOTS, self.values.view(-1)[order]


def _amax(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, torch.inf).float().clamp_(min=1e-35)


def _fp8_matmul(out: Tensor, dense: Tensor, other: Tensor, amax: Tensor) -> None:
    """`out = dense @ other.T`. Hopper's fast accumulator keeps 14 bits, too few for a sum of many small terms."""
    scales = torch.ones_like(amax), amax / fp8.LARGEST.value
    scaled_mm(dense, other.T, *scales, out_dtype=out.dtype, use_fast_accum=False, out=out)


def _part_rows(rows: int, columns: int) -> int:
    """Choose how many rows to exponentiate at once, in nearly equal parts."""
    most = max(PART_BYTES // (2 * columns) // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    return min(rows, -(-rows // (-(-rows // most) * ROW_MULTIPLE)) * ROW_MULTIPLE)


@dataclass(frozen=True)
class Fp8Route(HopperRoute):
    """Also tells the plan what a chunk takes beside its dense part, at the worst of three moments."""

    hidden_size: int
    trained: bool

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        part, width, slab = _part_rows(rows, columns), fp8.padded(columns), min(columns, SLAB_ROWS)
        splitting = max(2 * part, self.hidden_size) * width
        splitting += super().scratch_bytes(part, columns, stats=stats, block=block)
        for_inputs = self.hidden_size * (width + 4 * rows)
        for_weights = slab * (fp8.padded(rows) + 4 * self.hidden_size) + 3 * rows * self.hidden_size + 8 * columns
        return rows * (48 * SLOTS + 16) + max(splitting, for_inputs, self.trained * for_weights)


class Fp8ChunkLoop(ChunkLoop):
    """For a task that computes statistics and gradients in one pass, with no LoRA and no label smoothing."""

    def _size(self, task: Task) -> Size:
        return replace(super()._size(task), block_item=1)

    def _buffer(self, tiling: TilePass, lender: Tensor | None) -> Tensor:
        return self.terms[0].w.new_empty((tiling.rows, fp8.padded(tiling.columns)), dtype=fp8.FP8)

    def _fill(
        self, tile: Tile, coeffs: GradCoefficients, buffer: Tensor, compute_stats: bool
    ) -> tuple[SplitBlock, Tensor]:
        ((x, w),) = tile.terms
        lists = (x.new_empty((len(x), SLOTS), dtype=dtype) for dtype in (torch.int32, torch.float32))
        dense = buffer.as_strided((len(x), fp8.padded(len(w))), buffer.stride())
        split, factor = SplitBlock(dense, *lists), x.new_empty(len(x), dtype=torch.float32)
        part_rows = _part_rows(len(x), len(w))
        # No smaller than the weight's FP8 copy, which can then take this block from the allocator's cache.
        scratch = x.new_empty((max(part_rows, w.shape[1] // 2), dense.shape[1]))[:part_rows]
        scratch[:, len(w) :] = 0
        for rows in spans(len(x), len(scratch)):
            speculation = tile.speculation if rows.start == 0 else None
            part = Tile([(x[rows], w)], tile.target[rows], tile.epilogues, tile.stats.rows(rows), speculation, {})
            block = scratch[: rows.stop - rows.start, : len(w)]
            exact = self.route.run(part, compute_stats=compute_stats, coeffs=coeffs.rows(rows), block=block)
            results = (each[rows] for each in (*split, factor))
            fp8.split(block, part.stats.rest, cast(Tensor, exact), abs(tile.epilogue.scale), *results)
        return split, factor
