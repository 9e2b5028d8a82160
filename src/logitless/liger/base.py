"""What the adapters share."""

from typing import Any

from torch import nn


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
