"""`base + (down @ up) * scale` for a small inner size. Each step is rounded where eager torch rounds it.

It reads base and writes the sum. The library's `addmm` would first copy base, and so move twice the bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.logits import UNFUSED

ROWS, COLUMNS, DEPTH = tl.constexpr(32), tl.constexpr(128), tl.constexpr(16)


@triton.jit(do_not_specialize=["height"])
def _add_low_rank(base_ptr, down_ptr, up_ptr, out_ptr, height, width, scale, RANK: tl.constexpr):
    across = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < height) & (columns < width)
    base = tl.load(base_ptr + at, inside)
    update = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, RANK, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        down = tl.load(down_ptr + rows * RANK + steps[None, :], (rows < height) & (steps[None, :] < RANK), 0.0)
        up_at = steps[:, None].to(tl.int64) * width + columns
        up = tl.load(up_ptr + up_at, (steps[:, None] < RANK) & (columns < width), 0.0)
        update = tl.dot(down, up, update, input_precision="ieee")
    update = (update.to(up_ptr.dtype.element_ty).to(tl.float32) * scale).to(up_ptr.dtype.element_ty)
    tl.store(out_ptr + at, base.to(tl.float32) + update.to(tl.float32), inside)


def add(base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    base, (rank, width) = base.contiguous(), up.shape
    height, out = base.numel() // width, torch.empty_like(base)
    programs = -(-height // ROWS.value) * -(-width // COLUMNS.value)
    with hardware.launching_on(base.device):
        _add_low_rank[(programs,)](base, down.contiguous(), up.contiguous(), out, height, width, scale, rank, **UNFUSED)
    return out
