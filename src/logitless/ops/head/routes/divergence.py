"""The route for a student and a teacher: both heads' logits in fp32, a few rows at a time, then a row-wise function."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, GradCoefficients, PairStats
from logitless.ops.head.routes import torch_rows
from logitless.ops.head.routes.route import Tile, padded, padded_rows
from logitless.ops.matmul import at_least_fp32, multiply_terms, spans


@dataclass(frozen=True)
class DivergenceRoute:
    """A tile's last term is the teacher's."""

    dtype: torch.dtype
    beta: float
    in_torch: bool

    def run(self, tile: Tile, *, compute_stats: bool, coeffs: GradCoefficients | None, block: Tensor | None) -> None:
        rows_function = divergence_rows
        if not self.in_torch:
            from logitless.kernels.head.divergence import divergence_rows as rows_function
        rows, columns = len(tile.target), len(tile.terms[0][1])
        height = self._buffer_rows(rows, block is not None)
        buffers = [padded_rows(tile.target, height, columns, at_least_fp32(self.dtype)) for _ in range(2)]
        for part in spans(rows, height):
            student, teacher = (buffer[: part.stop - part.start] for buffer in buffers)
            multiply_terms(student, tile.terms[:-1], part)
            multiply_terms(teacher, tile.terms[-1:], part)
            rows_function(
                (student, teacher),
                (tile.epilogues[0], tile.epilogues[1]),
                self.beta,
                tile.stats.rows(part),
                compute_stats=compute_stats,
                weight=None if coeffs is None else coeffs.hard[part],
                out=None if block is None else block[part],
            )

    def _buffer_rows(self, rows: int, block: bool) -> int:
        return max(-(-rows // 4), min(rows, 128)) if block else rows

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        height = self._buffer_rows(rows, block)
        temporaries = 2 * torch_rows.scratch_bytes(height, columns, self.dtype) if self.in_torch else 0
        return 2 * height * padded(columns) * at_least_fp32(self.dtype).itemsize + temporaries


def divergence_rows(
    logits: tuple[Tensor, Tensor],
    epilogues: tuple[Epilogue, Epilogue],
    beta: float,
    stats: PairStats,
    *,
    compute_stats: bool,
    weight: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    """Compute `kernels.head.divergence.divergence_rows` in plain torch. It overwrites the logits."""
    for part in torch_rows.parts(*logits[0].shape):
        z, their_z = (
            torch_rows.apply_epilogue(rows[part], epilogue) for rows, epilogue in zip(logits, epilogues, strict=True)
        )
        known = stats.rows(part)
        log_p = _log_softmax(z, known.shift, known.log_total, compute_stats)
        log_q = _log_softmax(their_z, known.teacher_shift, known.teacher_log_total, compute_stats)
        log_m = _log_mixture(log_p, log_q, beta)
        if compute_stats:
            known.student_kl.copy_(weighted(log_p, log_p - log_m).sum(1))
            known.teacher_kl.copy_(weighted(log_q, log_q - log_m).sum(1))
            if known.entropy is not None:
                known.entropy.copy_(-weighted(log_p, log_p).sum(1))
        if weight is not None and out is not None:
            if beta == 0:
                dz = log_p.exp() - log_q.exp()
            else:
                dz = weighted(log_p, log_p - log_m - known.student_kl[:, None]) * (1 if beta == 1 else 1 - beta)
            out[part] = torch_rows.times_slope(dz.mul_(weight[part, None]), z, epilogues[0])


def _log_softmax(z: Tensor, shift: Tensor, log_total: Tensor, compute_stats: bool) -> Tensor:
    if compute_stats:
        shift.copy_(z.amax(1))
        log_total.copy_((z - shift[:, None]).exp_().sum(1).log())
    return (z - shift[:, None]).sub_(log_total[:, None])


def _log_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return log_q if beta else log_p
    return torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))


def weighted(log_p: Tensor, value: Tensor) -> Tensor:
    """Return `exp(log_p) * value`, and 0 where the first is, even against an infinity."""
    p = log_p.exp()
    return (p * value).masked_fill_(p == 0, 0)
