"""SwiGLU and GeGLU: `activation(gate) * up`, saving only gate and up for the backward pass."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.ops import checks
from logitless.ops.layer_route import has_kernels, is_traced, wide

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up` in one pass, rounded as in eager torch. Without `up`, `gate` is packed: gate, then up."""
    _check(gate, up)
    return gated(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """As `swiglu`, with `gelu(gate, approximate)`."""
    _check(gate, up)
    if approximate not in ("tanh", "none"):
        raise ValueError(f"approximate must be 'tanh' or 'none', got {approximate!r}")
    return gated(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def _check(gate: Tensor, up: Tensor | None) -> None:
    checks.check_channels("gate", gate)
    if up is not None:
        checks.check_twin("up", up, "gate", gate)
    elif gate.shape[-1] % 2:
        raise ValueError(f"a packed gate and up need an even last dimension, got shape {list(gate.shape)}")


def gated(gate: Tensor, up: Tensor | None, activation: str, private: bool = False) -> Tensor:
    """`swiglu` or `geglu` without the checks.

    `private` promises that nothing else will hold the result's gradient, so that the gate's can take its memory.
    """
    return formula(gate, up, activation) if is_traced() else _Gated.apply(gate, up, activation, private)


def formula(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    gate, up = _halves(gate, up)
    return ACTIVATIONS[activation](gate) * up


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    return gate.chunk(2, -1) if up is None else (gate, up)


def _slope(gate: Tensor, activation: str) -> Tensor:
    if activation == "gelu":
        return torch.special.ndtr(gate) + gate * torch.exp(-0.5 * gate * gate) / math.sqrt(2 * math.pi)
    # The other two are `gate * sigmoid(a * gate + b * gate**3)`.
    a, b = (1.0, 0.0) if activation == "silu" else (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
    cubic = b * gate * gate if b else 0.0
    inner = gate * (a + cubic)
    return torch.sigmoid(inner) * (1 + gate * torch.sigmoid(-inner) * (a + 3 * cubic))


def _gradients(gate: Tensor, up: Tensor | None, dout: Tensor, activation: str) -> tuple[Tensor, Tensor | None]:
    first, second = map(wide, _halves(gate, up))
    dgate, dup = dout * second * _slope(first, activation), dout * ACTIVATIONS[activation](first)
    return (torch.cat([dgate, dup], -1), None) if up is None else (dgate, dup)


def _matrices(gate: Tensor, up: Tensor | None) -> list[Tensor]:
    """Views with one contiguous row for each token, or copies where the strides allow no such view."""
    rows = [half.reshape(-1, half.shape[-1]) for half in _halves(gate, up)]
    return [each if each.stride(1) == 1 else each.contiguous() for each in rows]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str, private: bool) -> Tensor:
        ctx.activation, ctx.private = activation, private
        ctx.save_for_backward(gate, up)
        if not has_kernels(gate, up):
            return formula(gate, up, activation)
        from logitless.kernels import gated as kernel

        first, second = _matrices(gate, up)
        out = gate.new_empty((*gate.shape[:-1], first.shape[1]))
        kernel.forward(first, second, out, activation)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        if not has_kernels(gate, up, dout):
            return *_gradients(gate, up, dout, ctx.activation), None, None
        from logitless.kernels import gated as kernel

        dout, dup = dout.contiguous(), None if up is None else up.new_empty(up.shape)
        dgate = dout if ctx.private and up is not None else gate.new_empty(gate.shape)
        (first, second), (dfirst, dsecond) = _matrices(gate, up), _matrices(dgate, dup)
        kernel.backward(first, second, dout, dfirst, dsecond, ctx.activation)
        return dgate, dup, None, None
