"""The chunk loop: the only code that multiplies by the head's weight."""

import torch
from torch import Tensor

from logitless.kernels.rows import Pull, Stats, Tail
from logitless.ops import products
from logitless.ops.gradients import InputGradient, Pending, WeightGradient, normalise
from logitless.ops.job import Job, Needs, Operands
from logitless.ops.plan import Budget, Size, Sweep, plan
from logitless.ops.products import spans
from logitless.ops.routes import load_route
from logitless.ops.routes.route import Tile, padded_rows
from logitless.ops.targets import Kept

MIB = 2**20


class Projector:
    """Evaluates this rank's columns for the kept tokens."""

    def __init__(self, operands: Operands, kept: Kept, job: Job, tail: Tail, columns: slice) -> None:
        self.operands, self.index, self.job, self.tail = operands, kept.index, job, tail
        self.route = load_route(job.route, job.dtype)
        self.target = kept.labels - columns.start if columns.start else kept.labels
        self.width = columns.stop - columns.start
        pairs = [(operands.hidden, operands.weight), (operands.down, operands.up)]
        self.terms = [(x, self._ready(w[: self.width])) for x, w in pairs if x is not None and w is not None]
        self.has_fp16 = torch.float16 in (job.dtype, *(tensor.dtype for tensor in operands if tensor is not None))

    def _ready(self, matrix: Tensor) -> Tensor:
        """In the products' dtype, dense, and aligned. FSDP's flat parameters need not be aligned."""
        if _is_ready(matrix, self.job.dtype):
            return matrix
        return matrix.new_empty(matrix.shape, dtype=self.job.dtype).copy_(matrix)

    def run(self, stats: Stats, *, measure: bool, pull: Pull | None, needs: Needs) -> dict[str, Pending]:
        bound = None
        if pull is not None and self.has_fp16:
            pull, bound = normalise(pull, self.tail, stats)
        found = {}
        size = self._size(stats if measure else None, needs)
        for sweep in plan(size, self.route, self._budget(needs), inputs=needs.inputs, weights=needs.weights):
            inputs = self._input_gradients(needs, bound) if sweep.inputs else {}
            weights = self._weight_gradients(needs, bound, sweep.wide) if sweep.weights else {}
            self._sweep(sweep, stats, measure, pull if inputs or weights else None, inputs, weights)
            found |= {("hidden", "down")[term]: gradient.pending() for term, gradient in inputs.items()}
            found |= {("weight", "up", "bias")[term]: gradient.pending() for term, gradient in weights.items()}
            measure = False
        return found

    def _sweep(
        self,
        sweep: Sweep,
        stats: Stats,
        measure: bool,
        pull: Pull | None,
        inputs: dict[int, InputGradient],
        weights: dict[int, WeightGradient],
    ) -> None:
        """The gradients' keys count the terms; -1 is the bias, whose input is 1."""
        buffer = None if pull is None else padded_rows(self.terms[0][1], sweep.rows, sweep.columns)
        for columns in spans(self.width, sweep.columns):
            for rows in spans(len(self.target), sweep.rows):
                tile = self._tile(rows, columns, stats)
                if pull is None or buffer is None:
                    self.route.run(tile, measure=measure, pull=None, block=None)
                    continue
                block = buffer[: rows.stop - rows.start, : columns.stop - columns.start]
                factor = self.route.run(tile, measure=measure, pull=pull.rows(rows), block=block)
                for term, weight in weights.items():
                    x = block.new_ones(len(block), 1) if term < 0 else tile.terms[term][0]
                    weight.add(rows, columns, block, x, factor)
                for term, gradient in inputs.items():
                    gradient.add(rows, block, tile.terms[term][1])
                    if columns.stop == self.width:
                        gradient.finish(rows, factor)
            for weight in weights.values():
                weight.finish(columns)

    def _tile(self, rows: slice, columns: slice, stats: Stats) -> Tile:
        def chunk(x: Tensor) -> Tensor:
            return self._ready(x[rows] if self.index is None else x.index_select(0, self.index[rows]))

        target = self.target[rows] - columns.start if columns.start else self.target[rows]
        terms = [(chunk(x), w[columns]) for x, w in self.terms]
        return Tile(terms, target, self.tail.columns(columns), stats.rows(rows))

    def _input_gradients(self, needs: Needs, bound: Tensor | None) -> dict[int, InputGradient]:
        wanted = (needs.hidden, needs.down)
        return {term: InputGradient(x, self.index, bound) for term, (x, _) in enumerate(self.terms) if wanted[term]}

    def _weight_gradients(self, needs: Needs, bound: Tensor | None, wide: bool) -> dict[int, WeightGradient]:
        def peaks(term: int) -> Tensor | None:
            if bound is None or term < 0:
                return None if bound is None else torch.ones_like(bound)
            peak = torch.linalg.vector_norm(self.terms[term][0], torch.inf, dim=1)
            return peak if self.index is None else peak[self.index]

        # The small gradients are always added up in fp32, where it costs next to nothing.
        return {
            term: WeightGradient(w, self.width, wide or term != 0, bound, peaks(term))
            for term, w in self._trained_weights(needs).items()
        }

    def _trained_weights(self, needs: Needs) -> dict[int, Tensor]:
        wanted = {0: "weight", 1: "up", -1: "bias"}
        return {term: getattr(self.operands, name) for term, name in wanted.items() if getattr(needs, name)}

    def _size(self, measured: Stats | None, needs: Needs) -> Size:
        dtype, hidden = self.job.dtype, self.operands.hidden
        copied = 0 if self.index is None else hidden.itemsize
        copied += 0 if all(_is_ready(x, dtype) for x, _ in self.terms) else dtype.itemsize
        narrow = [w for w in self._trained_weights(needs).values() if w.dtype != products.widened(dtype)]
        return Size(
            tokens=len(self.target),
            vocab=self.width,
            depth=sum(x.shape[1] for x, _ in self.terms),
            item=dtype.itemsize,
            copied=copied,
            narrow=sum(w.shape[1] for w in narrow),
            stats=0 if measured is None else sum(field is not None for field in measured) - 2,
            native=products.is_native(hidden.device, dtype),
        )

    def _budget(self, needs: Needs) -> Budget:
        if self.job.scratch_bytes is not None:
            return Budget(self.job.scratch_bytes, strict=True)
        # A CPU gains nothing from larger chunks. The margin is for the allocator's rounding.
        return Budget((1016 if self.target.is_cuda else 256) * MIB, strict=False)


def _is_ready(matrix: Tensor, dtype: torch.dtype) -> bool:
    return matrix.dtype == dtype and matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0
