"""What the chunk loop asks of a route."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.kernels.head.types import Epilogue, GradCoefficients
from logitless.ops.head.labels import Speculation

RowFunction = Callable[..., None]  # as `kernels.head.softmax.softmax_rows`


class Tile(NamedTuple):
    """Some tokens against some of the vocabulary. Its logits are the epilogue of the sum of `x @ w.T` over `terms`."""

    terms: list[tuple[Tensor, Tensor]]
    target: Tensor  # counted from the tile's first column; outside the tile, it matches no column
    epilogues: list[Epilogue]  # the head's, then any teacher's
    stats: Any  # `Stats`, or `PairStats` for a divergence
    speculation: Speculation | None  # only the Hopper route is given one
    memo: dict[str, Any]  # lasts as long as the rows, the statistics and the coefficients stay the same

    @property
    def epilogue(self) -> Epilogue:
        return self.epilogues[0]


class Route(Protocol):
    """A hashable value without tensors, since plans are cached by it."""

    def __hash__(self) -> int: ...

    def run(
        self, tile: Tile, *, compute_stats: bool, coeffs: GradCoefficients | None, block: Tensor | None
    ) -> Tensor | None:
        """Fill `tile.stats` if `compute_stats`, else read them. Given `coeffs`, write dlogits to `block`.

        If a [rows] vector is returned, dlogits are `block` with each row times its entry.
        """

    def scratch_bytes(self, rows: int, columns: int, *, stats: int, block: bool) -> int:
        """Count what `run` allocates for a tile of this size while it computes `stats` statistics."""


def padded(columns: int) -> int:
    """Round up so that rows start on 16-byte boundaries, which tensor descriptors need and BLAS is faster with."""
    return -(-columns // 8) * 8


def padded_rows(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((rows, padded(columns)), dtype=dtype)[:, :columns]
