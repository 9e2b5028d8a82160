"""`base + (xa @ lora_b.T) * scale` for a small rank. Each step is rounded where eager torch rounds it.

It reads base and writes the sum. The library's `addmm` would first copy base, and so move twice the bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch

RANK_STEP = tl.constexpr(16)


@triton.jit
def tile_indices(height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return this program's rows and columns, and which of their entries exist."""
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < height) & (columns < width)


@triton.jit
def _load_factors(xa_ptr, b_ptr, start, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    rows, columns, height, width = where
    steps = start + tl.arange(0, RANK_STEP)
    xa = tl.load(xa_ptr + rows * RANK + steps[None, :], (rows < height) & (steps[None, :] < RANK), 0.0)
    b_at = steps[:, None].to(tl.int64) * width + columns if BY_RANK else columns * RANK + steps[:, None]
    return xa, tl.load(b_ptr + b_at, (steps[:, None] < RANK) & (columns < width), 0.0)


@triton.jit
def prefetch(xa_ptr, b_ptr, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """Load the first operands of `lora_matmul`. No load is moved past a dot, so a kernel prefetches for all its dots.

    `BY_RANK` is lora_b's layout: `[rank, width]` in memory, rather than `[width, rank]`.
    """
    return _load_factors(xa_ptr, b_ptr, 0, where, RANK, BY_RANK) if RANK > 0 else 0


@triton.jit
def lora_matmul(prefetched, xa_ptr, b_ptr, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """Return a tile of `xa @ lora_b.T`."""
    update = tl.dot(prefetched[0], prefetched[1], input_precision="ieee")
    for start in range(RANK_STEP, RANK, RANK_STEP):
        xa, lora_b = _load_factors(xa_ptr, b_ptr, start, where, RANK, BY_RANK)
        update = tl.dot(xa, lora_b, update, input_precision="ieee")
    return update


@triton.jit
def with_lora(base, prefetched, xa_ptr, b_ptr, scale, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """Add the update to a tile of `base`, in its dtype."""
    if RANK > 0:
        update = lora_matmul(prefetched, xa_ptr, b_ptr, where, RANK, BY_RANK)
        update = (update.to(b_ptr.dtype.element_ty).to(tl.float32) * scale).to(b_ptr.dtype.element_ty)
        base = (base.to(tl.float32) + update.to(tl.float32)).to(base.dtype)
    return base


@triton.jit(do_not_specialize=["height"])
def _add_lora(
    base_ptr, xa_ptr, b_ptr, scale, out_ptr, height, width,
    RANK: tl.constexpr, BY_RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = tile_indices(height, width, ROWS, COLUMNS)
    base = tl.load(base_ptr + rows * width + columns, inside)
    where = rows, columns, height, width
    total = with_lora(base, prefetch(xa_ptr, b_ptr, where, RANK, BY_RANK), xa_ptr, b_ptr, scale, where, RANK, BY_RANK)
    tl.store(out_ptr + rows * width + columns, total, inside)


def add(base: Tensor, xa: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    base, (width, rank), tile = base.contiguous(), lora_b.shape, tiles.LORA
    height, out, by_rank = base.numel() // width, torch.empty_like(base), lora_b.stride() == (1, width)
    factors = xa.contiguous(), lora_b if by_rank else lora_b.contiguous(), float(scale)
    shape = height, width, rank, by_rank, tile.rows, tile.columns
    launch(_add_lora, tile.programs(height, width), base, *factors, out, *shape, warps=tile.warps, fuse=False)
    return out
