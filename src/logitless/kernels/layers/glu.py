"""`activation(gate) * up`, in fp32. The activation is rounded to the inputs' dtype, as in eager torch.

The forward reads gate and up and writes the output. The backward reads those two and the output's gradient, and
writes two gradients and, if asked, the output again. Each input can come with a LoRA update, which is added as it
is read. A tensor is contiguous, or a matrix whose rows are, so the halves of a packed one need no copy.

LoRA's thin matmuls read the results unrounded. So for FP8 matmuls these kernels leave the rows' scales, and the one
that does those thin matmuls rounds.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.launch import launch
from logitless.kernels.layers.lora import lora_matmul, prefetch, tile_indices, with_lora
from logitless.kernels.layers.rounding import raise_scales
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
def share_and_slope(gate, ACTIVATION: tl.constexpr, STORED: tl.constexpr):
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
def _with_lora_fp32(base, prefetched, xa_ptr, b_ptr, scale, where, RANK: tl.constexpr, BY_RANK: tl.constexpr):
    """Add the update in fp32: the backward has no bits of eager torch's to match."""
    total = base.to(tl.float32)
    if RANK > 0:
        total += scale * lora_matmul(prefetched, xa_ptr, b_ptr, where, RANK, BY_RANK)
    return total


@triton.jit(do_not_specialize=["height"])
def _glu(
    gate_ptr, gate_xa_ptr, gate_b_ptr, gate_scale, GATE_RANK: tl.constexpr,
    up_ptr, up_xa_ptr, up_b_ptr, up_scale, UP_RANK: tl.constexpr,
    out_ptr, scales_ptr, gate_stride, up_stride, height, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = tile_indices(height, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    where = rows, columns, height, width
    gate_pre = prefetch(gate_xa_ptr, gate_b_ptr, where, GATE_RANK, False)
    up_pre = prefetch(up_xa_ptr, up_b_ptr, where, UP_RANK, False)
    gate = with_lora(gate, gate_pre, gate_xa_ptr, gate_b_ptr, gate_scale, where, GATE_RANK, False)
    up = with_lora(up, up_pre, up_xa_ptr, up_b_ptr, up_scale, where, UP_RANK, False)
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    share, _ = share_and_slope(gate, ACTIVATION, gate_ptr.dtype.element_ty)
    out = (gate * share).to(out_ptr.dtype.element_ty).to(tl.float32) * up
    tl.store(out_ptr + rows * width + columns, out, inside)
    if scales_ptr is not None:
        raise_scales(scales_ptr, tl.abs(out), rows, inside, height)


@triton.jit(do_not_specialize=["height"])
def _glu_backward(
    gate_ptr, gate_xa_ptr, gate_b_ptr, gate_scale, GATE_RANK: tl.constexpr,
    up_ptr, up_xa_ptr, up_b_ptr, up_scale, UP_RANK: tl.constexpr,
    dout_ptr, dout_xa_ptr, dout_b_ptr, dout_scale, DOUT_RANK: tl.constexpr,
    dgate_ptr, dup_ptr, out_ptr, d_scales_ptr, scales_ptr, gate_stride, up_stride, d_stride, height, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = tile_indices(height, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    dout = tl.load(dout_ptr + rows * width + columns, inside)
    where = rows, columns, height, width
    gate_pre = prefetch(gate_xa_ptr, gate_b_ptr, where, GATE_RANK, False)
    up_pre = prefetch(up_xa_ptr, up_b_ptr, where, UP_RANK, False)
    dout_pre = prefetch(dout_xa_ptr, dout_b_ptr, where, DOUT_RANK, True)
    gate = _with_lora_fp32(gate, gate_pre, gate_xa_ptr, gate_b_ptr, gate_scale, where, GATE_RANK, False)
    up = _with_lora_fp32(up, up_pre, up_xa_ptr, up_b_ptr, up_scale, where, UP_RANK, False)
    dout = _with_lora_fp32(dout, dout_pre, dout_xa_ptr, dout_b_ptr, dout_scale, where, DOUT_RANK, True)
    share, slope = share_and_slope(gate, ACTIVATION, gate_ptr.dtype.element_ty)
    tl.debug_barrier()  # A result may take the place of an input that it does not depend on.
    dgate, dup, out = dout * up * (share + gate * slope), dout * (gate * share), up * (gate * share)
    tl.store(dgate_ptr + rows * d_stride + columns, dgate, inside)
    tl.store(dup_ptr + rows * d_stride + columns, dup, inside)
    if out_ptr is not None:
        tl.store(out_ptr + rows * width + columns, out, inside)
    if d_scales_ptr is not None:
        raise_scales(d_scales_ptr, tl.maximum(tl.abs(dgate), tl.abs(dup)), rows, inside, height)
    if scales_ptr is not None:
        raise_scales(scales_ptr, tl.abs(out), rows, inside, height)


def _arguments(each: LoraOutput, by_rank: bool = False) -> tuple[Any, ...]:
    base, xa, lora_b, scale = each
    if xa is None or lora_b is None:
        return base, None, None, None, 0
    return base, xa.contiguous(), (lora_b.T if by_rank else lora_b).contiguous(), float(scale), lora_b.shape[1]


def row_stride(x: Tensor) -> int:
    return x.shape[-1] if x.is_contiguous() else x.stride(0)


def _extent(like: Tensor, activation: str, tile: tiles.MatrixTile) -> tuple[int, tuple[Any, ...]]:
    """Return the number of programs, and the kernels' last arguments."""
    width = like.shape[-1]
    height = like.numel() // width
    return tile.programs(height, width), (height, width, activation, tile.rows, tile.columns)


def forward(gate: LoraOutput, up: LoraOutput, out: Tensor, activation: str, scales: Tensor | None = None) -> None:
    """Fills `out`, which is contiguous, and any `scales`, which start at 0, with its rows' FP8 scales."""
    is_plain = gate.lora_b is None and up.lora_b is None
    tile = tiles.GLU if is_plain else tiles.GLU_LORA
    (programs, extent), strides = _extent(out, activation, tile), (row_stride(gate.base), row_stride(up.base))
    inputs = *_arguments(gate), *_arguments(up)
    launch(_glu, programs, *inputs, out, scales, *strides, *extent, warps=tile.warps, fuse=is_plain)


def backward(
    gate: LoraOutput, up: LoraOutput, dout: LoraOutput, dgate: Tensor, dup: Tensor, out: Tensor | None, activation: str,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:  # fmt: skip
    """Fills `dgate` and `dup`, which have the same strides. `dout` and `out` are contiguous. Any may be an input.

    `scales` start at 0, and get the FP8 scales of both gradients side by side, and those of `out`.
    """
    tile = tiles.GLU if gate.lora_b is None and up.lora_b is None and dout.lora_b is None else tiles.GLU_LORA_BACKWARD
    # In dout the next layer's lora_a plays lora_b's part, and it is stored as [rank, width].
    inputs = *_arguments(gate), *_arguments(up), *_arguments(dout, by_rank=True)
    strides = row_stride(gate.base), row_stride(up.base), row_stride(dgate)
    programs, extent = _extent(dgate, activation, tile)
    launch(_glu_backward, programs, *inputs, dgate, dup, out, *scales, *strides, *extent, warps=tile.warps)
