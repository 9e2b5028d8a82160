"""How the experts' kernels take a routing and a gating, and their launch shapes. This file needs no Triton."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.kernels import hardware

TILE_ROWS = 128
"""The rows of a grouped matmul's tile. A run's last tile may have fewer."""


class Routing(NamedTuple):
    """A token has one slot for each expert that it chose. A row is a slot's place once they are sorted by expert."""

    slots: Tensor
    """Each row's slot, `token * top_k + choice`."""
    rows: Tensor
    """Each slot's row, `[tokens, top_k]`."""
    starts: Tensor
    """Each expert's first row, and then the end of the last one's. Slots that name no expert come after that."""
    tokens: Any = None
    """For the kernels: each row's token."""
    tiles: Any = None
    """For the kernels: how many tiles of rows there are, and then each one's expert, first row and run's end."""


class Gate(NamedTuple):
    """`activation(gate) * (up + offset)`, with gate at most `limit` and up within it either way."""

    activation: str = "silu"
    interleaved: bool = False
    """Whether gate and up alternate. Otherwise all of gate comes first."""
    limit: float | None = None
    alpha: float = 1.0
    """For "silu", which is then `gate * sigmoid(alpha * gate)`."""
    offset: float = 0.0

    @property
    def parts(self) -> int:
        """Count the inputs of each output. A squared ReLU has no up."""
        return 1 if self.activation == "relu2" else 2


class GroupedTile(NamedTuple):
    rows: int
    columns: int
    inner: int
    warps: int
    stages: int


def _block(size: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)


def _largest(device: torch.device, dtype: torch.dtype) -> GroupedTile:
    if dtype.itemsize > 2:
        return GroupedTile(TILE_ROWS, 64, 16, 8, 2)
    if hardware.is_hopper(device):
        return GroupedTile(TILE_ROWS, 256, 64, 8, 4)
    return GroupedTile(TILE_ROWS, 128, 32, 8, 2 if hardware.is_amd() else 3)


@functools.cache
def matmul_tile(width: int, device: torch.device, dtype: torch.dtype) -> GroupedTile:
    """Choose a tile for results of `width` columns. A thin one is bound by memory, and wants many programs."""
    tile = _largest(device, dtype)
    return tile if width > 64 else tile._replace(columns=_block(width, 64), warps=4 if dtype.itemsize == 2 else 8)


@functools.cache
def gradient_tile(height: int, width: int, device: torch.device, dtype: torch.dtype) -> GroupedTile:
    """Choose a tile for a weight's gradient `[height, width]`."""
    tile = _largest(device, dtype) if dtype.itemsize == 2 else GroupedTile(64, 64, 16, 4, 2)
    tile = tile._replace(stages=min(tile.stages, 3))
    if min(height, width) > 64:
        return tile
    return GroupedTile(_block(height, tile.rows), _block(width, tile.rows), tile.inner, 4, tile.stages)
