"""`base + (down @ up) * scale` for a small inner size. Each step is rounded where eager torch rounds it.

It reads base and writes the sum. The library's `addmm` would first copy base, and so move twice the bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware, tiles
from logitless.kernels.logits import UNFUSED

DEPTH = tl.constexpr(16)


@triton.jit
def place(height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, and which of their entries exist."""
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < height) & (columns < width)


@triton.jit
def updated(base, factors, rows, columns, height, width, RANK: tl.constexpr, TRANSPOSED: tl.constexpr):
    """A tile of the sum, in base's dtype. `factors` are down, up and the scale, and `TRANSPOSED` is up's layout."""
    if RANK > 0:
        down_ptr, up_ptr, scale = factors
        update = tl.zeros(base.shape, tl.float32)
        for start in range(0, RANK, DEPTH):
            steps = start + tl.arange(0, DEPTH)
            down = tl.load(down_ptr + rows * RANK + steps[None, :], (rows < height) & (steps[None, :] < RANK), 0.0)
            up_at = columns * RANK + steps[:, None] if TRANSPOSED else steps[:, None].to(tl.int64) * width + columns
            up = tl.load(up_ptr + up_at, (steps[:, None] < RANK) & (columns < width), 0.0)
            update = tl.dot(down, up, update, input_precision="ieee")
        update = (update.to(up_ptr.dtype.element_ty).to(tl.float32) * scale).to(up_ptr.dtype.element_ty)
        base = (base.to(tl.float32) + update.to(tl.float32)).to(base.dtype)
    return base


@triton.jit(do_not_specialize=["height"])
def _add_low_rank(
    base_ptr, factors, out_ptr, height, width,
    RANK: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = place(height, width, ROWS, COLUMNS)
    base = tl.load(base_ptr + rows * width + columns, inside)
    total = updated(base, factors, rows, columns, height, width, RANK, TRANSPOSED)
    tl.store(out_ptr + rows * width + columns, total, inside)


def add(base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    base, (rank, width), tile = base.contiguous(), up.shape, tiles.LOW_RANK
    height, out, transposed = base.numel() // width, torch.empty_like(base), up.stride() == (1, rank)
    factors = down.contiguous(), up if transposed else up.contiguous(), scale
    with hardware.launching_on(base.device):
        _add_low_rank[(tile.programs(height, width),)](
            base, factors, out, height, width, rank, transposed, *tile[:2], num_warps=tile.warps, **UNFUSED
        )
    return out
