"""The chunk loop: the only code that multiplies by a whole head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, Pull, count_sums
from logitless.ops import matmul as products
from logitless.ops.head.gradients import InputGradient, Pending, WeightGradient
from logitless.ops.head.labels import Kept
from logitless.ops.head.plan import Budget, Size, Sweep, plan
from logitless.ops.head.routes.route import Route, Tile, padded
from logitless.ops.head.selected import Entries
from logitless.ops.head.types import Needs, Operands
from logitless.ops.matmul import Block, Dense, spans

# The gradients, by the term that they belong to. The bias is a term whose input is 1.
INPUTS = {"hidden": 0, "down": 1}
WEIGHTS = {"weight": 0, "up": 1, "bias": None}


class Term(NamedTuple):
    """`x @ w.T`, to be computed in `dtype`."""

    x: Tensor
    w: Tensor
    dtype: torch.dtype


class Task(NamedTuple):
    stats: Any
    measure: bool  # fill `stats`, rather than read them
    needs: Needs
    pull: Pull | None = None
    bound: Tensor | None = None  # see `gradients.normalise`
    entries: Entries | None = None


class _Chunk(NamedTuple):
    """What the tiles of some rows share. With narrow blocks the host's time for each tile sets the pace."""

    rows: slice
    stats: Any
    pull: Pull | None
    memo: dict[str, Any]


@dataclass
class _Gradients:
    inputs: dict[str, InputGradient]
    weights: dict[str, WeightGradient]


class Projector:
    """Evaluates `terms` for the kept tokens. Their weights begin at the vocabulary's entry `start`."""

    def __init__(
        self, route: Route, operands: Operands, terms: Sequence[Term], tails: Sequence[Epilogue], kept: Kept, start: int
    ) -> None:
        self.route, self.operands, self.tails, self.index, self.guess = route, operands, tails, kept.index, kept.guess
        self.target = kept.labels - start if start else kept.labels
        self.terms = [term._replace(w=ready(term.w, term.dtype)) for term in terms]
        self.width = len(terms[0].w)

    def plan(self, task: Task, budget: Budget) -> list[Sweep]:
        return plan(self._size(task), self.route, budget, inputs=task.needs.inputs, weights=task.needs.weights)

    def run(self, task: Task, schedule: list[Sweep]) -> dict[str, Pending]:
        needs = task.needs
        inputs = {name: InputGradient(x, self.index, task.bound) for name, x in self._wanted(INPUTS, needs).items()}
        weights = {
            name: WeightGradient(w, self.width, task.bound, self._inputs(WEIGHTS[name], schedule))
            for name, w in self._wanted(WEIGHTS, needs).items()
        }
        for sweep in schedule:
            self._sweep(sweep, task, _Gradients(inputs if sweep.inputs else {}, weights if sweep.weights else {}))
            task = task._replace(measure=False)
        return {name: gradient.pending() for group in (inputs, weights) for name, gradient in group.items()}

    def _sweep(self, sweep: Sweep, task: Task, gradients: _Gradients) -> None:
        lender = None if sweep.borrow is None else gradients.weights["weight"].values[sweep.borrow :]
        buffer = self._buffer(sweep, lender) if sweep.inputs or sweep.weights else None
        chunks: dict[int, _Chunk] = {}
        for columns in spans(sweep.stop or self.width, sweep.columns, sweep.start):
            trained = columns if sweep.borrow is None else slice(columns.start, min(columns.stop, sweep.borrow))
            for weight in gradients.weights.values():
                weight.begin(trained, self.terms[0].dtype, sweep.wide)
            for rows in spans(len(self.target), sweep.rows):
                if rows.start not in chunks:
                    chunks[rows.start] = _Chunk(rows, task.stats.rows(rows), task.pull and task.pull.rows(rows), {})
                self._visit(chunks[rows.start], columns, task, buffer, gradients)
            for weight in gradients.weights.values():
                weight.finish()

    def _visit(self, chunk: _Chunk, columns: slice, task: Task, buffer: Tensor | None, gradients: _Gradients) -> None:
        rows, tile = chunk.rows, self._tile(chunk, columns)
        if chunk.pull is None or buffer is None:
            self.route.run(tile, measure=task.measure, pull=None, block=None)
            return
        buffer = buffer[: rows.stop - rows.start, : columns.stop - columns.start]
        block, factor = self._fill(tile, chunk.pull, buffer, task.measure)
        if task.entries is not None:
            task.entries.write(buffer, rows, columns)
        for name, weight in gradients.weights.items():
            term = WEIGHTS[name]
            weight.add(rows, block, buffer.new_ones(len(buffer), 1) if term is None else tile.terms[term][0], factor)
        for name, gradient in gradients.inputs.items():
            gradient.add(rows, block, tile.terms[INPUTS[name]][1])
            if columns.stop == self.width:
                gradient.finish(rows, factor)

    def _fill(self, tile: Tile, pull: Pull, buffer: Tensor, measure: bool) -> tuple[Block, Tensor | None]:
        """The tile's gradient, and any factor that each of its rows still lacks."""
        return Dense(buffer), self.route.run(tile, measure=measure, pull=pull, block=buffer)

    def _tile(self, chunk: _Chunk, columns: slice) -> Tile:
        rows = chunk.rows
        terms = [(self._gather(term, rows), term.w[columns]) for term in self.terms]
        target = self.target[rows] - columns.start if columns.start else self.target[rows]
        guess = self.guess if rows.start == 0 else None
        return Tile(terms, target, [tail.columns(columns) for tail in self.tails], chunk.stats, guess, chunk.memo)

    def _buffer(self, sweep: Sweep, lender: Tensor | None) -> Tensor:
        shape, like = (sweep.rows, padded(sweep.columns)), self.terms[0].w
        if lender is None:
            return like.new_empty(shape)
        return lender.view(-1).view(like.dtype)[: shape[0] * shape[1]].view(shape)

    def _wanted(self, names: dict[str, Any], needs: Needs) -> dict[str, Tensor]:
        return {name: getattr(self.operands, name) for name in names if getattr(needs, name)}

    def _inputs(self, term: int | None, schedule: list[Sweep]) -> Iterator[tuple[slice, Tensor]]:
        """A weight's input, in chunks that fit wherever its gradient's do."""
        for rows in spans(len(self.target), min(sweep.rows for sweep in schedule if sweep.weights)):
            like = self.terms[0].w
            yield (
                rows,
                like.new_ones(rows.stop - rows.start, 1) if term is None else self._gather(self.terms[term], rows),
            )

    def _gather(self, term: Term, rows: slice) -> Tensor:
        return ready(term.x[rows] if self.index is None else term.x.index_select(0, self.index[rows]), term.dtype)

    def _size(self, task: Task) -> Size:
        hidden, _, dtype = self.terms[0]
        copied = 0 if self.index is None else hidden.itemsize
        copied += 0 if all(is_ready(term.x, term.dtype) for term in self.terms) else dtype.itemsize
        weights = self._wanted(WEIGHTS, task.needs)
        narrow = [w for w in weights.values() if w.dtype != products.widened(dtype)]
        lender = weights.get("weight")
        return Size(
            tokens=len(self.target),
            vocab=self.width,
            depth=sum(term.x.shape[1] for term in self.terms),
            item=dtype.itemsize,
            copied=copied,
            narrow=sum(w.shape[1] for w in narrow),
            thinnest=min((w.shape[1] * (w.dtype == dtype) for w in narrow), default=0),
            lendable=0 if lender is None else lender.shape[1] * lender.itemsize,
            scaled=task.bound is not None,
            stats=count_sums(task.stats) if task.measure else 0,
            native=products.is_native(hidden.device, dtype),
        )


def is_ready(matrix: Tensor, dtype: torch.dtype) -> bool:
    return matrix.dtype == dtype and matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0


def ready(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """In the product's dtype, dense, and aligned, which a view of FSDP's flat parameter need not be."""
    return matrix if is_ready(matrix, dtype) else matrix.new_empty(matrix.shape, dtype=dtype).copy_(matrix)
