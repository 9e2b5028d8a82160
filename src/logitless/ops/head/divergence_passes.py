"""The engine with a teacher's distribution in place of the labels."""

from typing import Any, cast

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, PairStats, Pull
from logitless.ops.head.chunks import Task, Term
from logitless.ops.head.passes import MOST, Engine
from logitless.ops.head.plan import Budget
from logitless.ops.head.routes.divergence import DivergenceRoute
from logitless.ops.head.routes.route import Route
from logitless.ops.head.types import Job, Needs
from logitless.ops.matmul import as_matrix, widened


class DivergenceEngine(Engine):
    @staticmethod
    def new_stats(job: Job, rows: int, device: torch.device) -> Any:
        vectors = [torch.empty(rows, dtype=widened(job.dtype), device=device) for _ in PairStats._fields]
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

    def bound(self, task: Task, pull: Pull) -> Tensor:
        # The negative parts of p * log(p / m) add up to less than 1, so no entry of dz passes 2 * KL + 1.
        return pull.hard.abs() * (2 * task.stats.student_kl.abs() + 1 if self.range_depends_on_stats() else 1)

    def route(self) -> Route:
        return DivergenceRoute(self.job.dtype, cast(float, self.job.beta), in_torch=self.job.route == "torch")

    def tails(self) -> list[Epilogue]:
        return [self.tail, Epilogue(self.job.teacher_scale, self.job.teacher_cap, self.constants.teacher_bias, None)]

    def terms(self) -> list[Term]:
        hidden, weight = cast(Tensor, self.constants.teacher_hidden), cast(Tensor, self.constants.teacher_weight)
        return [*super().terms(), Term(as_matrix(hidden), weight[: self.width], self.job.teacher_dtype)]

    def default_budget(self, task: Task, later: Needs) -> Budget:
        return Budget(MOST, strict=True)


def engine_for(job: Job) -> type[Engine]:
    return Engine if job.beta is None else DivergenceEngine
