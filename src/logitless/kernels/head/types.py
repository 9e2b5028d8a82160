"""What the routes exchange with the chunk loop: a few numbers for each row of logits."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Epilogue(NamedTuple):
    """Turns a matmul's result into logits: `z = cap * tanh(scale * (acc + bias) / cap)`.

    The class weights are here because they too have one entry for each column.
    """

    scale: float
    cap: float | None
    bias: Tensor | None
    class_weight: Tensor | None

    def columns(self, part: slice) -> "Epilogue":
        return Epilogue(self.scale, self.cap, *_sliced((self.bias, self.class_weight), part))


class Stats(NamedTuple):
    """Sums over a row, with `e = exp(z - shift)`.

    Sums of `e` leave the target out. That keeps `1 - p(target)` exact for confident tokens, where the
    difference of two numbers near 1 would be noise. Optional fields are computed only if they are allocated.
    """

    shift: Tensor
    target_logit: Tensor  # -inf where the target is not among these columns
    rest: Tensor  # sum of e
    moment: Tensor | None  # sum of e * (z - shift)
    square: Tensor | None  # sum of e * e
    logit_sum: Tensor | None  # sum of class_weight * z, the target included
    top: Tensor | None  # the largest logit
    top_id: Tensor | None  # its first column

    @staticmethod
    def allocate(rows: int, optional: Collection[str], dtype: torch.dtype, device: torch.device) -> "Stats":
        def field(name: str) -> Tensor | None:
            if name not in ("shift", "target_logit", "rest", *optional):
                return None
            return torch.empty(rows, dtype=torch.int64 if name == "top_id" else dtype, device=device)

        return Stats._make(map(field, Stats._fields))

    def rows(self, part: slice) -> "Stats":
        return Stats._make(_sliced(self, part))


class PairStats(NamedTuple):
    """For a student's row and a teacher's. `log p = z - shift - log_total`; see `divergence_rows` for `m`."""

    shift: Tensor
    log_total: Tensor
    teacher_shift: Tensor
    teacher_log_total: Tensor
    student_kl: Tensor  # KL(student || m)
    teacher_kl: Tensor  # KL(teacher || m)
    entropy: Tensor | None  # the student's

    def rows(self, part: slice) -> "PairStats":
        return PairStats._make(_sliced(self, part))


class GradCoefficients(NamedTuple):
    """The gradient of each row's logits, as [rows] coefficients. An absent one is 0.

    `dz = hard * (p - onehot) + p * (soft + z_loss * logsumexp + entropy * log p) - flat * class_weight`

    Cross-entropy gives `hard`, label smoothing `soft` and `flat`, and the entropy's gradient `soft` and `entropy`.
    """

    hard: Tensor
    soft: Tensor | None = None
    z_loss: Tensor | None = None
    entropy: Tensor | None = None
    flat: Tensor | None = None

    def rows(self, part: slice) -> "GradCoefficients":
        return GradCoefficients._make(_sliced(self, part))


def count_sums(stats: Stats | PairStats) -> int:
    """Count the fields that take a pass over the row: all that are allocated, less the first two."""
    return sum(field is not None for field in stats[2:])


def _sliced(vectors: Iterable[Tensor | None], part: slice) -> list[Tensor | None]:
    return [None if vector is None else vector[part] for vector in vectors]
