"""The operands of a vocabulary projection."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """This rank holds the rows from `start` on, of a head with `vocab` rows that is split over `group`."""

    group: Any
    start: int
    vocab: int


@dataclass(frozen=True)
class Head:
    """Logits, unevaluated: `softcap * tanh(scale * (hidden @ weight.T + down @ up.T + bias) / softcap) / temperature`.

    `low_rank` is `(down, up)`. Only the vocabulary's first `width` entries take part. Without a `weight`,
    `hidden` holds products that the caller has computed.
    """

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    low_rank: tuple[Tensor, Tensor] | None = None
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
