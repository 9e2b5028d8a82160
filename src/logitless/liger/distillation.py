"""Liger's distillation losses that start from hidden states.

Those between two heads' distributions are `linear_divergence`. The cosine of two heads' logits, and the divergence from
stored probabilities, build the logits of a few tokens at a time, and again in the backward pass.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.liger.base import Loss, accumulating, by_rows
from logitless.liger.distances import REDUCTIONS, counted_by, reduced
from logitless.losses.checks import check_choice
from logitless.ops.backend import upcast
from logitless.ops.checks import IGNORE_INDEX, check_companion, check_number
from logitless.ops.head.cross_entropy import linear_cross_entropy
from logitless.ops.head.distance import Distance, distance
from logitless.ops.head.divergence import kind_for, linear_divergence
from logitless.ops.matmul import as_matrix


@dataclass(eq=False)
class LigerFusedLinearJSDLoss(Loss):
    """A weighted sum of the labels' cross-entropy and the divergence, which alone sees the temperature."""

    weight_hard_loss: float = 0.5
    weight_soft_loss: float = 0.5
    beta: float = 0.5
    ignore_index: int = IGNORE_INDEX
    temperature: float = 1.0
    compiled: bool = True
    chunk_size: int = 1024
    return_soft_hard_loss: bool = False

    def check(self) -> None:
        check_number("temperature", self.temperature, positive=True)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """Return the loss, and with `return_soft_hard_loss` also its two terms, unweighted and without gradients."""
        heads = student_input, student_weight, teacher_input, teacher_weight, student_bias, teacher_bias
        soft = self.soft_loss(true_labels != self.ignore_index, *heads)
        if not self.weight_hard_loss and not self.return_soft_hard_loss:
            return self.weight_soft_loss * soft
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.weight_hard_loss != 0):
            hard = linear_cross_entropy(
                student_input, student_weight, true_labels, student_bias, ignore_index=self.ignore_index
            )
        loss = self.weight_soft_loss * soft + self.weight_hard_loss * hard
        return (loss, soft.detach(), hard.detach()) if self.return_soft_hard_loss else loss

    def soft_loss(self, counted: Tensor, *heads: Any) -> Tensor:
        return linear_divergence(*heads, mask=counted, temperature=self.temperature, **kind_for(self.beta))


class LigerFusedLinearCosineSimilarityLoss(LigerFusedLinearJSDLoss):
    """The same sum, with `beta * (1 - cosine)` of the two heads' logits. No temperature changes a cosine."""

    def soft_loss(self, counted: Tensor, *heads: Any) -> Tensor:
        hidden, weight, their_hidden, their_weight, bias, their_bias = heads
        if len(their_weight) != len(weight):
            raise ValueError(
                f"the teacher has a vocabulary of {len(their_weight)} and the student one of {len(weight)}"
            )
        check_companion("true_labels", counted, hidden.shape[:-1], hidden, floats=False)
        check_companion("teacher_input", their_hidden, (*counted.shape, their_weight.shape[1]), hidden)

        def cosines(ours: Tensor, theirs: Tensor) -> Tensor:
            with torch.no_grad():
                theirs = upcast(F.linear(theirs, their_weight, their_bias))
            return F.cosine_similarity(upcast(F.linear(ours, weight, bias)), theirs, -1)

        found = by_rows(cosines, len(weight), hidden[counted], their_hidden.detach()[counted])
        return self.beta * reduced(1 - found, None, "batchmean", len(weight))


@dataclass(eq=False)
class LigerFusedLinearJSD(Loss):
    """The divergence alone. The labels only say which tokens count."""

    jsd_beta: float = 0.5
    ignore_index: int = IGNORE_INDEX
    temperature: float = 1.0
    accum_dtype: torch.dtype | None = None

    def check(self) -> None:
        kind_for(self.jsd_beta)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        options: dict[str, Any] = {"mask": counted_by(shift_labels, self.ignore_index), "temperature": self.temperature}
        with accumulating(student_weight, self.accum_dtype) as weight:
            return linear_divergence(
                student_input, weight, teacher_input, teacher_weight, **(options | kind_for(self.jsd_beta))
            )


@dataclass(eq=False)
class LigerFusedLinearKLDivLoss(Loss):
    """KL(target || student), for a `target` [..., vocabulary] of probabilities."""

    reduction: str = "batchmean"
    ignore_index: int = IGNORE_INDEX
    temperature: float = 1.0
    eps: float = 1e-10
    accum_dtype: torch.dtype | None = None

    def check(self) -> None:
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_number("temperature", self.temperature, positive=True)

    def forward(
        self, student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None
    ) -> Tensor:
        tokens, vocab = student_input.shape[:-1], len(student_weight)
        check_companion("target", target, (*tokens, vocab), student_input)
        if (counted := counted_by(shift_labels, self.ignore_index)) is None:
            counted = target.new_ones(tokens, dtype=torch.bool)
        check_companion("shift_labels", counted, tokens, student_input, floats=False)
        rows = as_matrix(student_input), as_matrix(target.detach()), counted.reshape(-1)
        with accumulating(student_weight, self.accum_dtype) as weight:
            found = by_rows(functools.partial(self._divergences, weight), vocab, *rows)
        return reduced(found, counted, self.reduction, vocab)

    def _divergences(self, weight: Tensor, hidden: Tensor, target: Tensor, counted: Tensor) -> Tensor:
        logits = upcast(F.linear(torch.where(counted[:, None], hidden, 0), weight))
        log_probs = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)
        return distance(log_probs, target, Distance("kl", eps=self.eps), counted)
