"""`base + (down @ up.T) * scale` for a small inner size. Each step is rounded where eager torch rounds it.

It reads base and writes the sum. The library's `addmm` would first copy base, and so move twice the bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch

DEPTH = tl.constexpr(16)


@triton.jit
def place(height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, and which of their entries exist."""
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < height) & (columns < width)


@triton.jit
def _pieces(down_ptr, up_ptr, start, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    rows, columns, height, width = where
    steps = start + tl.arange(0, DEPTH)
    down = tl.load(down_ptr + rows * RANK + steps[None, :], (rows < height) & (steps[None, :] < RANK), 0.0)
    up_at = steps[:, None].to(tl.int64) * width + columns if BY_RANK else columns * RANK + steps[:, None]
    return down, tl.load(up_ptr + up_at, (steps[:, None] < RANK) & (columns < width), 0.0)


@triton.jit
def fetch(down_ptr, up_ptr, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """What `product` starts on. No load is moved past a product, so a kernel fetches for all its products first.

    `BY_RANK` is up's layout: `[rank, width]` in memory, rather than `[width, rank]`.
    """
    return _pieces(down_ptr, up_ptr, 0, where, RANK, BY_RANK) if RANK > 0 else 0


@triton.jit
def product(first, down_ptr, up_ptr, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """A tile of `down @ up.T`."""
    update = tl.dot(first[0], first[1], input_precision="ieee")
    for start in range(DEPTH, RANK, DEPTH):
        down, up = _pieces(down_ptr, up_ptr, start, where, RANK, BY_RANK)
        update = tl.dot(down, up, update, input_precision="ieee")
    return update


@triton.jit
def updated(base, first, down_ptr, up_ptr, scale, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """A tile of the sum, in base's dtype."""
    if RANK > 0:
        update = product(first, down_ptr, up_ptr, where, RANK, BY_RANK)
        update = (update.to(up_ptr.dtype.element_ty).to(tl.float32) * scale).to(up_ptr.dtype.element_ty)
        base = (base.to(tl.float32) + update.to(tl.float32)).to(base.dtype)
    return base


@triton.jit(do_not_specialize=["height"])
def _add_low_rank(
    base_ptr, down_ptr, up_ptr, scale, out_ptr, height, width,
    RANK: tl.constexpr, BY_RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = place(height, width, ROWS, COLUMNS)
    base = tl.load(base_ptr + rows * width + columns, inside)
    where = rows, columns, height, width
    total = updated(base, fetch(down_ptr, up_ptr, where, RANK, BY_RANK), down_ptr, up_ptr, scale, where, RANK, BY_RANK)
    tl.store(out_ptr + rows * width + columns, total, inside)


def add(base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    base, (width, rank), tile = base.contiguous(), up.shape, tiles.LOW_RANK
    height, out, by_rank = base.numel() // width, torch.empty_like(base), up.stride() == (1, width)
    factors = down.contiguous(), up if by_rank else up.contiguous(), float(scale)
    shape = height, width, rank, by_rank, tile.rows, tile.columns
    launch(_add_low_rank, tile.programs(height, width), base, *factors, out, *shape, warps=tile.warps, fuse=False)
    return out
