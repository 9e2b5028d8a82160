"""The passes around the experts' matmuls: their tables, the gating, its backward, and the sum over a token's experts.

The last three compute in fp32 and round once. The gating's backward also gives the router its gradient, as the dot
product of the gating's output with that output's gradient before the router's weight. So no expert's output is ever
kept. Every tensor is contiguous.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels.launch import launch
from logitless.kernels.layers.experts_types import TILE_ROWS, Gate, Routing
from logitless.kernels.layers.glu import share_and_slope

GATE_ROWS, GATE_COLUMNS, COMBINE_COLUMNS = 4, 256, 1024
INDEX_ROWS = 1024


@triton.jit
def _count_below(ranked_ptr, bounds, height):
    """Search the sorted keys for each bound, by halving."""
    below, step = tl.zeros_like(bounds), 1
    while 2 * step <= height:
        step *= 2
    while step > 0:
        inside = below + step <= height
        below += tl.where(inside & (tl.load(ranked_ptr + below + step - 1, inside, 0) < bounds), step, 0)
        step //= 2
    return below


@triton.jit(do_not_specialize=["height", "experts"])
def _index(
    ranked_ptr, slots_ptr, rows_ptr, starts_ptr, tokens_ptr, tiles_ptr, height, experts,
    TOP_K: tl.constexpr, EXPERTS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    slots = tl.load(slots_ptr + rows, rows < height, 0)
    tl.store(rows_ptr + slots, rows, rows < height)
    tl.store(tokens_ptr + rows, slots.to(tl.int32) // TOP_K, rows < height)
    if tl.program_id(0) == 0:
        each = tl.arange(0, EXPERTS)
        starts, ends = _count_below(ranked_ptr, each, height), _count_below(ranked_ptr, each + 1, height)
        tl.store(starts_ptr + each, starts, each <= experts)
        counts = tl.where(each < experts, tl.cdiv(ends - starts, TILE), 0)
        entries = tiles_ptr + 1 + 3 * (tl.cumsum(counts, 0) - counts)
        tl.store(tiles_ptr, tl.sum(counts))
        for tile in range(0, tl.max(counts)):
            tl.store(entries + 3 * tile, each, tile < counts)
            tl.store(entries + 3 * tile + 1, starts + tile * TILE, tile < counts)
            tl.store(entries + 3 * tile + 2, ends, tile < counts)


@triton.jit
def _tile(first, live, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return columns, live[:, None] & (columns < WIDTH)


@triton.jit
def _load_parts(row_ptrs, first, live, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    if LAYOUT == "interleaved":
        columns, inside = _tile(2 * first, live, 2 * WIDTH, 2 * COLUMNS)
        gate, up = tl.split(tl.reshape(tl.load(row_ptrs + columns, inside, 0.0), (live.shape[0], COLUMNS, 2)))
    else:
        columns, inside = _tile(first, live, WIDTH, COLUMNS)
        gate = tl.load(row_ptrs + columns, inside, 0.0)
        up = tl.load(row_ptrs + WIDTH + columns, inside, 0.0) if LAYOUT == "halves" else tl.full(gate.shape, 1, tl.int8)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_parts(row_ptrs, gate, up, first, live, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    if LAYOUT == "interleaved":
        columns, inside = _tile(2 * first, live, 2 * WIDTH, 2 * COLUMNS)
        tl.store(row_ptrs + columns, tl.reshape(tl.join(gate, up), (live.shape[0], 2 * COLUMNS)), inside)
    else:
        columns, inside = _tile(first, live, WIDTH, COLUMNS)
        tl.store(row_ptrs + columns, gate, inside)
        if LAYOUT == "halves":
            tl.store(row_ptrs + WIDTH + columns, up, inside)


@triton.jit
def _gated(gate, up, limit, alpha, offset, ACTIVATION: tl.constexpr, STORED: tl.constexpr):
    """Return the output, and its derivatives by gate and by up. A NaN passes through the clamps, as in torch."""
    if limit is not None:
        is_high, is_far = gate > limit, tl.abs(up) > limit
        gate, up = tl.where(is_high, limit, gate), tl.where(is_far, tl.where(up > 0, limit, -limit), up)
    if ACTIVATION == "relu2":
        share, slope = tl.where(gate < 0, 0.0, gate), tl.where(gate < 0, 0.0, 1.0)
    else:
        share, slope = share_and_slope(gate * alpha, ACTIVATION, STORED)
    by_gate, by_up = (up + offset) * (share + gate * alpha * slope), gate * share
    out = by_up * (up + offset)
    if limit is not None:
        by_gate, by_up = tl.where(is_high, 0.0, by_gate), tl.where(is_far, 0.0, by_up)
    return out, by_gate, by_up


@triton.jit
def _is_routed(rows, starts_ptr, experts):
    return rows < tl.load(starts_ptr + experts)


@triton.jit(do_not_specialize=["experts"])
def _gate(
    out_ptr, z_ptr, starts_ptr, experts, limit, alpha, offset, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = _is_routed(rows, starts_ptr, experts)
    for first in range(0, WIDTH, COLUMNS):
        gate, up = _load_parts(z_ptr + rows[:, None] * STRIDE, first, live, WIDTH, LAYOUT, COLUMNS)
        out, _, _ = _gated(gate, up, limit, alpha, offset, ACTIVATION, z_ptr.dtype.element_ty)
        columns, inside = _tile(first, live, WIDTH, COLUMNS)
        tl.store(out_ptr + rows[:, None] * WIDTH + columns, out, inside)


@triton.jit(do_not_specialize=["height", "experts"])
def _gate_backward(
    dout_ptr, z_ptr, dz_ptr, weights_ptr, dweights_ptr, extra_ptr, slots_ptr, height, KEEP: tl.constexpr,
    starts_ptr, experts, limit, alpha, offset, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, slots = _is_routed(rows, starts_ptr, experts), tl.load(slots_ptr + rows, rows < height, 0)
    weight = tl.load(weights_ptr + slots, live, 0.0).to(tl.float32)[:, None]
    dots = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        gate, up = _load_parts(z_ptr + rows[:, None] * STRIDE, first, live, WIDTH, LAYOUT, COLUMNS)
        columns, inside = _tile(first, live, WIDTH, COLUMNS)
        dout = tl.load(dout_ptr + rows[:, None] * WIDTH + columns, inside, 0.0).to(tl.float32)
        out, by_gate, by_up = _gated(gate, up, limit, alpha, offset, ACTIVATION, z_ptr.dtype.element_ty)
        dots += dout * out
        dout *= weight
        tl.debug_barrier()  # A result may take the place of an input that another thread reads.
        dz_ptrs = dz_ptr + rows[:, None] * STRIDE
        _store_parts(dz_ptrs, dout * by_gate, dout * by_up, first, live, WIDTH, LAYOUT, COLUMNS)
        if KEEP:
            tl.store(dout_ptr + rows[:, None] * WIDTH + columns, out * weight, inside)
    dweight = tl.sum(dots, 1)
    if extra_ptr is not None:
        dweight += tl.load(extra_ptr + rows, live, 0.0)
    tl.store(dweights_ptr + slots, dweight, rows < height)


@triton.jit(do_not_specialize=["experts"])
def _combine(
    out_ptr, y_ptr, weights_ptr, rows_ptr, starts_ptr, experts, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    pieces = tl.cdiv(WIDTH, COLUMNS)
    token, columns = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * COLUMNS
    columns += tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = tl.load(rows_ptr + token * TOP_K + choice).to(tl.int64)
        live = _is_routed(row, starts_ptr, experts)
        y = tl.load(y_ptr + row * WIDTH + columns, columns < tl.where(live, WIDTH, 0), 0.0).to(tl.float32)
        if weights_ptr is not None:
            y *= tl.load(weights_ptr + token * TOP_K + choice, live, 0.0).to(tl.float32)
        total += y
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)


def index(ranked: Tensor, slots: Tensor, top_k: int, experts: int) -> Routing:
    """Complete a routing from the slots in their sorted order, and each one's expert in `ranked`."""
    height, new = len(slots), functools.partial(slots.new_empty, dtype=torch.int32)
    tables = new((height // top_k, top_k)), new(experts + 1), new(height), new(1 + 3 * (height // TILE_ROWS + experts))
    sizes = height, experts, top_k, 1 << experts.bit_length(), TILE_ROWS, INDEX_ROWS
    launch(_index, -(-height // INDEX_ROWS), ranked, slots, *tables, *sizes)
    return Routing(slots, *tables)


def _gating(z: Tensor, routing: Routing, gate: Gate) -> tuple[Any, ...]:
    """Return the last arguments of both gating kernels."""
    layout = "single" if gate.parts == 1 else "interleaved" if gate.interleaved else "halves"
    formula = gate.limit, gate.alpha, gate.offset, gate.activation, layout
    sizes = z.shape[1] // gate.parts, z.shape[1], GATE_ROWS, GATE_COLUMNS
    return routing.starts, len(routing.starts) - 1, *formula, *sizes


def forward(out: Tensor, z: Tensor, routing: Routing, gate: Gate) -> None:
    """Fill `out` `[rows, width]` from `z`, which packs gate and up."""
    launch(_gate, -(-len(z) // GATE_ROWS), out, z, *_gating(z, routing, gate))


def backward(
    dout: Tensor,
    z: Tensor,
    dz: Tensor,
    weights: Tensor,
    dweights: Tensor,
    extra: Tensor | None,
    routing: Routing,
    gate: Gate,
    keep_output: bool,
) -> None:
    """Fill `dz`, which may be `z`, and `dweights` `[tokens, top_k]`, to which each row's `extra` is added.

    `dout` is without the router's `weights`. With `keep_output`, the gating's output times those takes its place.
    """
    tensors = dout, z, dz, weights, dweights, extra, routing.slots
    launch(_gate_backward, -(-len(z) // GATE_ROWS), *tensors, len(z), keep_output, *_gating(z, routing, gate))


def combine(out: Tensor, y: Tensor, weights: Tensor | None, routing: Routing) -> None:
    """Fill `out` `[tokens, width]` with the sum of each token's rows of `y`, times their `weights` if given."""
    (tokens, top_k), width = routing.rows.shape, y.shape[1]
    launch(
        _combine, tokens * -(-width // COMBINE_COLUMNS), out, y, weights, routing.rows, routing.starts,
        len(routing.starts) - 1, width, top_k, COMBINE_COLUMNS,
    )  # fmt: skip
