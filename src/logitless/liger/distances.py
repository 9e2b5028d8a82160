"""Liger's KL, JSD and total-variation losses on distributions that exist. Only the first argument gets a gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from logitless.liger.base import Loss, by_rows, require_default_backend
from logitless.losses.checks import check_choice
from logitless.ops.checks import IGNORE_INDEX, check_companion
from logitless.ops.head.cross_entropy import cross_entropy
from logitless.ops.head.distance import Distance, distance
from logitless.ops.head.divergence import kind_for
from logitless.ops.matmul import as_matrix, at_least_fp32

REDUCTIONS = ("batchmean", "mean", "sum")


def counted_by(labels: Tensor | None, ignore_index: int) -> Tensor | None:
    return None if labels is None else labels != ignore_index


def reduced(rows: Tensor, counted: Tensor | None, reduction: str, vocab: int) -> Tensor:
    """Reduce the tokens' distances as torch's `KLDivLoss` does: "mean" also divides by the vocabulary."""
    count = max(rows.numel(), 1) if counted is None else counted.sum().clamp(min=1)
    return rows.sum() / {"sum": 1, "batchmean": count, "mean": count * vocab}[reduction]


def _loss(x: Tensor, y: Tensor, which: Distance, counted: Tensor | None, reduction: str) -> Tensor:
    check_choice("reduction", reduction, (*REDUCTIONS, "none"))
    found = distance(x, y, which, counted, summed=reduction != "none")
    return found if reduction == "none" else reduced(found, counted, reduction, x.shape[-1])


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """Compute KL(target || exp(input)) over the last axis. `target` holds probabilities, or their logs."""
    check_choice("size_average, in place of which there is reduction,", size_average, (True, None))
    check_choice("reduce, in place of which there is reduction,", reduce, (True, None))
    return _loss(input, target, Distance("forward_kl" if log_target else "kl", eps=eps), None, reduction)


def liger_jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """Compute the tokens' mean JSD between a student's log-probs and a teacher's, in the first's dtype."""
    loss = _loss(input, target, Distance(**kind_for(beta)), counted_by(shift_labels, ignore_index), "batchmean")
    return loss.to(input.dtype)


def liger_tvd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = IGNORE_INDEX,
) -> Tensor:
    """Compute half the absolute difference of two tensors of probabilities."""
    return _loss(input, target, Distance("tvd"), counted_by(shift_labels, ignore_index), reduction)


class LigerKLDIVLoss(nn.KLDivLoss):
    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return LigerKLDivLossFunction.apply(y_pred, y_true, self.reduction, self.log_target, self.eps)


@dataclass(eq=False)
class LigerJSD(Loss):
    beta: float = 0.5
    ignore_index: int = IGNORE_INDEX

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, self.beta, self.ignore_index)


@dataclass(eq=False)
class LigerTVDLoss(Loss):
    reduction: str = "batchmean"
    ignore_index: int = IGNORE_INDEX

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_tvd(p, q, shift_labels, self.reduction, self.ignore_index)


@dataclass(eq=False)
class LigerFusedCETVDLoss(Loss):
    ignore_index: int = IGNORE_INDEX

    def forward(self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's cross-entropy, and the total variation between the two softmaxes."""
        losses = cross_entropy(student_logits, target, ignore_index=self.ignore_index, reduction="none")
        check_companion("teacher_logits", teacher_logits, student_logits.shape, student_logits)
        rows = as_matrix(student_logits), as_matrix(teacher_logits.detach()), target.reshape(-1) != self.ignore_index
        return losses, by_rows(_total_variation, student_logits.shape[-1], *rows).view(target.shape)


def _total_variation(student: Tensor, teacher: Tensor, counted: Tensor) -> Tensor:
    # An ignored row may hold anything, and a NaN would pass through its softmax's gradient.
    student, dtype = torch.where(counted[:, None], student, 0), at_least_fp32(student.dtype)
    return distance(student.softmax(-1, dtype), teacher.softmax(-1, dtype), Distance("tvd"), counted)


class LigerKLDivLossFunction:
    @staticmethod
    def apply(
        y_pred: Tensor, y_true: Tensor, reduction: str = "batchmean", log_target: bool = False, eps: float = 1e-10
    ) -> Tensor:
        return liger_kl_div(y_pred, y_true, reduction=reduction, log_target=log_target, eps=eps)


class LigerJSDFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
        beta: float = 0.5,
        ignore_index: int = IGNORE_INDEX,
        jsd_impl: None = None,
        jsd_mode: None = None,
    ) -> Tensor:
        require_default_backend(jsd_impl=jsd_impl, jsd_mode=jsd_mode)
        return liger_jsd(_input, target, shift_labels, beta, ignore_index)


class LigerTVDLossFunction:
    @staticmethod
    def apply(
        p: Tensor,
        q: Tensor,
        shift_labels: Tensor | None = None,
        reduction: str = "batchmean",
        ignore_index: int = IGNORE_INDEX,
    ) -> Tensor:
        return liger_tvd(p, q, shift_labels, reduction, ignore_index)


class LigerFusedCETVDFunction:
    @staticmethod
    def apply(
        student_logits: Tensor, teacher_logits: Tensor, target: Tensor, ignore_index: int = IGNORE_INDEX
    ) -> tuple[Tensor, Tensor]:
        return LigerFusedCETVDLoss(ignore_index)(student_logits, teacher_logits, target)
