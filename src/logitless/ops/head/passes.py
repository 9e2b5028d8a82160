"""The forward and the backward computation of one call, without autograd."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.head.types import Epilogue, Pull, Stats
from logitless.ops.head import vocab_parallel as shards
from logitless.ops.head.chunks import Projector, Task, Term
from logitless.ops.head.gradients import FULL_RANGE, Pending, normalise, row_bound, settle
from logitless.ops.head.labels import Kept
from logitless.ops.head.objective import OUTPUTS, LossOptions, Objective, Softmax, add_score_gradients
from logitless.ops.head.plan import TOKEN_BYTES, Budget
from logitless.ops.head.routes import load_route, row_function
from logitless.ops.head.routes.route import Route
from logitless.ops.head.selected import Entries, picked_gradient, picked_logits
from logitless.ops.head.types import Constants, Job, Needs, Operands
from logitless.ops.matmul import as_matrix, widened

MIB = 2**20
# Default scratch, each a little under a round figure to allow for the allocator's rounding.
MOST, RECOMPUTING, MEASURING, ON_CPU = 1021 * MIB, 500 * MIB, 120 * MIB, 256 * MIB
IN_FP8 = 2040 * MIB


class Forward(NamedTuple):
    value: Tensor
    outputs: list[Tensor]
    stats: Any
    pending: dict[str, Pending]


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """The engine casts by hand, so autocast must not."""
    with hardware.launching_on(device), torch.autocast(device.type, enabled=False):
        yield


class Engine:
    """Cross-entropy and per-token scores."""

    def __init__(self, job: Job, operands: Operands, kept: Kept, constants: Constants) -> None:
        self.job, self.kept, self.constants, self.dtype = job, kept, constants, widened(job.dtype)
        self.operands = Operands(
            as_matrix(operands.hidden),
            operands.weight,
            None if operands.bias is None else operands.bias[:, None],
            None if operands.down is None else as_matrix(operands.down),
            operands.up,
        )
        options = LossOptions(
            job.reduction, job.label_smoothing, job.z_loss, constants.class_weight, constants.token_weight
        )
        self.objective = Objective(options, kept, job.vocab, constants.divisor, self.dtype)
        self.start = 0 if job.shard is None else min(job.shard.start, job.vocab)
        self.width = min(job.vocab - self.start, job.vocab if operands.weight is None else len(operands.weight))
        class_weight = None if self.objective.class_weight is None else self.objective.class_weight[self.start :]
        self.tail = Epilogue(job.scale, job.cap, operands.bias, class_weight).columns(slice(0, self.width))
        dtypes = {job.dtype, *(x.dtype for x in operands if x is not None)}
        self.has_fp16 = operands.weight is not None and torch.float16 in dtypes

    @staticmethod
    def new_stats(job: Job, rows: int, device: torch.device) -> Any:
        optional = [name for output in job.outputs for name in OUTPUTS[output].stats]
        return Stats.allocate(rows, optional + ["logit_sum"] * (job.label_smoothing > 0), widened(job.dtype), device)

    def forward(self, needs: Needs, later: Needs) -> Forward:
        """`needs` are the gradients to compute now, for an upstream gradient of 1, and `later` the others."""
        stats = self.new_stats(self.job, len(self.kept.labels), self.kept.labels.device)
        task = Task(stats, True, needs, self.objective.pull() if any(needs) else None)
        # A shard's sums are incomplete until they are merged.
        if self.job.shard is not None or (self.has_fp16 and self.range_depends_on_stats()):
            self._run(Task(stats, True, Needs()), later)
            stats = stats if self.job.shard is None else shards.merge(stats, self.job.shard)
            task = task._replace(stats=stats, measure=False)
        pending = self._run(task, later) if task.measure or any(needs) else {}
        value, outputs = self.results(stats)
        return Forward(value, [self.kept.spread(output) for output in outputs], stats, pending)

    def recompute(
        self, stats: Any, upstream: Tensor | None, scores: Mapping[str, Tensor], needs: Needs
    ) -> dict[str, Tensor]:
        """Gradients for any upstream gradients of the value and of the scores, at the price of one more product."""
        if upstream is not None and self.job.reduction == "none":
            upstream = self.kept.take(upstream)
        pull = self.objective.pull(0.0 if upstream is None else upstream)
        scores = {name: self.kept.take(gradient) for name, gradient in scores.items()}
        if scores:
            pull = add_score_gradients(pull, scores, self._softmax(stats))
        return finish(self.job, self._run(Task(stats, False, needs, pull), Needs(), scores.get("picked")), None)

    def results(self, stats: Any) -> tuple[Tensor, list[Tensor]]:
        softmax = self._softmax(stats)
        outputs = [self._picked() if name == "picked" else getattr(softmax, name)() for name in self.job.outputs]
        return self.objective.value(softmax), outputs

    def range_depends_on_stats(self) -> bool:
        return self.job.z_loss > 0

    def bound(self, task: Task, pull: Pull) -> Tensor:
        """For each row, what no entry of its logits' gradient exceeds."""
        logsumexp = None if pull.growth is None else self._softmax(task.stats).logsumexp()
        return row_bound(pull, self.tail.class_weight, logsumexp)

    def route(self) -> Route:
        return load_route(self.job.route, self.job.dtype)

    def terms(self) -> list[Term]:
        pairs = [(self.operands.hidden, self.operands.weight), (self.operands.down, self.operands.up)]
        return [Term(x, w[: self.width], self.job.dtype) for x, w in pairs if x is not None and w is not None]

    def tails(self) -> list[Epilogue]:
        return [self.tail]

    def default_budget(self, task: Task, later: Needs) -> Budget:
        if not any(task.needs):
            return Budget(MEASURING if self.job.route == "hopper" else RECOMPUTING, strict=True)
        if not task.measure and self.job.reduction == "none":
            return Budget(RECOMPUTING, strict=True)
        if later.weight and self.operands.weight is not None:
            # The weight's gradient will take this memory in a moment anyway, so the peak does not rise.
            return Budget(min(MOST, RECOMPUTING + self.operands.weight.nbytes), strict=True)
        return Budget(IN_FP8 if self._is_fp8(task) else MOST, strict=False)

    def _budget(self, task: Task, later: Needs) -> Budget:
        if self.job.scratch_bytes is not None:
            return Budget(self.job.scratch_bytes, strict=True)
        limit, strict = self.default_budget(task, later)
        # A CPU gains nothing from larger chunks. And no number of tokens may be too many for the default.
        limit = limit if self.kept.labels.is_cuda else min(limit, ON_CPU)
        return Budget(max(limit, 2 * TOKEN_BYTES * len(self.kept.labels)), strict)

    def _softmax(self, stats: Stats) -> Softmax:
        return Softmax(stats, self.kept.labels, self.job.vocab)

    def _run(self, task: Task, later: Needs, picked: Tensor | None = None) -> dict[str, Pending]:
        if not len(self.kept.labels) or not self.width:
            if task.measure:
                shards.fill_as_empty(task.stats)
            wanted = zip(Operands._fields, self.operands, task.needs, strict=True)
            return {name: Pending(x.new_zeros(x.shape), None) for name, x, need in wanted if need and x is not None}
        if self.operands.weight is None:
            return self._run_on_logits(task)
        projector = self._projector(task)
        task, budget = self._completed(task, picked), self._budget(task, later)
        schedule = projector.plan(task, budget)
        if self.job.scratch_bytes is not None and any(later):  # Too small a cap is refused now, not in backward().
            projector.plan(task._replace(measure=False, needs=later), budget)
        return projector.run(task, schedule)

    def _is_fp8(self, task: Task) -> bool:
        """A second backward pass recomputes by vocabulary blocks, and exactly."""
        return self.job.fp8 and task.measure and any(task.needs)

    def _projector(self, task: Task) -> Projector:
        arguments = self.operands, self.terms(), self.tails(), self.kept, self.start
        if not self._is_fp8(task):
            return Projector(self.route(), *arguments)
        from logitless.ops.head.fp8 import Fp8Projector, Fp8Route  # It imports Triton.

        return Fp8Projector(Fp8Route(self.operands.hidden.shape[1]), *arguments)

    def _completed(self, task: Task, picked: Tensor | None) -> Task:
        """With the entries that the picked logits' upstream gradient calls for, and scaled for fp16."""
        pull, bound, entries = task.pull, None, None
        if pull is None:
            return task
        if picked is not None:
            ids = self._ids()
            values = picked_gradient(self._local_picks(), ids, picked, pull, self._softmax(task.stats), self.tail)
            inside = (ids >= self.start) & (ids < self.start + self.width)
            entries = Entries(ids - self.start, torch.where(inside, values, 0))
        if self.has_fp16:
            bound = (self.bound(task, pull) * abs(self.tail.scale)).clamp(min=1e-30)
            if entries is not None:
                bound = bound.maximum(entries.values.abs().amax(1))
                entries = entries._replace(values=entries.values / bound[:, None] * FULL_RANGE)
            pull = normalise(pull, bound)
        return task._replace(pull=pull, bound=bound, entries=entries)

    def _ids(self) -> Tensor:
        assert self.constants.ids is not None
        return self.kept.take(self.constants.ids).long().contiguous()

    def _local_picks(self) -> Tensor:
        ids = self._ids()
        if not ids.numel() or not self.width:
            return torch.zeros_like(ids, dtype=self.dtype)
        limit = min(self.job.scratch_bytes or MEASURING, MEASURING)
        return picked_logits(
            self.terms(), self.tail, self.kept.index, ids - self.start, self.job.route == "torch", limit
        )

    def _picked(self) -> Tensor:
        picks = self._local_picks()
        if self.job.shard is not None:
            dist.all_reduce(picks, group=self.job.shard.group)
        return picks

    def _run_on_logits(self, task: Task) -> dict[str, Pending]:
        logits, index, out = self.operands.hidden, self.kept.index, None
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        if task.pull is not None:
            out = logits.new_empty(logits.shape) if index is None else logits.new_zeros(logits.shape)
        row_function(self.job.route)(
            logits, self.kept.labels, self.tail, task.stats, measure=task.measure, pull=task.pull, out=out, index=index
        )
        return {} if out is None else {"hidden": Pending(out, None)}


def finish(job: Job, pending: Mapping[str, Pending], upstream: Tensor | None) -> dict[str, Tensor]:
    """Turn pending gradients into final ones, in place. `upstream` is one number, or one for each token."""
    if upstream is not None and upstream.dim():
        upstream = upstream.reshape(-1, 1)
    gradients = {name: settle(gradient, upstream, job.route != "torch") for name, gradient in pending.items()}
    for name in ("hidden", "down"):
        if job.shard is not None and name in gradients:  # each rank has seen only its own columns
            dist.all_reduce(gradients[name], group=job.shard.group)
    return gradients
