"""Group relative policy optimisation (arXiv 2402.03300).

DAPO (2503.14476) and Dr. GRPO (2503.20783) average the same token losses differently. GSPO (2507.18071) clips one
importance ratio for each sequence.
"""

import torch
from torch import Tensor

from logitless.losses.checks import check_choice, check_number, check_shape, check_tokens
from logitless.losses.sequences import masked, row_means, token_mean
from logitless.ops.backend import upcast


def grpo(
    log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    old_log_probs: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
    beta: float = 0.0,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    variant: str = "grpo",
    level: str = "token",
    weighted_kl: bool = False,
    divisor: Tensor | float | None = None,
) -> Tensor:
    """The clipped policy loss, plus `beta` times an estimate of the KL from the reference.

    `advantages` has a value for each row or each token. Without `old_log_probs` the samples are the policy's own.
    "grpo" averages each row and then the rows. "dapo" divides the tokens' sum by their count, or by `divisor`.
    "dr_grpo" needs a constant `divisor`. `weighted_kl` multiplies each token's KL by its importance ratio.
    """
    check_tokens(log_probs, mask)
    check_shape("advantages", advantages, log_probs.shape[:1], log_probs.shape)
    _check_options(variant, level, divisor, beta, clip_low, clip_high)
    log_probs = masked(log_probs, mask)
    log_ratio = log_probs - other_policy("old_log_probs", old_log_probs, log_probs, mask)
    ratio = importance_ratio(log_ratio, mask, level)
    advantages = masked(advantages.detach().reshape(len(mask), -1), mask)
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    if beta:
        if ref_log_probs is None:
            raise ValueError(f"beta={beta!r} needs ref_log_probs")
        kl = kl_estimate(log_probs, other_policy("ref_log_probs", ref_log_probs, log_probs, mask))
        losses = losses + beta * kl * (log_ratio.exp() if weighted_kl else 1)
    if variant == "grpo":
        return row_means(losses, mask).mean()
    return token_mean(losses, mask, divisor)


def group_advantages(rewards: Tensor, *, normalize: bool = True) -> Tensor:
    """Each of `[prompts, samples]` rewards less its prompt's mean, and with `normalize` over their deviation. Flat."""
    if not torch.is_tensor(rewards):
        raise TypeError(f"rewards must be a tensor, not {type(rewards).__name__}")
    if rewards.ndim != 2 or rewards.shape[1] < 2:
        raise ValueError(f"rewards must be [prompts, samples] with at least 2 samples, not {tuple(rewards.shape)}")
    rewards = upcast(rewards.detach())
    centred = rewards - rewards.mean(-1, keepdim=True)
    return (centred / (rewards.std(-1, keepdim=True) + 1e-4) if normalize else centred).flatten()


def other_policy(name: str, given: Tensor | None, log_probs: Tensor, mask: Tensor) -> Tensor:
    """Check and detach another policy's log-probs [rows, tokens]. They default to the policy's own."""
    if given is None:
        return log_probs.detach()
    check_shape(name, given, mask.shape)
    return masked(given.detach(), mask)


def importance_ratio(log_ratio: Tensor, mask: Tensor, level: str) -> Tensor:
    """Return each token's ratio, or at the sequence level the geometric mean of each row's, as `[rows, 1]`."""
    return (log_ratio if level == "token" else row_means(log_ratio, mask)[:, None]).exp()


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """Estimate the KL from the reference at each sampled token: unbiased, and never negative."""
    gap = ref_log_probs - log_probs
    return gap.expm1() - gap


def _check_options(
    variant: str, level: str, divisor: Tensor | float | None, beta: float, clip_low: float, clip_high: float
) -> None:
    check_choice("variant", variant, ("grpo", "dapo", "dr_grpo"))
    check_choice("level", level, ("token", "sequence"))
    for name, value in (("beta", beta), ("clip_low", clip_low), ("clip_high", clip_high)):
        check_number(name, value)
    if variant == "grpo" and divisor is not None:
        raise ValueError(f"variant='grpo' averages each row, and has no use for divisor={divisor!r}")
    if variant == "dr_grpo" and divisor is None:
        raise ValueError("variant='dr_grpo' needs a divisor: the number of rows times the longest completion allowed")
