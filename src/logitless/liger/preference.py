"""Liger's preference losses: `logitless.losses` over `linear_log_probs`, and the metrics that Liger returns.

Each returns `(loss, metrics)`, and the metrics have no gradient. The paired losses take the chosen rows and then as
many rejected ones. Their metrics start with the chosen and the rejected log-probs, the two halves' mean logits, and
the chosen tokens' cross-entropy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless import losses
from logitless.liger.base import Loss, require_unused
from logitless.losses.checks import check_choice, check_number
from logitless.losses.orpo import log_odds
from logitless.losses.sequences import chosen_nll, lengths, pairs
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head.cross_entropy import linear_cross_entropy
from logitless.ops.head.log_probs import linear_log_probs

Outcome = tuple[Tensor, tuple[Tensor, ...]]

_DPO_TYPES = (
    *("sigmoid", "hinge", "exo_pair", "nca_pair", "robust"),
    *("bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop"),
)


class _Rows(NamedTuple):
    log_probs: Tensor
    mask: Tensor
    shares: Tensor
    """What each token adds to its row's score: its log-prob, over the row's length if the score is a mean."""

    @property
    def scores(self) -> Tensor:
        return self.shares.sum(-1)


def _score(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignored: int, average: bool) -> _Rows:
    log_probs = linear_log_probs(hidden, weight, target, bias, ignore_index=ignored).log_probs
    if target.ndim != 2:
        raise ValueError(f"target must be [rows, tokens], not {tuple(target.shape)}")
    mask = (target != ignored).to(log_probs.device)
    return _Rows(log_probs, mask, log_probs / lengths(mask)[:, None] if average else log_probs)


@torch.no_grad()
def _logit_sums(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sum all of each row's logits, at ignored positions too. The sum is linear, so it needs no logits."""
    sums = (hidden.sum(1, dtype=torch.float32) * weight.sum(0, dtype=torch.float32)).sum(-1)
    return sums if bias is None else sums + hidden.shape[1] * bias.sum(dtype=torch.float32)


def _paired_metrics(
    rows: _Rows, hidden: Tensor, weight: Tensor, bias: Tensor | None, *others: Tensor
) -> tuple[Tensor, ...]:
    chosen, rejected = pairs(_logit_sums(hidden, weight, bias) / (hidden.shape[1] * weight.shape[0]))
    return tuple(each.detach() for each in (*pairs(rows.scores), chosen.mean(), rejected.mean(), *others))


def _nll(rows: _Rows, wanted: bool) -> Tensor:
    return chosen_nll(rows.log_probs, rows.mask) if wanted else rows.log_probs.new_zeros(())


@dataclass(eq=False)
class LigerFusedLinearDPOLoss(Loss):
    """The metrics end with the chosen and the rejected rewards."""

    ignore_index: int = IGNORE_INDEX
    beta: float = 0.1
    alpha: float = 1.0
    compute_nll_loss: bool = False
    compiled: bool = True
    use_ref_model: bool = True
    average_log_prob: bool = False
    chunk_size: int = 1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    discopop_tau: float = 0.05

    def check(self) -> None:
        check_choice("loss_type", self.loss_type, _DPO_TYPES)
        check_choice("discopop_tau", self.discopop_tau, (0.05,))
        if self.label_smoothing and self.loss_type not in ("robust", "exo_pair"):
            raise ValueError(f"loss_type={self.loss_type!r} would ignore label_smoothing={self.label_smoothing!r}")
        check_number("label_smoothing", self.label_smoothing, positive=self.loss_type == "exo_pair", below=0.5)

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> Outcome:
        rows = _score(_input, lin_weight, target, bias, self.ignore_index, self.average_log_prob)
        reference = _reference(self, rows, target, ref_input, ref_weight, ref_bias)
        loss = losses.dpo(
            rows.shares,
            reference,
            rows.mask,
            beta=self.beta,
            variant=self.loss_type,
            label_smoothing=self.label_smoothing,
        )
        nll, rewards = _nll(rows, self.compute_nll_loss), self.beta * (rows.shares - reference).sum(-1)
        return loss + self.alpha * nll, _paired_metrics(rows, _input, lin_weight, bias, nll, *pairs(rewards))


@dataclass(eq=False)
class LigerFusedLinearCPOLoss(Loss):
    """The metrics end with the chosen and the rejected rewards."""

    ignore_index: int = IGNORE_INDEX
    beta: float = 0.1
    alpha: float = 1.0
    label_smoothing: float = 0.0
    compute_nll_loss: bool = True
    compiled: bool = True
    average_log_prob: bool = False
    chunk_size: int = 1

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Outcome:
        rows = _score(_input, lin_weight, target, bias, self.ignore_index, self.average_log_prob)
        loss = losses.cpo(rows.shares, rows.mask, beta=self.beta, nll_weight=0, label_smoothing=self.label_smoothing)
        nll, rewards = _nll(rows, self.compute_nll_loss), self.beta * rows.scores
        return loss + self.alpha * nll, _paired_metrics(rows, _input, lin_weight, bias, nll, *pairs(rewards))


@dataclass(eq=False)
class LigerFusedLinearSimPOLoss(Loss):
    """The metrics end with the chosen and the rejected rewards."""

    ignore_index: int = IGNORE_INDEX
    beta: float = 0.1
    alpha: float = 1.0
    label_smoothing: float = 0.0
    compute_nll_loss: bool = True
    compiled: bool = True
    gamma: float = 0.5
    chunk_size: int = 1

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Outcome:
        rows = _score(_input, lin_weight, target, bias, self.ignore_index, average=True)
        loss = losses.simpo(
            rows.log_probs, rows.mask, beta=self.beta, gamma=self.gamma, label_smoothing=self.label_smoothing
        )
        nll, rewards = _nll(rows, self.compute_nll_loss), self.beta * rows.scores
        return loss + self.alpha * nll, _paired_metrics(rows, _input, lin_weight, bias, nll, *pairs(rewards))


@dataclass(eq=False)
class LigerFusedLinearORPOLoss(Loss):
    """The metrics end with both rewards, the mean log-sigmoid of the log odds ratio, and that ratio's mean."""

    ignore_index: int = IGNORE_INDEX
    beta: float = 0.1
    compute_nll_loss: bool = True
    compiled: bool = True
    chunk_size: int = 1

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> Outcome:
        rows = _score(_input, lin_weight, target, bias, self.ignore_index, average=True)
        margin = torch.sub(*pairs(log_odds(rows.scores)))
        if not self.compute_nll_loss:
            require_unused("compute_nll_loss is False", nll_target=nll_target)
        if nll_target is None:
            nll = _nll(rows, self.compute_nll_loss)
        else:
            chosen, labels = pairs(_input)[0], pairs(nll_target)[0]
            nll = linear_cross_entropy(chosen, lin_weight, labels, bias, ignore_index=self.ignore_index)
        log_preference = F.logsigmoid(margin).mean()
        others = nll, *pairs(self.beta * rows.scores), log_preference, margin.mean()
        return nll - self.beta * log_preference, _paired_metrics(rows, _input, lin_weight, bias, *others)


@dataclass(eq=False)
class LigerFusedLinearKTOLoss(Loss):
    """The metrics are sums over the desirable rows and over the others: of log-probs, of logits and of rewards."""

    ignore_index: int = IGNORE_INDEX
    beta: float = 0.1
    compiled: bool = True
    use_ref_model: bool = False
    average_log_prob: bool = False
    chunk_size: int = 1

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | float | None = None,
    ) -> Outcome:
        if preference_labels is None:
            raise ValueError("preference_labels must hold a bool for each row, not None")
        rows = _score(_input, lin_weight, target, bias, self.ignore_index, self.average_log_prob)
        reference = _reference(self, rows, target, ref_input, ref_weight, ref_bias)
        baseline = torch.as_tensor(0.0 if kl is None else kl, device=reference.device)
        loss = losses.kto(rows.shares, reference, rows.mask, preference_labels, baseline=baseline, beta=self.beta)
        columns = rows.scores, _logit_sums(_input, lin_weight, bias), self.beta * (rows.shares - reference).sum(-1)
        sides = preference_labels, ~preference_labels
        return loss, tuple(torch.where(side, column.detach(), 0).sum() for column in columns for side in sides)


@torch.no_grad()
def _reference(
    loss: LigerFusedLinearDPOLoss | LigerFusedLinearKTOLoss,
    rows: _Rows,
    target: Tensor,
    hidden: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Return the reference's `_Rows.shares` [rows, tokens], or zeros without a reference."""
    if not loss.use_ref_model:
        require_unused("use_ref_model is False", ref_input=hidden, ref_weight=weight, ref_bias=bias)
        return torch.zeros_like(rows.shares)
    if hidden is None or weight is None:
        raise ValueError("use_ref_model=True needs ref_input and ref_weight")
    return _score(hidden, weight, target, bias, loss.ignore_index, loss.average_log_prob).shares
