"""The op: `sum over a token's experts of weight * down(gating(gate_up(x)))`."""

import torch
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels.layers.experts_types import Gate
from logitless.ops import checks
from logitless.ops.backend import autocast_dtype, is_readable, is_traced, uses_triton
from logitless.ops.layers.experts.formula import formula
from logitless.ops.layers.experts.passes import with_kernels
from logitless.ops.layers.experts.stacks import Stack, route
from logitless.ops.layers.glu import ACTIVATIONS


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    transposed: bool = False,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    offset: float = 0.0,
) -> Tensor:
    """Send each token of x `[..., hidden]` through its experts' gated MLPs, and add the results up with `weights`.

    `chosen` and `weights` are `[..., top_k]`. An index that names no expert adds nothing. `gate_up` is
    `[experts, 2 * inner, hidden]` and `down` is `[experts, hidden, inner]`, or with `transposed` each has its last two
    axes swapped. The gating is `activation(gate) * (up + offset)`, with gate at most `limit` and up within it either
    way. `activation` is "silu", which `alpha` makes `gate * sigmoid(alpha * gate)`, "gelu", "gelu_tanh", or "relu2",
    which has no up. Under autocast the matmuls take its dtype, and the result has x's.
    """
    gate = _checked_gate(Gate(activation, interleaved, limit, alpha, offset))
    stacks = Stack(gate_up, gate_up_bias, transposed=transposed), Stack(down, down_bias, transposed=transposed)
    _check_tensors(x, chosen, weights, *stacks, gate)
    dtype = x.dtype if x.dtype is torch.float64 else autocast_dtype(x.device) or x.dtype
    rows = [each.reshape(-1, each.shape[-1]) for each in (x, chosen, weights)]
    return mix(rows[0], rows[1], rows[2], *stacks, gate, dtype).view(x.shape)


def mix(
    x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Stack, down: Stack, gate: Gate, dtype: torch.dtype
) -> Tensor:
    """Compute `experts` for x `[tokens, hidden]` without the checks, with matmuls in `dtype`."""
    rows, gate_up, down = x.to(dtype), _cast(gate_up, dtype), _cast(down, dtype)
    has_kernels = _has_kernels(rows, weights, *gate_up.tensors, *down.tensors)
    routing, compute = route(chosen, down.shape[0], has_kernels), with_kernels if has_kernels else formula
    return compute(rows.contiguous(), routing, weights.contiguous(), gate_up, down, gate).to(x.dtype)


def bytes_per_token(hidden: int, inner: int, top_k: int, itemsize: int) -> tuple[int, int]:
    """Return what the kernels keep for the backward pass beside x, and the most that either pass needs on top."""
    return top_k * (2 * inner * itemsize + 17), (top_k * (hidden + inner) + hidden) * itemsize


def _cast(stack: Stack, dtype: torch.dtype) -> Stack:
    return stack.with_tensors(each if each is None or each.dtype is dtype else each.to(dtype) for each in stack.tensors)


def _has_kernels(x: Tensor, *others: Tensor | None) -> bool:
    if is_traced() or not x.numel() or not uses_triton(x.device, x.dtype):
        return False
    # In 16 bits the library would use tensor cores where Triton cannot, which is worth a loop. fp32 uses none anywhere.
    if x.dtype is not torch.float32 and not hardware.has_tensor_core_dot(x.device):
        return False
    return all(each is None or (is_readable(each) and each.dtype is not torch.float64) for each in (x, *others))


def _checked_gate(gate: Gate) -> Gate:
    if gate.activation not in (*ACTIVATIONS, "relu2"):
        raise ValueError(f"activation must be one of {[*ACTIVATIONS, 'relu2']}, got {gate.activation!r}")
    checks.check_number("alpha", gate.alpha)
    checks.check_number("offset", gate.offset)
    if gate.limit is not None:
        checks.check_number("limit", gate.limit, positive=True)
    if gate.alpha != 1 and gate.activation != "silu":
        raise ValueError(f"alpha={gate.alpha} is for activation='silu', not {gate.activation!r}")
    if gate.parts == 1 and gate != Gate("relu2"):
        raise ValueError("activation='relu2' has no up, so it takes no interleaved, limit or offset")
    limit = None if gate.limit is None else float(gate.limit)
    return gate._replace(limit=limit, alpha=float(gate.alpha), offset=float(gate.offset))


def _check_tensors(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Stack, down: Stack, gate: Gate) -> None:
    checks.check_channels("x", x)
    checks.check_channels("weights", weights)
    checks.check_companion("weights", weights, (*x.shape[:-1], weights.shape[-1]), x)
    checks.check_companion("chosen", chosen, weights.shape, x, floats=False)
    if chosen.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"chosen must be int32 or int64, got {chosen.dtype}")
    checks.check_floats("down", down.weight)
    if down.weight.dim() != 3 or not down.weight.numel():
        raise ValueError(f"down must have three axes, none of them empty, got shape {list(down.weight.shape)}")
    (count, _, inner), hidden = down.shape, x.shape[-1]
    for name, stack, sizes in (("gate_up", gate_up, (gate.parts * inner, hidden)), ("down", down, (hidden, inner))):
        checks.check_companion(name, stack.weight, (count, *(sizes[::-1] if stack.transposed else sizes)), x)
        if stack.bias is not None:
            checks.check_companion(f"{name}_bias", stack.bias, (count, sizes[0]), x)
        if stack.weight.dtype != x.dtype and autocast_dtype(x.device) is None:
            raise TypeError(f"{name} is {stack.weight.dtype}, but x is {x.dtype} and autocast is off")
