"""The RMSNorm of delta-net and Mamba layers, which takes a gate as well. It keeps only its inputs for the backward."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.compat.autograd import direct_apply
from logitless.kernels import layers as kernels
from logitless.ops.backend import has_kernels, is_traced, upcast
from logitless.ops.layers.formulas import gradients_of_formula
from logitless.ops.layers.saving import VersionGuard

WIDEST_GROUP = 4096
"""A group is held whole, and the backward of a wider one would spill registers."""


class GatedNorm(NamedTuple):
    eps: float
    offset: float
    gate_first: bool
    """Whether the gated values are normalised, as in Mamba, or the normalised ones gated."""
    silu: bool
    """Or else the gate goes through a sigmoid."""
    size: int
    """The channels that are normalised together."""
    dtype: torch.dtype = torch.float32


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, norm: GatedNorm) -> Tensor:
    """Normalise and gate x `[..., width]`. `gate` has its shape, and `weight` is `[width]`."""
    return formula(x, gate, weight, norm) if is_traced() else _apply(x, gate, weight, norm)


def formula(x: Tensor, gate: Tensor, weight: Tensor, norm: GatedNorm) -> Tensor:
    x, factor = upcast(x), (F.silu if norm.silu else torch.sigmoid)(upcast(gate))
    groups = (x * factor if norm.gate_first else x).unflatten(-1, (-1, norm.size))
    y = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + norm.eps)).flatten(-2)
    return ((y if norm.gate_first else y * factor) * (upcast(weight) + norm.offset)).to(norm.dtype)


def _operands(x: Tensor, gate: Tensor, weight: Tensor, norm: GatedNorm) -> tuple[Any, ...]:
    rows = [each.reshape(-1, each.shape[-1]) for each in (x, gate)]
    rows = [each if each.stride(1) == 1 else each.contiguous() for each in rows]
    return *rows, weight.contiguous(), norm[:4], norm.size


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, norm: GatedNorm) -> Tensor:
        ctx.norm, ctx.guards = norm, [VersionGuard(each, "rms_norm") for each in (x, gate)]
        ctx.save_for_backward(x, gate, weight)
        if norm.size > WIDEST_GROUP or norm.dtype is torch.float64 or not has_kernels(x, gate, weight):
            return formula(x, gate, weight, norm)
        y = x.new_empty(x.shape, dtype=norm.dtype)
        kernels.gated_norm.forward(y, *_operands(x, gate, weight, norm))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        for guard in ctx.guards:
            guard.check()
        (x, gate, weight), norm, needs = ctx.saved_tensors, ctx.norm, ctx.needs_input_grad[:3]
        if norm.size > WIDEST_GROUP or not has_kernels(x, gate, weight, dy):
            return *gradients_of_formula(partial(formula, norm=norm), (x, gate, weight), needs, dy), None
        dx, dgate, dweight = kernels.gated_norm.backward(
            dy.contiguous(), *_operands(x, gate, weight, norm), trains=needs[2]
        )
        return dx.view(x.shape), dgate.view(x.shape), dweight, None


_apply = direct_apply(_GatedNorm)
