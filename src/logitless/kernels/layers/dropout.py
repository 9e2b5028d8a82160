"""LoRA's matmuls with A, with dropout on their input and no stored mask.

An entry is kept if `a[row] * c[column] + b[row]`, modulo 2**32, reaches a threshold. The three keys are hashes of
their index and a seed. That is the multiply-add-shift family: every row draws its own function from it, so rows are
independent, and a row's entries are uniform and independent in pairs whatever the columns' keys. It costs one
multiply-add for an entry in any layout of a tile, where Philox is cheap only if one thread holds neighbouring entries.

Each kernel reads x once. Sums are in fp32, and are scaled by 1 / (1 - p) before they are rounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.lora import tile_indices
from logitless.kernels.layers.partial_sums import finish, room_for, split
from logitless.kernels.layers.types import Dropout


@triton.jit
def _hash(indices, seed):
    """MurmurHash3's finaliser, in which each bit of the input flips each bit of the output half the time."""
    bits = indices.to(tl.uint32) + seed.to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _load_seed(seed_ptr):
    return tl.load(seed_ptr), tl.load(seed_ptr + 1), tl.load(seed_ptr + 2)


@triton.jit
def _is_kept(rows, columns, seed, threshold):
    draws = _hash(rows, seed[0]) * _hash(columns, seed[1]) + _hash(rows, seed[2])
    return draws.to(tl.int32, bitcast=True) >= threshold


@triton.jit(do_not_specialize=["threshold", "height"])
def _dropout(x_ptr, out_ptr, seed_ptr, threshold, scale, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, inside = tile_indices(height, width, ROWS, COLUMNS)
    x = tl.load(x_ptr + rows * width + columns, inside).to(tl.float32)
    is_kept = _is_kept(rows, columns, _load_seed(seed_ptr), threshold)
    tl.store(out_ptr + rows * width + columns, tl.where(is_kept, x * scale, 0.0), inside)


@triton.jit(do_not_specialize=["threshold", "height", "steps"])
def _dropout_matmul(
    x_ptr, a_ptr, xa_ptr, seed_ptr, threshold, scale, height, width, steps,
    RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program sums `steps` tiles along its rows, into its part of xa `[parts, height, RANK]`."""
    down = tl.cdiv(height, ROWS)
    part, rows = tl.program_id(0) // down, (tl.program_id(0) % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    seed, ranks, total = _load_seed(seed_ptr), tl.arange(0, RANKS), tl.zeros((ROWS, RANKS), tl.float32)
    for step in range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(width, COLUMNS))):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + rows * width + columns, (rows < height) & (columns < width), 0.0)
        a = tl.load(a_ptr + ranks[:, None] * width + columns, (ranks[:, None] < RANK) & (columns < width), 0.0)
        total = tl.dot(tl.where(_is_kept(rows, columns, seed, threshold), x, tl.zeros_like(x)), tl.trans(a), total)
    at = (part.to(tl.int64) * height + rows) * RANK + ranks[None, :]
    tl.store(xa_ptr + at, total * scale, (rows < height) & (ranks[None, :] < RANK))


@triton.jit(do_not_specialize=["threshold", "height", "steps"])
def _dropout_matmul_backward(
    dxa_ptr, a_ptr, x_ptr, da_ptr, dx_ptr, ADD: tl.constexpr, seed_ptr, threshold, scale, height, width, steps,
    RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes `steps` tiles down its columns: those of dx, and their part of dA `[parts, RANK, width]`."""
    across = tl.cdiv(width, COLUMNS)
    part, columns = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    seed, ranks, da = _load_seed(seed_ptr), tl.arange(0, RANKS), tl.zeros((RANKS, COLUMNS), tl.float32)
    a_at, in_a = ranks[:, None] * width + columns, (ranks[:, None] < RANK) & (columns < width)
    a = tl.load(a_ptr + a_at, in_a, 0.0)
    for step in range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(height, ROWS))):
        rows = (step * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * width + columns, (rows < height) & (columns < width)
        dxa = tl.load(dxa_ptr + rows * RANK + ranks[None, :], (rows < height) & (ranks[None, :] < RANK), 0.0)
        is_kept = _is_kept(rows, columns, seed, threshold)
        if da_ptr is not None:
            x = tl.load(x_ptr + at, inside, 0.0)
            da = tl.dot(tl.trans(dxa), tl.where(is_kept, x, tl.zeros_like(x)), da)
        if dx_ptr is not None:
            dx = tl.where(is_kept, tl.dot(dxa, a) * scale, 0.0)
            if ADD:
                dx += tl.load(dx_ptr + at, inside).to(tl.float32)
            tl.store(dx_ptr + at, dx, inside)
    if da_ptr is not None:
        tl.store(da_ptr + part.to(tl.int64) * RANK * width + a_at, da * scale, in_a)


def _mask_arguments(dropout: Dropout) -> tuple[Tensor, int, float]:
    return dropout.seed, int(dropout.p * 2**32) - 2**31, 1 / (1 - dropout.p)


def apply(x: Tensor, dropout: Dropout) -> Tensor:
    """Return `dropout(x)`, for a contiguous x."""
    out, width, tile = x.new_empty(x.shape), x.shape[-1], tiles.DROPOUT
    height = x.numel() // width
    extent = height, width, tile.rows, tile.columns
    launch(_dropout, tile.programs(height, width), x, out, *_mask_arguments(dropout), *extent, warps=tile.warps)
    return out


def matmul(x: Tensor, a: Tensor, dropout: Dropout) -> Tensor:
    """Return `dropout(x) @ a.T`, for contiguous 16-bit operands."""
    (rank, width), xa = a.shape, x.new_empty((*x.shape[:-1], a.shape[0]))
    height, (*shape, warps, per_multiprocessor) = x.numel() // width, tiles.dropout_tile(rank, backward=False)
    down = -(-height // shape[1])
    count, steps = split(x, down, -(-width // shape[2]), per_multiprocessor)
    parts, extent = room_for(count, xa), (height, width, steps, rank, *shape)
    launch(_dropout_matmul, count * down, x, a, parts, *_mask_arguments(dropout), *extent, warps=warps)
    finish(parts, xa)
    return xa


def matmul_backward(
    dxa: Tensor, a: Tensor, dropout: Dropout, x: Tensor | None, dx: Tensor | None, add: bool
) -> Tensor | None:
    """Return A's gradient if x is given, and write x's into `dx`, or `add` it, if that is. All are contiguous."""
    (rank, width), da = a.shape, None if x is None else a.new_empty(a.shape)
    height, (*shape, warps, per_multiprocessor) = dxa.shape[0], tiles.dropout_tile(rank, backward=True)
    across = -(-width // shape[2])
    count, steps = split(a, across, -(-height // shape[1]), per_multiprocessor)
    parts, extent = None if da is None else room_for(count, da), (height, width, steps, rank, *shape)
    operands = dxa, a, x, parts, dx, add
    launch(_dropout_matmul_backward, count * across, *operands, *_mask_arguments(dropout), *extent, warps=warps)
    if da is not None and parts is not None:
        finish(parts, da)
    return da
