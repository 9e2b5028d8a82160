"""From a row's statistics to the loss and the scores, and from their upstream gradients to `GradCoefficients`.

A token's loss is `(1 - eps) * w[y] * (lse - z[y]) + eps / V * sum(w * (lse - z)) + z_loss * lse**2`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from logitless.kernels.head.types import GradCoefficients, Stats
from logitless.ops.head.labels import ValidTokens


@dataclass(frozen=True)
class LossOptions:
    reduction: str = "mean"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None


class Softmax:
    """Derives each valid token's scores from its statistics. Every result is [tokens]."""

    def __init__(self, stats: Stats, labels: Tensor, vocab: int) -> None:
        self.stats, self.labels, self.vocab = stats, labels, vocab
        self.gap = stats.target_logit - stats.shift

    @cached_property
    def target_e(self) -> Tensor:
        return self.gap.exp()

    @cached_property
    def total(self) -> Tensor:
        return self.stats.rest + self.target_e

    def nll(self) -> Tensor:
        # Beyond 40, softplus is the identity even in fp64.
        return torch.nn.functional.softplus(self.stats.rest.log() - self.gap, threshold=40)

    def logsumexp(self) -> Tensor:
        return self.stats.shift + self.total.log()

    def entropy(self) -> Tensor:
        # The target's term is taken apart from the rest, so that a small entropy is no difference of large numbers.
        term = torch.where(self.target_e > 0, self.target_e * self.nll(), 0)
        return (term + self.stats.rest * self.total.log() - cast(Tensor, self.stats.moment)) / self.total

    def log_sum_sq_probs(self) -> Tensor:
        return ((cast(Tensor, self.stats.square) + self.target_e.square()) / self.total.square()).log()

    def mean_logits(self) -> Tensor:
        return cast(Tensor, self.stats.logit_sum) / self.vocab

    def predicted(self) -> Tensor:
        return cast(Tensor, self.stats.top_id)

    def is_top1(self) -> Tensor:
        return self.predicted() == self.labels


class Output(NamedTuple):
    """Each is computed by the method of `Softmax` with its name, but for "selected", the logits of given ids."""

    stats: tuple[str, ...] = ()
    dtype: torch.dtype | None = None  # None for the loss's
    differentiable: bool = False


OUTPUTS = {
    "entropy": Output(("moment",), differentiable=True),
    "logsumexp": Output(differentiable=True),
    "mean_logits": Output(("logit_sum",), differentiable=True),
    "log_sum_sq_probs": Output(("square",)),
    "predicted": Output(("top", "top_id"), torch.int64),
    "is_top1": Output(("top", "top_id"), torch.bool),
    "selected": Output(differentiable=True),
}


class Objective:
    """Weights and reduces the valid tokens' losses, and gives the coefficients of their gradients."""

    def __init__(
        self, options: LossOptions, valid: ValidTokens, vocab: int, divisor: Tensor | float | None, dtype: torch.dtype
    ) -> None:
        self.options, self.valid, self.dtype = options, valid, dtype
        smoothing = options.label_smoothing
        self.class_weight = None if options.class_weight is None else options.class_weight.to(dtype).contiguous()
        target_weight = None if self.class_weight is None else self.class_weight[valid.labels]
        self.hard = (1 - smoothing) * (1.0 if target_weight is None else target_weight)
        self.flat = smoothing / vocab
        self.soft = self.flat * (vocab if self.class_weight is None else self.class_weight.sum())
        self.weight: Tensor | float = 1.0
        if options.reduction == "mean":
            self.weight = self._reciprocal(divisor if divisor is not None else _mean_divisor(valid, target_weight))
        if options.token_weight is not None:
            self.weight = self.weight * valid.take(options.token_weight).to(dtype)

    def _reciprocal(self, divisor: Tensor | float) -> Tensor | float:
        """A divisor of 0 means that nothing counts, so the loss is 0 and not NaN."""
        if not isinstance(divisor, Tensor):
            return 1 / divisor if divisor else 0.0
        divisor = divisor.reshape(()).to(self.valid.labels.device, self.dtype)
        return torch.where(divisor == 0, 0, 1 / divisor)

    def value(self, softmax: Softmax) -> Tensor:
        losses = softmax.nll() * self.hard
        if self.options.label_smoothing:
            losses += self.soft * softmax.logsumexp() - self.flat * cast(Tensor, softmax.stats.logit_sum)
        if self.options.z_loss:
            losses += self.options.z_loss * softmax.logsumexp().square()
        return self.reduce(losses)

    def reduce(self, losses: Tensor) -> Tensor:
        losses = losses * self.weight
        return self.valid.spread(losses) if self.options.reduction == "none" else losses.sum()

    def coefficients(self, upstream: Tensor | float = 1.0) -> GradCoefficients:
        """`upstream` is one number, or one for each valid token."""
        weight = self.weight * upstream
        smoothing, z_loss = self.options.label_smoothing, self.options.z_loss
        return GradCoefficients(
            hard=self._per_token(weight * self.hard),
            soft=self._per_token(weight * self.soft) if smoothing else None,
            z_loss=self._per_token(weight * (2 * z_loss)) if z_loss else None,
            flat=self._per_token(weight * self.flat) if smoothing else None,
        )

    def _per_token(self, value: Tensor | float) -> Tensor:
        labels = self.valid.labels
        if isinstance(value, Tensor):
            return value.to(self.dtype).expand(labels.shape).contiguous()
        return labels.new_full(labels.shape, value, dtype=self.dtype)


def _mean_divisor(valid: ValidTokens, target_weight: Tensor | None) -> Tensor | float:
    return len(valid.labels) if target_weight is None else target_weight.sum()


def add_score_gradients(
    coeffs: GradCoefficients, upstreams: Mapping[str, Tensor], softmax: Softmax
) -> GradCoefficients:
    def add(term: Tensor | None, more: Tensor) -> Tensor:
        return more.contiguous() if term is None else term + more

    if "logsumexp" in upstreams:
        coeffs = coeffs._replace(soft=add(coeffs.soft, upstreams["logsumexp"]))
    if "entropy" in upstreams:  # its gradient is -p * (log p + entropy)
        entropy = -upstreams["entropy"]
        coeffs = coeffs._replace(soft=add(coeffs.soft, entropy * softmax.entropy()), entropy=entropy)
    if "mean_logits" in upstreams:
        coeffs = coeffs._replace(flat=add(coeffs.flat, -upstreams["mean_logits"] / softmax.vocab))
    return coeffs
