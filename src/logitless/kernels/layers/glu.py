"""`activation(gate) * up`, in fp32. The activation is rounded to the inputs' dtype, as in eager torch.

The forward reads gate and up and writes the product. The backward reads those two and the product's gradient, and
writes two gradients and, if asked, the product again. Each input can come with a low-rank update, which is added as it
is read. A tensor is contiguous, or a matrix whose rows are, so the halves of a packed one need no copy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.lora import fetch, place, product, updated
from logitless.kernels.layers.types import LoraOutput
from logitless.kernels.math import exp


@triton.jit
def _sigmoid(x, STORED: tl.constexpr):
    if STORED.primitive_bitwidth == 16:
        # Squared, this is a reciprocal without a division's range checks, but two bits short of fp32.
        root = tl.rsqrt(1.0 + exp(-x))
        share = root * root
    else:
        share = tl.sigmoid(x)
    return share


@triton.jit
def _share_and_slope(gate, ACTIVATION: tl.constexpr, STORED: tl.constexpr):
    """Each activation is `gate * share(gate)`. Returns the share and its derivative."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), which loses no digits where it is small.
        share = _sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate), STORED)
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        share = _sigmoid(gate, STORED)
        slope = share * (1 - share)
    return share, slope


@triton.jit
def _sum(base, first, down_ptr, up_ptr, scale, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """In fp32: the backward has no bits of eager torch's to match."""
    total = base.to(tl.float32)
    if RANK > 0:
        total += scale * product(first, down_ptr, up_ptr, where, RANK, BY_RANK)
    return total


@triton.jit(do_not_specialize=["height"])
def _gated(
    gate_ptr, gate_down_ptr, gate_up_ptr, gate_scale, GATE_RANK: tl.constexpr,
    up_ptr, up_down_ptr, up_up_ptr, up_scale, UP_RANK: tl.constexpr,
    out_ptr, gate_stride, up_stride, height, width, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = place(height, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    where = rows, columns, height, width
    gate_first = fetch(gate_down_ptr, gate_up_ptr, where, GATE_RANK, False)
    up_first = fetch(up_down_ptr, up_up_ptr, where, UP_RANK, False)
    gate = updated(gate, gate_first, gate_down_ptr, gate_up_ptr, gate_scale, where, GATE_RANK, False)
    up = updated(up, up_first, up_down_ptr, up_up_ptr, up_scale, where, UP_RANK, False)
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    share, _ = _share_and_slope(gate, ACTIVATION, gate_ptr.dtype.element_ty)
    activated = (gate * share).to(out_ptr.dtype.element_ty).to(tl.float32)
    tl.store(out_ptr + rows * width + columns, activated * up, inside)


@triton.jit(do_not_specialize=["height"])
def _gated_backward(
    gate_ptr, gate_down_ptr, gate_up_ptr, gate_scale, GATE_RANK: tl.constexpr,
    up_ptr, up_down_ptr, up_up_ptr, up_scale, UP_RANK: tl.constexpr,
    dout_ptr, dout_down_ptr, dout_up_ptr, dout_scale, DOUT_RANK: tl.constexpr,
    dgate_ptr, dup_ptr, out_ptr, gate_stride, up_stride, d_stride, height, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = place(height, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    dout = tl.load(dout_ptr + rows * width + columns, inside)
    where = rows, columns, height, width
    gate_first = fetch(gate_down_ptr, gate_up_ptr, where, GATE_RANK, False)
    up_first = fetch(up_down_ptr, up_up_ptr, where, UP_RANK, False)
    dout_first = fetch(dout_down_ptr, dout_up_ptr, where, DOUT_RANK, True)
    gate = _sum(gate, gate_first, gate_down_ptr, gate_up_ptr, gate_scale, where, GATE_RANK, False)
    up = _sum(up, up_first, up_down_ptr, up_up_ptr, up_scale, where, UP_RANK, False)
    dout = _sum(dout, dout_first, dout_down_ptr, dout_up_ptr, dout_scale, where, DOUT_RANK, True)
    share, slope = _share_and_slope(gate, ACTIVATION, gate_ptr.dtype.element_ty)
    tl.debug_barrier()  # A result may take the place of an input that it does not depend on.
    tl.store(dgate_ptr + rows * d_stride + columns, dout * up * (share + gate * slope), inside)
    tl.store(dup_ptr + rows * d_stride + columns, dout * (gate * share), inside)
    if out_ptr is not None:
        tl.store(out_ptr + rows * width + columns, up * (gate * share), inside)


def _arguments(each: LoraOutput, by_rank: bool = False) -> tuple[Any, ...]:
    base, down, up, scale = each
    if down is None or up is None:
        return base, None, None, None, 0
    return base, down.contiguous(), (up.T if by_rank else up).contiguous(), float(scale), up.shape[1]


def _row_stride(x: Tensor) -> int:
    return x.shape[-1] if x.is_contiguous() else x.stride(0)


def _extent(like: Tensor, activation: str, tile: tiles.MatrixTile) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and the kernels' last arguments."""
    width = like.shape[-1]
    height = like.numel() // width
    return tile.programs(height, width), (height, width, activation, tile.rows, tile.columns)


def forward(gate: LoraOutput, up: LoraOutput, out: Tensor, activation: str) -> None:
    """Fills `out`, which is contiguous."""
    is_plain = gate.lora_b is None and up.lora_b is None
    tile = tiles.GATED if is_plain else tiles.GATED_LOW_RANK
    (programs, extent), strides = _extent(out, activation, tile), (_row_stride(gate.base), _row_stride(up.base))
    launch(
        _gated, programs, *_arguments(gate), *_arguments(up), out, *strides, *extent, warps=tile.warps, fuse=is_plain
    )


def backward(
    gate: LoraOutput, up: LoraOutput, dout: LoraOutput, dgate: Tensor, dup: Tensor, out: Tensor | None, activation: str
) -> None:
    """Fills `dgate` and `dup`, which have the same strides. `dout` and `out` are contiguous. Any may be an input."""
    tile = (
        tiles.GATED
        if gate.lora_b is None and up.lora_b is None and dout.lora_b is None
        else tiles.GATED_LOW_RANK_BACKWARD
    )
    # What widens a gradient is LoRA's first factor, which is stored by rank.
    sums = *_arguments(gate), *_arguments(up), *_arguments(dout, by_rank=True)
    strides = _row_stride(gate.base), _row_stride(up.base), _row_stride(dgate)
    programs, extent = _extent(dgate, activation, tile)
    launch(_gated_backward, programs, *sums, dgate, dup, out, *strides, *extent, warps=tile.warps)
