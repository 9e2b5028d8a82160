"""The operands of a vocabulary projection."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """This rank holds the rows from `start` on, of a head with `vocab` rows that is split over `group`."""

    group: Any
    start: int
    vocab: int


@dataclass(frozen=True)
class Head:
    """Unevaluated logits: `softcap * tanh(scale * (hidden @ weight.T + xa @ lora_b.T + bias) / softcap) / temperature`.

    `lora` is `(xa, lora_b)`, of shapes [..., rank] and [vocabulary, rank]. Only the vocabulary's first `width` entries
    take part. Without a `weight`, `hidden` is the matmul's result, which the caller has computed.
    """

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    lora: tuple[Tensor, Tensor] | None = None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    width: int | None = None
    shard: Shard | None = None

    @property
    def vocab(self) -> int:
        """The entries that take part, over all ranks."""
        if self.width is not None:
            return self.width
        if self.shard is not None:
            return self.shard.vocab
        return self.hidden.shape[-1] if self.weight is None else self.weight.shape[0]


class Teacher(NamedTuple):
    """Replaces the labels. `beta` is 0 for KL(teacher || student), 1 for the reverse, and between them for JSD."""

    head: Head
    beta: float


class Operands(NamedTuple):
    """The tensors that can have gradients."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    xa: Tensor | None
    lora_b: Tensor | None


class Needs(NamedTuple):
    """Which of the `Operands` want a gradient."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False
    xa: bool = False
    lora_b: bool = False

    @property
    def inputs(self) -> bool:
        return self.hidden or self.xa

    @property
    def weights(self) -> bool:
        return self.weight or self.bias or self.lora_b

    def only_inputs(self) -> "Needs":
        return Needs(hidden=self.hidden, xa=self.xa)


class Constants(NamedTuple):
    """The tensors that get no gradient."""

    class_weight: Tensor | None
    token_weight: Tensor | None
    divisor: Tensor | float | None
    ids: Tensor | None  # whose logits the output "selected" holds
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None


@dataclass(frozen=True)
class Job:
    route: str
    dtype: torch.dtype  # of the matmuls
    vocab: int
    scale: float  # the temperature is folded into this and the cap
    cap: float | None
    reduction: str
    label_smoothing: float
    z_loss: float
    scratch_bytes: int | None
    beta: float | None  # None without a teacher
    teacher_dtype: torch.dtype
    teacher_scale: float
    teacher_cap: float | None
    outputs: tuple[str, ...]
    fp8: bool = False  # whether the forward pass's gradients may come from FP8 matmuls
    lean: bool = False  # nothing else in the step can reuse the scratch's memory
    uniform: bool = False  # every valid token's upstream gradient is expected to be the same
    shard: Shard | None = None
