"""Direct preference optimisation (arXiv 2305.18290) and its variants, under the names that TRL gives them."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.losses.checks import check_choice, check_number
from logitless.losses.sequences import lengths, log_ratios, logistic, pairs

_DISCOPOP_TEMPERATURE = 0.05


def dpo(
    log_probs: Tensor,
    ref_log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    variant: str = "sigmoid",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The mean loss of the pairs. `label_smoothing` is the probability that a pair is labelled the wrong way round."""
    check_choice("variant", variant, _VARIANTS)
    check_number("beta", beta, positive=True)
    check_number("label_smoothing", label_smoothing, positive=variant == "exo_pair", below=0.5)
    if label_smoothing and variant not in _SMOOTHED:
        raise ValueError(f"variant={variant!r} has no use for label_smoothing={label_smoothing!r}")
    rewards = beta * log_ratios(log_probs, ref_log_probs, mask)
    chosen, rejected = pairs(rewards / lengths(mask) if variant in _PER_TOKEN else rewards)
    return _VARIANTS[variant](chosen, rejected, beta, label_smoothing).mean()


def _robust(margin: Tensor, flip: float) -> Tensor:
    return ((1 - flip) * logistic(margin) - flip * logistic(-margin)) / (1 - 2 * flip)


def _exo(margin: Tensor, flip: float) -> Tensor:
    """KL from the policy's preference to the smoothed label's."""
    win, lose = F.logsigmoid(margin), F.logsigmoid(-margin)
    return win.exp() * (win - math.log1p(-flip)) + lose.exp() * (lose - math.log(flip))


def _discopop(margin: Tensor) -> Tensor:
    # The exponential term is gated in log space, where a very negative margin cannot make 0 times infinity.
    gate = margin / _DISCOPOP_TEMPERATURE
    return torch.sigmoid(-gate) * logistic(margin) + torch.exp(F.logsigmoid(gate) - margin)


# Each takes the chosen and the rejected rewards, beta, and the probability of a flipped label.
_VARIANTS: dict[str, Callable[[Tensor, Tensor, float, float], Tensor]] = {
    "sigmoid": lambda win, lose, beta, flip: logistic(win - lose, flip),
    "sigmoid_norm": lambda win, lose, beta, flip: logistic(win - lose, flip),
    "hinge": lambda win, lose, beta, flip: torch.relu(1 - (win - lose)),
    "ipo": lambda win, lose, beta, flip: ((win - lose - 0.5) / beta) ** 2,
    "robust": lambda win, lose, beta, flip: _robust(win - lose, flip),
    "exo_pair": lambda win, lose, beta, flip: _exo(win - lose, flip),
    "nca_pair": lambda win, lose, beta, flip: logistic(win) + (logistic(-win) + logistic(-lose)) / 2,
    "bco_pair": lambda win, lose, beta, flip: logistic(win) + logistic(-lose),
    "sppo_hard": lambda win, lose, beta, flip: ((win - 0.5) ** 2 + (lose + 0.5) ** 2) / beta**2,
    "apo_zero": lambda win, lose, beta, flip: torch.sigmoid(-win) + torch.sigmoid(lose),
    "apo_down": lambda win, lose, beta, flip: torch.sigmoid(win) + torch.sigmoid(lose - win),
    "discopop": lambda win, lose, beta, flip: _discopop(win - lose),
}
_SMOOTHED = ("sigmoid", "sigmoid_norm", "robust", "exo_pair")
_PER_TOKEN = ("sigmoid_norm", "ipo")
