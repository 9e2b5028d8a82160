"""Kahneman-Tversky optimisation (arXiv 2402.01306), for completions that are rated one by one."""

import torch
from torch import Tensor

from logitless.losses.checks import check_number, check_shape
from logitless.losses.sequences import log_ratios


def kto(
    log_probs: Tensor,
    ref_log_probs: Tensor,
    mask: Tensor,
    desirable: Tensor,
    *,
    baseline: Tensor | float = 0.0,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Tensor:
    """The mean loss of the rows. `desirable` holds a bool for each; `baseline` comes from `kto_baseline`."""
    check_number("beta", beta, positive=True)
    check_number("desirable_weight", desirable_weight)
    check_number("undesirable_weight", undesirable_weight)
    if isinstance(baseline, Tensor):
        check_shape("baseline", baseline, (), (1,))
        baseline = baseline.detach()
    else:
        check_number("baseline", baseline)
    gain = beta * (log_ratios(log_probs, ref_log_probs, mask) - baseline)
    check_shape("desirable", desirable, gain.shape)
    if desirable.dtype != torch.bool:
        raise TypeError(f"desirable must be a bool tensor, not {desirable.dtype}")
    return torch.where(desirable, desirable_weight * (-gain).sigmoid(), undesirable_weight * gain.sigmoid()).mean()


def kto_baseline(log_probs: Tensor, ref_log_probs: Tensor, mask: Tensor) -> Tensor:
    """KTO's estimate of the policy's KL from the reference, given completions scored after other rows' prompts."""
    return log_ratios(log_probs, ref_log_probs, mask).detach().mean().clamp(min=0)
