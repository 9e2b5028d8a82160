"""Dynamic fine-tuning (arXiv 2508.05629): cross-entropy, with each token weighted by its own probability."""

from torch import Tensor

from logitless.losses.checks import check_tokens
from logitless.losses.sequences import masked, token_mean


def dft(log_probs: Tensor, mask: Tensor, *, divisor: Tensor | float | None = None) -> Tensor:
    """The mean over the tokens. `divisor` replaces their count, as gradient accumulation needs."""
    check_tokens(log_probs, mask)
    log_probs = masked(log_probs, mask)
    return token_mean(-log_probs.detach().exp() * log_probs, mask, divisor)
