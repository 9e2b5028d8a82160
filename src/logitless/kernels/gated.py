"""`activation(gate) * up`, in fp32. The activation is rounded to the inputs' dtype, as in eager torch.

The forward reads gate and up and writes the product. The backward reads those two and the product's gradient, and
writes two gradients and, if asked, the product again. Each input can come with a low-rank update, which is added as it
is read. Every tensor is a matrix whose rows are contiguous, so the halves of a packed one need no copy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware, tiles
from logitless.kernels.logits import UNFUSED
from logitless.kernels.low_rank import place, updated
from logitless.kernels.sums import Sum


@triton.jit
def _share_and_slope(gate, ACTIVATION: tl.constexpr):
    """Each activation is `gate * share(gate)`. Returns the share and its derivative."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), which loses no digits where it is small.
        share = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        share = tl.sigmoid(gate)
        slope = share * (1 - share)
    return share, slope


@triton.jit
def _product(gate, share, up, out_ptr):
    return (gate * share).to(out_ptr.dtype.element_ty).to(tl.float32) * up


@triton.jit(do_not_specialize=["height"])
def _gated(
    gate_ptr, up_ptr, out_ptr, gate_factors, up_factors, gate_stride, up_stride, height, width,
    GATE_RANK: tl.constexpr, UP_RANK: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = place(height, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    gate = updated(gate, gate_factors, rows, columns, height, width, GATE_RANK, True).to(tl.float32)
    up = updated(up, up_factors, rows, columns, height, width, UP_RANK, True).to(tl.float32)
    share, _ = _share_and_slope(gate, ACTIVATION)
    tl.store(out_ptr + rows * width + columns, _product(gate, share, up, out_ptr), inside)


@triton.jit(do_not_specialize=["height"])
def _gated_backward(
    gate_ptr, up_ptr, dout_ptr, dgate_ptr, dup_ptr, out_ptr, gate_factors, up_factors, dout_factors,
    gate_stride, up_stride, d_stride, height, width,
    GATE_RANK: tl.constexpr, UP_RANK: tl.constexpr, DOUT_RANK: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = place(height, width, ROWS, COLUMNS)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside)
    up = tl.load(up_ptr + rows * up_stride + columns, inside)
    dout = tl.load(dout_ptr + rows * width + columns, inside)
    gate = updated(gate, gate_factors, rows, columns, height, width, GATE_RANK, True).to(tl.float32)
    up = updated(up, up_factors, rows, columns, height, width, UP_RANK, True).to(tl.float32)
    dout = updated(dout, dout_factors, rows, columns, height, width, DOUT_RANK, False).to(tl.float32)
    share, slope = _share_and_slope(gate, ACTIVATION)
    tl.debug_barrier()  # A result may take the place of an input that it does not depend on.
    tl.store(dgate_ptr + rows * d_stride + columns, dout * up * (share + gate * slope), inside)
    tl.store(dup_ptr + rows * d_stride + columns, dout * gate * share, inside)
    if out_ptr is not None:
        tl.store(out_ptr + rows * width + columns, _product(gate, share, up, out_ptr), inside)


def _factors(each: Sum, transposed: bool) -> Any:
    if each.down is None or each.up is None:
        return None
    return each.down.contiguous(), (each.up.T if transposed else each.up).contiguous(), each.scale


def _launch(kernel: Any, sums: tuple[Sum, ...], results: tuple[Any, ...], strides: list[int], activation: str) -> None:
    (height, width), ranks = sums[0].base.shape, [each.rank for each in sums]
    tile, options = (tiles.GATED_LOW_RANK, UNFUSED) if any(ranks) else (tiles.GATED, {})
    # LoRA stores the factor that widens a result as `[width, rank]`, and the one that widens a gradient the other way.
    factors = [_factors(each, transposed=index < 2) for index, each in enumerate(sums)]
    with hardware.launching_on(sums[0].base.device):
        kernel[(tile.programs(height, width),)](
            *(each.base for each in sums), *results, *factors, *strides, height, width, *ranks, activation, *tile[:2],
            num_warps=tile.warps, **options,
        )  # fmt: skip


def forward(gate: Sum, up: Sum, out: Tensor, activation: str) -> None:
    """Fills `out`, which is contiguous."""
    _launch(_gated, (gate, up), (out,), [gate.base.stride(0), up.base.stride(0)], activation)


def backward(gate: Sum, up: Sum, dout: Sum, dgate: Tensor, dup: Tensor, out: Tensor | None, activation: str) -> None:
    """Fills `dgate` and `dup`, which have the same strides. `dout` and `out` are contiguous. Any may be an input."""
    strides = [gate.base.stride(0), up.base.stride(0), dgate.stride(0)]
    _launch(_gated_backward, (gate, up, dout), (dgate, dup, out), strides, activation)
