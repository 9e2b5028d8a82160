"""Liger's distillation loss, over `linear_divergence`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitless.liger.base import Loss
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head.cross_entropy import linear_cross_entropy
from logitless.ops.head.divergence import linear_divergence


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
        """With `return_soft_hard_loss`, the loss and then its two terms, unweighted and without gradients."""
        soft = linear_divergence(
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            student_bias,
            teacher_bias,
            mask=true_labels != self.ignore_index,
            temperature=self.temperature,
            **_kind(self.beta),
        )
        if not self.weight_hard_loss and not self.return_soft_hard_loss:
            return self.weight_soft_loss * soft
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.weight_hard_loss != 0):
            hard = linear_cross_entropy(
                student_input, student_weight, true_labels, student_bias, ignore_index=self.ignore_index
            )
        loss = self.weight_soft_loss * soft + self.weight_hard_loss * hard
        return (loss, soft.detach(), hard.detach()) if self.return_soft_hard_loss else loss


def _kind(beta: float) -> dict[str, Any]:
    """Choose the divergence for `beta`. At either end the JSD is 0, and Liger puts a KL divergence in its place."""
    if beta in (0, 1):
        return {"kind": "reverse_kl" if beta else "forward_kl"}
    return {"kind": "jsd", "beta": beta}
