"""Odds-ratio preference optimisation (arXiv 2403.07691)."""

import torch
from torch import Tensor

from logitless.losses.checks import check_number
from logitless.losses.sequences import chosen_nll, logistic, pairs, sequence_log_probs


def orpo(log_probs: Tensor, mask: Tensor, *, beta: float = 0.1) -> Tensor:
    """The mean cross-entropy of the chosen tokens, plus `beta` times the mean loss of the pairs' log odds ratios."""
    check_number("beta", beta)
    chosen, rejected = pairs(log_odds(sequence_log_probs(log_probs, mask, average=True)))
    return chosen_nll(log_probs, mask) + beta * logistic(chosen - rejected).mean()


def log_odds(log_prob: Tensor) -> Tensor:
    # A row that is certain, or has no tokens, would have infinite odds.
    log_prob = log_prob.clamp(max=-torch.finfo(log_prob.dtype).eps)
    return log_prob - torch.log(-torch.expm1(log_prob))
