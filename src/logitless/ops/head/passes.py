"""The forward and the backward computation of one call, without autograd."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.head.types import Epilogue, GradCoefficients, PairStats, Stats
from logitless.ops.head import vocab_parallel
from logitless.ops.head.chunks import ChunkLoop, Task, Term
from logitless.ops.head.gradients import FULL_RANGE, Pending, finalize, normalise, row_bound
from logitless.ops.head.labels import ValidTokens
from logitless.ops.head.objective import OUTPUTS, LossOptions, Objective, Softmax, add_score_gradients
from logitless.ops.head.plan import TOKEN_BYTES, Budget
from logitless.ops.head.routes import load_route, row_function
from logitless.ops.head.routes.divergence import DivergenceRoute
from logitless.ops.head.routes.route import Route
from logitless.ops.head.selected import Entries, selected_gradient, selected_logits
from logitless.ops.head.types import Constants, Job, Needs, Operands
from logitless.ops.matmul import as_matrix, at_least_fp32

MIB = 2**20
# Default scratch, each a little under a round figure to allow for the allocator's rounding.
MAX_SCRATCH, RECOMPUTE_SCRATCH, STATS_SCRATCH, CPU_SCRATCH = 1021 * MIB, 500 * MIB, 120 * MIB, 256 * MIB
FP8_SCRATCH = 2040 * MIB
FP8_LEAN_CHUNK = 480 * MIB  # Beside the weight's FP8 copy.


class Forward(NamedTuple):
    value: Tensor
    outputs: list[Tensor]
    stats: Any
    pending: dict[str, Pending]


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Launch on `device`, with autocast off: the passes cast by hand."""
    with hardware.launching_on(device), torch.autocast(device.type, enabled=False):
        yield


class HeadPasses:
    """Computes cross-entropy and per-token scores, and their gradients."""

    def __init__(self, job: Job, operands: Operands, valid: ValidTokens, constants: Constants) -> None:
        self.job, self.valid, self.constants, self.dtype = job, valid, constants, at_least_fp32(job.dtype)
        self.operands = Operands(
            as_matrix(operands.hidden),
            operands.weight,
            None if operands.bias is None else operands.bias[:, None],
            None if operands.xa is None else as_matrix(operands.xa),
            operands.lora_b,
        )
        options = LossOptions(
            job.reduction, job.label_smoothing, job.z_loss, constants.class_weight, constants.token_weight
        )
        self.objective = Objective(options, valid, job.vocab, constants.divisor, self.dtype)
        self.start = 0 if job.shard is None else min(job.shard.start, job.vocab)
        self.width = min(job.vocab - self.start, job.vocab if operands.weight is None else len(operands.weight))
        class_weight = None if self.objective.class_weight is None else self.objective.class_weight[self.start :]
        self.epilogue = Epilogue(job.scale, job.cap, operands.bias, class_weight).columns(slice(0, self.width))
        dtypes = {job.dtype, *(x.dtype for x in operands if x is not None)}
        self.has_fp16 = operands.weight is not None and torch.float16 in dtypes

    @staticmethod
    def new_stats(job: Job, rows: int, device: torch.device) -> Any:
        optional = [name for output in job.outputs for name in OUTPUTS[output].stats]
        optional += ["logit_sum"] * (job.label_smoothing > 0)
        return Stats.allocate(rows, optional, at_least_fp32(job.dtype), device)

    def forward(self, needs: Needs, later: Needs) -> Forward:
        """Compute the results, and the gradients in `needs` for an upstream gradient of 1. `later` has the others."""
        stats = self.new_stats(self.job, len(self.valid.labels), self.valid.labels.device)
        task = Task(stats, True, needs, self.objective.coefficients() if any(needs) else None)
        # A shard's sums are incomplete until they are merged.
        if self.job.shard is not None or (self.has_fp16 and self.range_depends_on_stats()):
            self._run(Task(stats, True, Needs()), later)
            stats = stats if self.job.shard is None else vocab_parallel.merge(stats, self.job.shard)
            task = task._replace(stats=stats, compute_stats=False)
        pending = self._run(task, later) if task.compute_stats or any(needs) else {}
        value, outputs = self.results(stats)
        return Forward(value, [self.valid.spread(output) for output in outputs], stats, pending)

    def recompute(
        self, stats: Any, upstream: Tensor | None, scores: Mapping[str, Tensor], needs: Needs
    ) -> dict[str, Tensor]:
        """Compute gradients for any upstream gradients of the loss and the scores, at the price of one more matmul."""
        if upstream is not None and self.job.reduction == "none":
            upstream = self.valid.take(upstream)
        coeffs = self.objective.coefficients(0.0 if upstream is None else upstream)
        scores = {name: self.valid.take(gradient) for name, gradient in scores.items()}
        if scores:
            coeffs = add_score_gradients(coeffs, scores, self._softmax(stats))
        pending = self._run(Task(stats, False, needs, coeffs), Needs(), scores.get("selected"))
        return finalize_all(self.job, pending, None)

    def results(self, stats: Any) -> tuple[Tensor, list[Tensor]]:
        softmax = self._softmax(stats)
        outputs = [self._selected() if name == "selected" else getattr(softmax, name)() for name in self.job.outputs]
        return self.objective.value(softmax), outputs

    def range_depends_on_stats(self) -> bool:
        return self.job.z_loss > 0

    def bound(self, task: Task, coeffs: GradCoefficients) -> Tensor:
        """Return an upper bound on abs(dlogits) in each row, as [tokens]."""
        logsumexp = None if coeffs.z_loss is None else self._softmax(task.stats).logsumexp()
        return row_bound(coeffs, self.epilogue.class_weight, logsumexp)

    def route(self) -> Route:
        return load_route(self.job.route, self.job.dtype)

    def terms(self) -> list[Term]:
        pairs = [(self.operands.hidden, self.operands.weight), (self.operands.xa, self.operands.lora_b)]
        return [Term(x, w[: self.width], self.job.dtype) for x, w in pairs if x is not None and w is not None]

    def epilogues(self) -> list[Epilogue]:
        return [self.epilogue]

    def default_budget(self, task: Task, later: Needs) -> Budget:
        if not any(task.needs):
            return Budget(STATS_SCRATCH if self.job.route == "hopper" else RECOMPUTE_SCRATCH, strict=True)
        if not task.compute_stats and self.job.reduction == "none":
            return Budget(RECOMPUTE_SCRATCH, strict=True)
        if later.weight and self.operands.weight is not None:
            # The weight's gradient will take this memory in a moment anyway, so the peak does not rise.
            return Budget(min(MAX_SCRATCH, RECOMPUTE_SCRATCH + self.operands.weight.nbytes), strict=True)
        return Budget(self._fp8_scratch(task) if self._is_fp8(task) else MAX_SCRATCH, strict=False)

    def _fp8_scratch(self, task: Task) -> int:
        """A further chunk costs a frozen head only another FP8 copy of its weight."""
        if not self.job.lean or task.needs.weight or self.operands.weight is None:
            return FP8_SCRATCH
        return min(FP8_SCRATCH, max(MAX_SCRATCH, self.operands.weight.numel() + FP8_LEAN_CHUNK))

    def _budget(self, task: Task, later: Needs) -> Budget:
        if self.job.scratch_bytes is not None:
            return Budget(self.job.scratch_bytes, strict=True)
        limit, strict = self.default_budget(task, later)
        # A CPU gains nothing from larger chunks. And no number of tokens may be too many for the default.
        limit = limit if self.valid.labels.is_cuda else min(limit, CPU_SCRATCH)
        return Budget(max(limit, 2 * TOKEN_BYTES * len(self.valid.labels)), strict)

    def _softmax(self, stats: Stats) -> Softmax:
        return Softmax(stats, self.valid.labels, self.job.vocab)

    def _run(self, task: Task, later: Needs, selected: Tensor | None = None) -> dict[str, Pending]:
        if not len(self.valid.labels) or not self.width:
            if task.compute_stats:
                vocab_parallel.fill_as_empty(task.stats)
            wanted = zip(Operands._fields, self.operands, task.needs, strict=True)
            return {name: Pending(x.new_zeros(x.shape), None) for name, x, need in wanted if need and x is not None}
        if self.operands.weight is None:
            return self._run_on_logits(task)
        loop = self._chunk_loop(task)
        task, budget = self._completed(task, selected), self._budget(task, later)
        schedule = loop.plan(task, budget)
        if self.job.scratch_bytes is not None and any(later):  # Too small a cap is refused now, not in backward().
            loop.plan(task._replace(compute_stats=False, needs=later), budget)
        return loop.run(task, schedule)

    def _is_fp8(self, task: Task) -> bool:
        """A second backward pass recomputes by vocabulary blocks, and exactly."""
        return self.job.fp8 and task.compute_stats and any(task.needs)

    def _chunk_loop(self, task: Task) -> ChunkLoop:
        arguments = self.operands, self.terms(), self.epilogues(), self.valid, self.start
        if not self._is_fp8(task):
            return ChunkLoop(self.route(), *arguments)
        from logitless.ops.head.fp8 import Fp8ChunkLoop, Fp8Route  # It imports Triton.

        return Fp8ChunkLoop(Fp8Route(self.operands.hidden.shape[1], task.needs.weight), *arguments)

    def _completed(self, task: Task, selected: Tensor | None) -> Task:
        """Add the dlogits that the `selected` logits' upstream gradient gives, and scale the task for fp16."""
        coeffs, bound, entries = task.coeffs, None, None
        if coeffs is None:
            return task
        if selected is not None:
            ids, softmax = self._ids(), self._softmax(task.stats)
            values = selected_gradient(self._local_selected(), ids, selected, coeffs, softmax, self.epilogue)
            inside = (ids >= self.start) & (ids < self.start + self.width)
            entries = Entries(ids - self.start, torch.where(inside, values, 0))
        if self.has_fp16:
            bound = (self.bound(task, coeffs) * abs(self.epilogue.scale)).clamp(min=1e-30)
            if entries is not None:
                bound = bound.maximum(entries.values.abs().amax(1))
                entries = entries._replace(values=entries.values / bound[:, None] * FULL_RANGE)
            coeffs = normalise(coeffs, bound)
        return task._replace(coeffs=coeffs, bound=bound, entries=entries)

    def _ids(self) -> Tensor:
        assert self.constants.ids is not None
        return self.valid.take(self.constants.ids).long().contiguous()

    def _local_selected(self) -> Tensor:
        ids = self._ids()
        if not ids.numel() or not self.width:
            return torch.zeros_like(ids, dtype=self.dtype)
        limit = min(self.job.scratch_bytes or STATS_SCRATCH, STATS_SCRATCH)
        in_torch = self.job.route == "torch"
        return selected_logits(self.terms(), self.epilogue, self.valid.index, ids - self.start, in_torch, limit)

    def _selected(self) -> Tensor:
        selected = self._local_selected()
        if self.job.shard is not None:
            dist.all_reduce(selected, group=self.job.shard.group)
        return selected

    def _run_on_logits(self, task: Task) -> dict[str, Pending]:
        logits, index, out = self.operands.hidden, self.valid.index, None
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        if task.coeffs is not None:
            out = logits.new_empty(logits.shape) if index is None else logits.new_zeros(logits.shape)
        rows = partial(row_function(self.job.route), logits, self.valid.labels, self.epilogue, task.stats)
        rows(compute_stats=task.compute_stats, coeffs=task.coeffs, out=out, index=index)
        return {} if out is None else {"hidden": Pending(out, None)}


def finalize_all(job: Job, pending: Mapping[str, Pending], upstream: Tensor | None) -> dict[str, Tensor]:
    """Turn pending gradients into final ones, in place. `upstream` is one number, or one for each token."""
    if upstream is not None and upstream.dim():
        upstream = upstream.reshape(-1, 1)
    gradients = {name: finalize(gradient, upstream, job.route != "torch") for name, gradient in pending.items()}
    for name in ("hidden", "xa"):
        if job.shard is not None and name in gradients:  # each rank has seen only its own columns
            dist.all_reduce(gradients[name], group=job.shard.group)
    return gradients


class DivergencePasses(HeadPasses):
    """The same passes, with a teacher's distribution in place of the labels."""

    @staticmethod
    def new_stats(job: Job, rows: int, device: torch.device) -> Any:
        vectors = [torch.empty(rows, dtype=at_least_fp32(job.dtype), device=device) for _ in PairStats._fields]
        return PairStats._make([*vectors[:-1], vectors[-1] if "entropy" in job.outputs else None])

    def results(self, stats: PairStats) -> tuple[Tensor, list[Tensor]]:
        beta = cast(float, self.job.beta)
        if beta in (0, 1):
            losses = stats.student_kl if beta else stats.teacher_kl
        else:
            losses = beta * stats.teacher_kl + (1 - beta) * stats.student_kl
        return self.objective.reduce(losses), [] if stats.entropy is None else [stats.entropy]

    def range_depends_on_stats(self) -> bool:
        return self.job.beta != 0

    def bound(self, task: Task, coeffs: GradCoefficients) -> Tensor:
        # The negative parts of p * log(p / m) add up to less than 1, so no entry of dz passes 2 * KL + 1.
        return coeffs.hard.abs() * (2 * task.stats.student_kl.abs() + 1 if self.range_depends_on_stats() else 1)

    def route(self) -> Route:
        return DivergenceRoute(self.job.dtype, cast(float, self.job.beta), in_torch=self.job.route == "torch")

    def epilogues(self) -> list[Epilogue]:
        teacher = Epilogue(self.job.teacher_scale, self.job.teacher_cap, self.constants.teacher_bias, None)
        return [self.epilogue, teacher]

    def terms(self) -> list[Term]:
        hidden, weight = cast(Tensor, self.constants.teacher_hidden), cast(Tensor, self.constants.teacher_weight)
        return [*super().terms(), Term(as_matrix(hidden), weight[: self.width], self.job.teacher_dtype)]

    def default_budget(self, task: Task, later: Needs) -> Budget:
        return Budget(MAX_SCRATCH, strict=True)


def passes_for(job: Job) -> type[HeadPasses]:
    return HeadPasses if job.beta is None else DivergencePasses
