"""`activation(gate) * up`, in fp32. The activation is rounded to the inputs' dtype, as in eager torch.

The forward reads gate and up and writes the product. The backward reads those two and the product's gradient, and
writes two gradients. Every tensor is a matrix whose rows are contiguous, so the halves of a packed one need no copy.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitless.kernels import hardware

BLOCK = tl.constexpr(1024)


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
def _place(width):
    across = tl.cdiv(width, BLOCK)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // across).to(tl.int64), columns, columns < width


@triton.jit
def _gated(gate_ptr, up_ptr, out_ptr, gate_stride, up_stride, width, ACTIVATION: tl.constexpr):
    row, columns, inside = _place(width)
    gate = tl.load(gate_ptr + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, inside).to(tl.float32)
    share, _ = _share_and_slope(gate, ACTIVATION)
    activated = (gate * share).to(out_ptr.dtype.element_ty).to(tl.float32)
    tl.store(out_ptr + row * width + columns, activated * up, inside)


@triton.jit
def _gated_backward(
    gate_ptr, up_ptr, dout_ptr, dgate_ptr, dup_ptr, gate_stride, up_stride, d_stride, width, ACTIVATION: tl.constexpr
):
    row, columns, inside = _place(width)
    gate = tl.load(gate_ptr + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, inside).to(tl.float32)
    dout = tl.load(dout_ptr + row * width + columns, inside).to(tl.float32)
    share, slope = _share_and_slope(gate, ACTIVATION)
    tl.store(dgate_ptr + row * d_stride + columns, dout * up * (share + gate * slope), inside)
    tl.store(dup_ptr + row * d_stride + columns, dout * gate * share, inside)


def _programs(gate: Tensor) -> int:
    return gate.shape[0] * -(-gate.shape[1] // BLOCK.value)


def forward(gate: Tensor, up: Tensor, out: Tensor, activation: str) -> None:
    """Fills `out`, which is contiguous."""
    with hardware.launching_on(gate.device):
        _gated[(_programs(gate),)](gate, up, out, gate.stride(0), up.stride(0), gate.shape[1], activation)


def backward(gate: Tensor, up: Tensor, dout: Tensor, dgate: Tensor, dup: Tensor, activation: str) -> None:
    """Fills `dgate` and `dup`, which have the same strides. `dout` is contiguous, and may be `dgate`."""
    strides = gate.stride(0), up.stride(0), dgate.stride(0)
    with hardware.launching_on(gate.device):
        _gated_backward[(_programs(gate),)](gate, up, dout, dgate, dup, *strides, gate.shape[1], activation)
