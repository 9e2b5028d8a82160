"""From tokens to sequences, and from rows to pairs."""

import torch
from torch import Tensor

from logitless.losses.checks import check_number, check_shape, check_tokens


def sequence_log_probs(log_probs: Tensor, mask: Tensor, *, average: bool = False) -> Tensor:
    """Each row's log-prob: the sum over its tokens, or with `average` their mean. 0 for a row without any."""
    check_tokens(log_probs, mask)
    return row_means(log_probs, mask) if average else masked(log_probs, mask).sum(-1)


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values` in at least fp32, and 0 where masked. Multiplying would let a NaN in the padding through."""
    return torch.where(mask.bool(), values, 0).to(torch.promote_types(values.dtype, torch.float32))


def lengths(mask: Tensor) -> Tensor:
    return mask.bool().sum(-1).clamp(min=1)


def row_means(values: Tensor, mask: Tensor) -> Tensor:
    return masked(values, mask).sum(-1) / lengths(mask)


def token_mean(values: Tensor, mask: Tensor, divisor: Tensor | float | None = None) -> Tensor:
    if divisor is None:
        divisor = mask.bool().sum().clamp(min=1)
    elif isinstance(divisor, Tensor):
        check_shape("divisor", divisor, (), (1,))
        divisor = divisor.to(values.device).reshape(())
        divisor = torch.where(divisor == 0, 1, divisor)  # A count of no tokens, whose sum is 0.
    else:
        check_number("divisor", divisor, positive=True)
    return masked(values, mask).sum() / divisor


def log_ratios(log_probs: Tensor, ref_log_probs: Tensor, mask: Tensor) -> Tensor:
    """Return each row's log-prob less the reference's, which may be given for each token or already summed."""
    check_tokens(log_probs, mask)
    check_shape("ref_log_probs", ref_log_probs, log_probs.shape, log_probs.shape[:1])
    if ref_log_probs.ndim == 1:
        return masked(log_probs, mask).sum(-1) - ref_log_probs.detach()
    # Subtracting first keeps the digits that two long sums would cancel.
    return (masked(log_probs, mask) - masked(ref_log_probs.detach(), mask)).sum(-1)


def pairs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Split `rows` into the chosen half and the rejected half."""
    if rows.shape[0] % 2:
        raise ValueError(f"the rows must be the chosen completions and then as many rejected, not {rows.shape[0]} rows")
    chosen, rejected = rows.chunk(2)
    return chosen, rejected


def chosen_nll(log_probs: Tensor, mask: Tensor) -> Tensor:
    return -token_mean(pairs(log_probs)[0], pairs(mask)[0])


def logistic(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The Bradley-Terry loss of a margin whose sign is wrong with probability `label_smoothing`."""
    return -torch.nn.functional.logsigmoid(margin) + label_smoothing * margin
