"""SwiGLU and GeGLU: `activation(gate) * up`, saving only gate and up for the backward pass."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels import layers as kernels
from logitless.kernels.layers.types import LoraOutput
from logitless.ops import checks
from logitless.ops.backend import has_kernels, is_traced, upcast
from logitless.ops.layers.lora import total
from logitless.ops.matmul import as_matrix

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


def gated(gate: Tensor, up: Tensor | None, activation: str, owns_grad: bool = False) -> Tensor:
    """Compute `swiglu` or `geglu` without the checks.

    `owns_grad` promises that nothing else will hold the result's gradient, so that the gate's can take its memory.
    """
    return formula(gate, up, activation) if is_traced() else _Gated.apply(gate, up, activation, owns_grad)


def formula(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return ACTIVATIONS[activation](gate) * up


def product(inputs: Sequence[LoraOutput], activation: str, scales: Tensor | None = None) -> Tensor:
    """Gate inside a Function. `inputs` are gate and up `[..., width]`, or one that packs them.

    `scales`, here and in `gradients`, are zeros that the kernel turns into FP8 scales. They need a kernel to run.
    """
    if not _has_kernels(inputs):
        return formula(*_totals(inputs), activation)
    gate, up = gate_and_up(inputs)
    out = gate.base.new_empty((*inputs[0].base.shape[:-1], gate.base.shape[-1]))
    kernels.glu.forward(gate, up, out, activation, scales)
    return out


def gradients(
    inputs: Sequence[LoraOutput],
    dout: LoraOutput,
    activation: str,
    *,
    reuse_inputs: bool,
    reuse_dout: bool,
    recompute_output: bool = False,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
) -> tuple[list[Tensor], Tensor | None]:
    """Return each input's gradient and, with `recompute_output`, the product. `reuse_*` allow writing into those."""
    if not _has_kernels([*inputs, dout]):
        gate, up = _totals(inputs)
        out = formula(gate, up, activation) if recompute_output else None
        return _gradients(gate, up, total(dout), activation), out
    if not dout.base.is_contiguous():
        dout = dout._replace(base=dout.base.contiguous())
    bases = [each.base for each in inputs]
    if reuse_inputs and bases[0].is_contiguous() and bases[-1].is_contiguous():
        results = [each.detach() for each in bases]
        torch.autograd.graph.increment_version(results)  # Should any node still need them, it will raise.
    elif reuse_dout and not recompute_output and len(bases) == 2:
        results = [dout.base, torch.empty_like(dout.base)]
    else:
        results = [each.new_empty(each.shape) for each in bases]
    out = None if not recompute_output else dout.base if reuse_dout else torch.empty_like(dout.base)
    (first, second), (dgate, dup) = gate_and_up(inputs), results if len(results) == 2 else _halves(results[0])
    kernels.glu.backward(first, second, dout, dgate, dup, out, activation, scales)
    return results, out


def _has_kernels(inputs: Sequence[LoraOutput]) -> bool:
    """Look at the bases alone, since LoRA's factors come from where those do."""
    return has_kernels(*[each.base for each in inputs])


def _totals(inputs: Sequence[LoraOutput]) -> tuple[Tensor, Tensor | None]:
    return total(inputs[0]), total(inputs[1]) if len(inputs) == 2 else None


def _slope(gate: Tensor, activation: str) -> Tensor:
    if activation == "gelu":
        return torch.special.ndtr(gate) + gate * torch.exp(-0.5 * gate * gate) / math.sqrt(2 * math.pi)
    # The other two are `gate * sigmoid(a * gate + b * gate**3)`.
    a, b = (1.0, 0.0) if activation == "silu" else (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
    cubic = b * gate * gate if b else 0.0
    inner = gate * (a + cubic)
    return torch.sigmoid(inner) * (1 + gate * torch.sigmoid(-inner) * (a + 3 * cubic))


def _gradients(gate: Tensor, up: Tensor | None, dout: Tensor, activation: str) -> list[Tensor]:
    first, second = map(upcast, gate.chunk(2, -1) if up is None else (gate, up))
    results = [dout * second * _slope(first, activation), dout * ACTIVATIONS[activation](first)]
    results = [each.to(gate.dtype) for each in results]
    return [torch.cat(results, -1)] if up is None else results


def _halves(packed: Tensor) -> Sequence[Tensor]:
    return as_matrix(packed).chunk(2, 1)


def gate_and_up(inputs: Sequence[LoraOutput]) -> list[LoraOutput]:
    """Make views with one contiguous row for each token, or copies where there is no such view."""
    halves = inputs[0].halves() if len(inputs) == 1 else inputs
    return [each if each.base.is_contiguous() else each._replace(base=_in_rows(each.base)) for each in halves]


def _in_rows(x: Tensor) -> Tensor:
    x = as_matrix(x)
    return x if x.stride(1) == 1 else x.contiguous()


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str, owns_grad: bool) -> Tensor:
        ctx.activation, ctx.owns_grad = activation, owns_grad
        ctx.save_for_backward(gate, up)
        return product([LoraOutput(each) for each in (gate, up) if each is not None], activation)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        inputs = [LoraOutput(each) for each in ctx.saved_tensors if each is not None]
        results, _ = gradients(inputs, LoraOutput(dout), ctx.activation, reuse_inputs=False, reuse_dout=ctx.owns_grad)
        return *results, *[None] * (4 - len(results))
