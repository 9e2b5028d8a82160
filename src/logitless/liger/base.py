"""What the adapters share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from logitless.losses.checks import check_choice
from logitless.ops.backend import autocast_dtype

_ENTRIES_AT_ONCE = 2**26


class Loss(nn.Module):
    """A module whose options are the fields of a dataclass, in Liger's order."""

    def __post_init__(self) -> None:
        super().__init__()
        self.check()

    def check(self) -> None:
        """Refuse bad options as the loss is made, where the ops would not name them as the caller did."""


def require_unused(reason: str, **tensors: Any) -> None:
    """Liger drops these without a word, and so trains on another objective than the caller wrote."""
    if given := [name for name, value in tensors.items() if value is not None]:
        raise ValueError(f"{', '.join(given)} would be ignored, as {reason}")


def require_default_backend(**choices: Any) -> None:
    """Refuse a choice among Liger's own implementations."""
    for name, value in choices.items():
        check_choice(name, value, (None,))


@contextlib.contextmanager
def accumulating(weight: Tensor, accum_dtype: torch.dtype | None) -> Iterator[Tensor]:
    """Yield a stand-in for `weight` whose gradient is accumulated in `accum_dtype`. The matmuls keep their dtype."""
    check_choice("accum_dtype", accum_dtype, (None, weight.dtype, torch.float32))
    is_16bit = weight.dtype in (torch.bfloat16, torch.float16)
    if accum_dtype != torch.float32 or not (is_16bit and weight.requires_grad and torch.is_grad_enabled()):
        yield weight
    elif autocast_dtype(weight.device) is not None:
        yield weight.float()
    else:
        with torch.autocast(weight.device.type, weight.dtype, cache_enabled=False):
            yield weight.float()


def by_rows(function: Callable[..., Tensor], vocab: int, *tensors: Tensor) -> Tensor:
    """Map `tensors` [tokens, ...] to [tokens] a few at a time, so that no [tokens, vocab] temporary exists whole."""
    parts = zip(*(each.split(max(1, _ENTRIES_AT_ONCE // vocab)) for each in tensors), strict=True)
    return torch.cat([checkpoint(function, *part, use_reentrant=False, preserve_rng_state=False) for part in parts])
