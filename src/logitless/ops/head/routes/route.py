"""What the chunk loop asks of a route."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, Pull
from logitless.ops.head.labels import Guess

RowFunction = Callable[..., None]  # as `kernels.softmax_rows.softmax_rows`


class Tile(NamedTuple):
    """Some tokens against some of the vocabulary. Its product is the sum of `x @ w.T` over `terms`."""

    terms: list[tuple[Tensor, Tensor]]
    target: Tensor  # counted from the tile's first column; outside the tile, it matches no column
    tails: list[Epilogue]  # the head's, then any teacher's
    stats: Any  # `Stats`, or `PairStats` for a divergence
    guess: Guess | None  # only the Hopper route is given one
    memo: dict[str, Any]  # lasts as long as the rows, the statistics and the pull stay the same

    @property
    def tail(self) -> Epilogue:
        return self.tails[0]


class Route(Protocol):
    """A hashable value without tensors, since plans are cached by it."""

    def __hash__(self) -> int: ...

    def run(self, tile: Tile, *, measure: bool, pull: Pull | None, block: Tensor | None) -> Tensor | None:
        """Fill `tile.stats` if `measure`, else read them. Given `pull`, fill `block` with the product's gradient.

        If a vector is returned, the gradient is `block` with each row times its entry.
        """

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        """What `run` allocates for a tile of this size while it measures `stats` statistics."""


def padded(columns: int) -> int:
    """Rows start on 16-byte boundaries, which tensor descriptors need and the BLAS library is faster with."""
    return -(-columns // 8) * 8


def padded_rows(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((rows, padded(columns)), dtype=dtype)[:, :columns]
