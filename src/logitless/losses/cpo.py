"""Contrastive preference optimisation (arXiv 2401.08417): DPO with no reference, beside the plain loss."""

from torch import Tensor

from logitless.losses.checks import check_number
from logitless.losses.sequences import chosen_nll, logistic, pairs, sequence_log_probs


def cpo(
    log_probs: Tensor, mask: Tensor, *, beta: float = 0.1, nll_weight: float = 1.0, label_smoothing: float = 0.0
) -> Tensor:
    """The mean loss of the pairs, plus `nll_weight` times the mean cross-entropy of the chosen tokens."""
    check_number("beta", beta, positive=True)
    check_number("nll_weight", nll_weight)
    check_number("label_smoothing", label_smoothing, below=0.5)
    chosen, rejected = pairs(sequence_log_probs(log_probs, mask))
    return logistic(beta * (chosen - rejected), label_smoothing).mean() + nll_weight * chosen_nll(log_probs, mask)
