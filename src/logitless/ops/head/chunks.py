"""The chunk loop: the only code that multiplies by a whole head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, GradCoefficients, count_sums
from logitless.ops.head.gradients import InputGradient, Pending, WeightGradient
from logitless.ops.head.labels import ValidTokens
from logitless.ops.head.plan import Budget, Size, TilePass, plan
from logitless.ops.head.routes.route import Route, Tile, padded
from logitless.ops.head.selected import Entries
from logitless.ops.head.types import Needs, Operands
from logitless.ops.matmul import Block, DenseBlock, at_least_fp32, is_native, spans

# The gradients, by the term that they belong to. The bias is a term whose input is 1.
INPUTS = {"hidden": 0, "xa": 1}
WEIGHTS = {"weight": 0, "lora_b": 1, "bias": None}


class Term(NamedTuple):
    """`x @ w.T`, to be computed in `dtype`."""

    x: Tensor
    w: Tensor
    dtype: torch.dtype


class Task(NamedTuple):
    """One walk over the logits: which statistics and gradients it computes, and from what."""

    stats: Any
    compute_stats: bool  # or else read them
    needs: Needs
    coeffs: GradCoefficients | None = None
    bound: Tensor | None = None  # on each row's abs(dlogits), for fp16
    entries: Entries | None = None


class _Chunk(NamedTuple):
    """What the tiles of some rows share, made once: with small tiles the host's time for each sets the pace."""

    rows: slice
    stats: Any
    coeffs: GradCoefficients | None
    memo: dict[str, Any]


@dataclass
class _Gradients:
    inputs: dict[str, InputGradient]
    weights: dict[str, WeightGradient]


class ChunkLoop:
    """Evaluates `terms` for the valid tokens, tile by tile. Their weights begin at the vocabulary's entry `start`."""

    def __init__(
        self,
        route: Route,
        operands: Operands,
        terms: Sequence[Term],
        epilogues: Sequence[Epilogue],
        valid: ValidTokens,
        start: int,
    ) -> None:
        self.route, self.operands, self.epilogues = route, operands, epilogues
        self.index, self.speculation = valid.index, valid.speculation
        self.target = valid.labels - start if start else valid.labels
        self.terms = [term._replace(w=ready(term.w, term.dtype)) for term in terms]
        self.width = len(terms[0].w)

    def plan(self, task: Task, budget: Budget) -> list[TilePass]:
        return plan(self._size(task), self.route, budget, inputs=task.needs.inputs, weights=task.needs.weights)

    def run(self, task: Task, schedule: list[TilePass]) -> dict[str, Pending]:
        needs = task.needs
        inputs = {name: InputGradient(x, self.index, task.bound) for name, x in self._wanted(INPUTS, needs).items()}
        weights = {
            name: WeightGradient(w, self.width, task.bound, self._inputs(WEIGHTS[name], schedule))
            for name, w in self._wanted(WEIGHTS, needs).items()
        }
        for tiling in schedule:
            self._run_pass(tiling, task, _Gradients(inputs if tiling.inputs else {}, weights if tiling.weights else {}))
            task = task._replace(compute_stats=False)
        return {name: gradient.pending() for group in (inputs, weights) for name, gradient in group.items()}

    def _run_pass(self, tiling: TilePass, task: Task, gradients: _Gradients) -> None:
        lender = None if tiling.borrow is None else gradients.weights["weight"].values[tiling.borrow :]
        buffer = self._buffer(tiling, lender) if tiling.inputs or tiling.weights else None
        chunks: dict[int, _Chunk] = {}
        for columns in spans(tiling.stop or self.width, tiling.columns, tiling.start):
            trained = columns if tiling.borrow is None else slice(columns.start, min(columns.stop, tiling.borrow))
            for weight in gradients.weights.values():
                weight.begin(trained, self.terms[0].dtype, tiling.fp32)
            for rows in spans(len(self.target), tiling.rows):
                if rows.start not in chunks:
                    chunks[rows.start] = _Chunk(rows, task.stats.rows(rows), task.coeffs and task.coeffs.rows(rows), {})
                self._visit(chunks[rows.start], columns, task, buffer, gradients)
            for weight in gradients.weights.values():
                weight.finish()

    def _visit(self, chunk: _Chunk, columns: slice, task: Task, buffer: Tensor | None, gradients: _Gradients) -> None:
        rows, tile = chunk.rows, self._tile(chunk, columns)
        if chunk.coeffs is None or buffer is None:
            self.route.run(tile, compute_stats=task.compute_stats, coeffs=None, block=None)
            return
        buffer = buffer[: rows.stop - rows.start, : columns.stop - columns.start]
        block, factor = self._fill(tile, chunk.coeffs, buffer, task.compute_stats)
        if task.entries is not None:
            task.entries.write(buffer, rows, columns)
        for name, weight in gradients.weights.items():
            term = WEIGHTS[name]
            weight.add(rows, block, buffer.new_ones(len(buffer), 1) if term is None else tile.terms[term][0], factor)
        for name, gradient in gradients.inputs.items():
            gradient.add(rows, block, tile.terms[INPUTS[name]][1])
            if columns.stop == self.width:
                gradient.finish(rows, factor)

    def _fill(
        self, tile: Tile, coeffs: GradCoefficients, buffer: Tensor, compute_stats: bool
    ) -> tuple[Block, Tensor | None]:
        """Write the tile's dlogits to `buffer`. Return them, and any [rows] factor that they still lack."""
        return DenseBlock(buffer), self.route.run(tile, compute_stats=compute_stats, coeffs=coeffs, block=buffer)

    def _tile(self, chunk: _Chunk, columns: slice) -> Tile:
        rows = chunk.rows
        terms = [(self._gather(term, rows), term.w[columns]) for term in self.terms]
        target = self.target[rows] - columns.start if columns.start else self.target[rows]
        speculation = self.speculation if rows.start == 0 else None
        epilogues = [epilogue.columns(columns) for epilogue in self.epilogues]
        return Tile(terms, target, epilogues, chunk.stats, speculation, chunk.memo)

    def _buffer(self, tiling: TilePass, lender: Tensor | None) -> Tensor:
        shape, like = (tiling.rows, padded(tiling.columns)), self.terms[0].w
        if lender is None:
            return like.new_empty(shape)
        return lender.view(-1).view(like.dtype)[: shape[0] * shape[1]].view(shape)

    def _wanted(self, names: dict[str, Any], needs: Needs) -> dict[str, Tensor]:
        return {name: getattr(self.operands, name) for name in names if getattr(needs, name)}

    def _inputs(self, term: int | None, schedule: list[TilePass]) -> Iterator[tuple[slice, Tensor]]:
        """Yield a weight's input, in chunks that fit wherever its gradient's do."""
        for rows in spans(len(self.target), min(tiling.rows for tiling in schedule if tiling.weights)):
            like, count = self.terms[0].w, rows.stop - rows.start
            yield rows, like.new_ones(count, 1) if term is None else self._gather(self.terms[term], rows)

    def _gather(self, term: Term, rows: slice) -> Tensor:
        return ready(term.x[rows] if self.index is None else term.x.index_select(0, self.index[rows]), term.dtype)

    def _size(self, task: Task) -> Size:
        hidden, _, dtype = self.terms[0]
        copied = 0 if self.index is None else hidden.itemsize
        copied += 0 if all(is_ready(term.x, term.dtype) for term in self.terms) else dtype.itemsize
        weights = self._wanted(WEIGHTS, task.needs)
        in_16bit = [w for w in weights.values() if w.dtype != at_least_fp32(dtype)]
        lender = weights.get("weight")
        return Size(
            tokens=len(self.target),
            vocab=self.width,
            hidden_size=sum(term.x.shape[1] for term in self.terms),
            item=dtype.itemsize,
            copied=copied,
            columns_16bit=sum(w.shape[1] for w in in_16bit),
            fewest_16bit=min((w.shape[1] * (w.dtype == dtype) for w in in_16bit), default=0),
            lendable=0 if lender is None else lender.shape[1] * lender.itemsize,
            scaled=task.bound is not None,
            stats=count_sums(task.stats) if task.compute_stats else 0,
            native=is_native(hidden.device, dtype),
        )


def is_ready(matrix: Tensor, dtype: torch.dtype) -> bool:
    return matrix.dtype == dtype and matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0


def ready(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Make `matrix` contiguous, of `dtype` and aligned, which a view of FSDP's flat parameter need not be."""
    return matrix if is_ready(matrix, dtype) else matrix.new_empty(matrix.shape, dtype=dtype).copy_(matrix)
