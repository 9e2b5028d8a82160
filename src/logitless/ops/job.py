"""One call of the engine, flattened: tensors apart from plain values, as autograd and torch.compile need them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.ops.head import Shard


class Operands(NamedTuple):
    """The tensors that can have gradients, as matrices, in their own dtypes."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    down: Tensor | None
    up: Tensor | None


class Needs(NamedTuple):
    """Which of the `Operands` want a gradient."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False
    down: bool = False
    up: bool = False

    @property
    def inputs(self) -> bool:
        return self.hidden or self.down

    @property
    def weights(self) -> bool:
        return self.weight or self.bias or self.up

    def only_inputs(self) -> "Needs":
        return Needs(hidden=self.hidden, down=self.down)


class Weighting(NamedTuple):
    class_weight: Tensor | None
    token_weight: Tensor | None
    divisor: Tensor | float | None


@dataclass(frozen=True)
class Job:
    route: str
    dtype: torch.dtype  # of the products
    vocab: int
    scale: float  # the temperature is folded into this and the cap
    cap: float | None
    reduction: str
    label_smoothing: float
    z_loss: float
    outputs: tuple[str, ...]
    scratch_bytes: int | None
    shard: Shard | None = None
