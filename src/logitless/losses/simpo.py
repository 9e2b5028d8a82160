"""Simple preference optimisation (arXiv 2405.14734): the reward is a completion's mean log-prob."""

from torch import Tensor

from logitless.losses.checks import check_number
from logitless.losses.sequences import chosen_nll, logistic, pairs, sequence_log_probs


def simpo(
    log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 2.0,
    gamma: float = 0.5,
    nll_weight: float = 0.0,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The mean loss of the pairs. `gamma` is the margin by which the chosen reward is to lead."""
    check_number("beta", beta, positive=True)
    check_number("gamma", gamma)
    check_number("nll_weight", nll_weight)
    check_number("label_smoothing", label_smoothing, below=0.5)
    chosen, rejected = pairs(sequence_log_probs(log_probs, mask, average=True))
    preference = logistic(beta * (chosen - rejected) - gamma, label_smoothing).mean()
    return preference + nll_weight * chosen_nll(log_probs, mask)
