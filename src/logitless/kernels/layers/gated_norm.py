"""RMSNorm over each group of a row's channels, with a gate before it or after it, in fp32 and rounded once.

The forward reads x and the gate and writes y. The backward reads those two and dy, and writes their gradients. Each of
its programs stays in one group and keeps its own partial sum of dweight, so the result does not depend on timing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware, tiles
from logitless.kernels.launch import launch


@triton.jit
def _activated(gate, SILU: tl.constexpr):
    """Return the activation and its derivative."""
    share = tl.sigmoid(gate)
    slope = share * (1 - share)
    if SILU:
        share, slope = gate * share, share + gate * slope
    return share, slope


@triton.jit
def _group(weight_ptr, offset, SIZE: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr):
    steps = tl.arange(0, COLUMNS)[None, :]
    columns = tl.program_id(0) % GROUPS * SIZE + steps
    return columns, steps < SIZE, tl.load(weight_ptr + columns, steps < SIZE, 0.0).to(tl.float32) + offset


@triton.jit(do_not_specialize=["height"])
def _gated_norm(
    y_ptr, x_ptr, x_stride, gate_ptr, gate_stride, weight_ptr, height, eps, offset, GATE_FIRST: tl.constexpr,
    SILU: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns, in_group, scale = _group(weight_ptr, offset, SIZE, GROUPS, COLUMNS)
    rows = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (rows < height) & in_group
    x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
    factor, _ = _activated(tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32), SILU)
    measured = x * factor if GATE_FIRST else x
    inverse = tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / SIZE + eps)
    tl.store(y_ptr + rows * (GROUPS * SIZE) + columns, x * inverse * factor * scale, inside)


@triton.jit(do_not_specialize=["height"])
def _gated_norm_backward(
    dy_ptr, dx_ptr, dgate_ptr, partials_ptr,
    x_ptr, x_stride, gate_ptr, gate_stride, weight_ptr, height, eps, offset, GATE_FIRST: tl.constexpr,
    SILU: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns, in_group, scale = _group(weight_ptr, offset, SIZE, GROUPS, COLUMNS)
    partial = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(0) // GROUPS, tl.cdiv(height, ROWS), tl.num_programs(0) // GROUPS):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = rows * (GROUPS * SIZE) + columns, (rows < height) & in_group
        x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
        factor, slope = _activated(tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32), SILU)
        dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
        measured = x * factor if GATE_FIRST else x
        inverse = tl.where(rows < height, tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / SIZE + eps), 0.0)
        normed = measured * inverse
        dscaled = dy if GATE_FIRST else dy * factor
        along = dscaled * normed
        dmeasured = (dscaled * scale - normed * (tl.sum(along * scale, 1, keep_dims=True) / SIZE)) * inverse
        tl.store(dx_ptr + at, dmeasured * factor if GATE_FIRST else dmeasured, inside)
        tl.store(dgate_ptr + at, (dmeasured * x if GATE_FIRST else dy * normed * scale) * slope, inside)
        if partials_ptr is not None:
            partial += along
    if partials_ptr is not None:
        at = (tl.program_id(0) // GROUPS).to(tl.int64) * (GROUPS * SIZE) + columns
        tl.store(partials_ptr + at, tl.sum(partial, 0, keep_dims=True), in_group)


def _arguments(x: Tensor, gate: Tensor, weight: Tensor, form: tuple[Any, ...], size: int) -> tuple[Any, ...]:
    tile = tiles.norm_tile(size)
    return x, x.stride(0), gate, gate.stride(0), weight, len(x), *form, size, len(weight) // size, *tile[:2]


def forward(y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, form: tuple[Any, ...], size: int) -> None:
    """Fill `y`. x and gate are matrices with contiguous rows. `form` is eps, offset, GATE_FIRST and SILU."""
    tile = tiles.norm_tile(size)
    programs = -(-len(x) // tile.rows) * (len(weight) // size)
    launch(_gated_norm, programs, y, *_arguments(x, gate, weight, form, size), warps=tile.warps)


def backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, form: tuple[Any, ...], size: int, *, trains: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of x, of the gate and, if it `trains`, of the weight. `dy` is contiguous."""
    tile, groups = tiles.norm_tile(size), len(weight) // size
    most = -(-tile.per_multiprocessor * hardware.multiprocessors(x.device) // groups)
    programs = min(-(-len(x) // tile.rows), most)
    dx, dgate = x.new_empty(x.shape), gate.new_empty(x.shape)
    partials = x.new_empty((programs, len(weight)), dtype=torch.float32) if trains else None
    arguments = _arguments(x, gate, weight, form, size)
    launch(_gated_norm_backward, programs * groups, dy, dx, dgate, partials, *arguments, warps=tile.warps)
    return dx, dgate, None if partials is None else partials.sum(0).to(weight.dtype)
