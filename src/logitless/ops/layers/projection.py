"""A linear layer with its bias and its LoRA, and the pieces of its forward and backward passes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels.layers.types import Dropout, LoraOutput
from logitless.ops.layers.dropout import dropout_grads, dropout_matmul
from logitless.ops.layers.lora import factor_gradient, scaled_matmul
from logitless.ops.layers.parameters import tracked
from logitless.ops.layers.weights import Dense, Weight
from logitless.ops.matmul import at_least_fp32

_MANY_TOKENS, _SUMMED_FIRST = 8192, 64


class Lora(NamedTuple):
    a: Tensor
    """`[rank, inputs]`"""
    b: Tensor
    """`[outputs, rank]`"""
    scale: float
    dropout: Dropout | None = None


class Projection(NamedTuple):
    """`x @ weight.T + bias + dropout(x) @ a.T @ b.T * scale`, computed in x's dtype."""

    weight: Weight
    bias: Tensor | None = None
    lora: Lora | None = None


class PerTensor(NamedTuple):
    """One value for each of a projection's tensors: the tensor, whether it needs a gradient, or that gradient."""

    weight: Any
    bias: Any
    a: Any
    b: Any


Spec = tuple[Weight, float | None, Dropout | None]
"""What is left of a projection without its tensors: the kind of weight, and any LoRA's scale and dropout."""


def operands(projection: Projection) -> tuple[Tensor | None, ...]:
    """List the tensors to compute with and to `save`, in the order of `PerTensor`."""
    weight, bias, lora = projection
    return (weight.tensor, bias, None, None) if lora is None else (weight.tensor, bias, lora.a, lora.b)


def backward_operands(projection: Projection) -> tuple[Tensor | None, ...]:
    """Leave out the bias, which no gradient depends on. Under checkpointing each saved tensor costs the host."""
    weight, _, a, b = operands(projection)
    return weight, None, a, b


def flatten(projection: Projection) -> tuple[Tensor | None, ...]:
    """List the tensors that get those operands' gradients. Autograd sees only those that are arguments of their own."""
    weight, bias, a, b = operands(projection)
    return weight, bias, tracked(a), tracked(b)


def spec_of(projection: Projection) -> Spec:
    weight, lora = projection.weight.with_tensor(None), projection.lora
    return (weight, None, None) if lora is None else (weight, lora.scale, lora.dropout)


def unflatten(spec: Spec, tensors: Sequence[Any]) -> Projection:
    (kind, scale, dropout), (weight, bias, a, b) = spec, tensors
    return Projection(kind.with_tensor(weight), bias, None if scale is None else Lora(a, b, scale, dropout))


def by_projection(values: Sequence[Any]) -> list[PerTensor]:
    """Group values that are in the order of several projections' tensors."""
    return list(map(PerTensor, *[iter(values)] * len(PerTensor._fields)))


def project(x: Tensor, projection: Projection) -> LoraOutput:
    """Multiply `x` `[..., inputs]`, and leave LoRA's update for the next kernel to add."""
    weight, bias, lora = projection
    return with_lora(weight.forward(x, bias), None if lora is None else times_a(x, lora), projection)


def times_a(x: Tensor, lora: Lora) -> Tensor:
    """Map `x` `[..., inputs]` to xa `[..., rank]`."""
    return F.linear(x, lora.a) if lora.dropout is None else dropout_matmul(x, lora.a, lora.dropout)


def with_lora(base: Tensor, xa: Tensor | None, projection: Projection) -> LoraOutput:
    return LoraOutput(base) if projection.lora is None else LoraOutput(base, xa, *projection.lora[1:3])


def grad_xa(projection: Projection, dy: Tensor) -> Any:
    """Map `dy` `[tokens, outputs]` to `[tokens, rank]`, or to None without LoRA."""
    return None if projection.lora is None else scaled_matmul(dy, projection.lora.b, projection.lora.scale)


def grad_a(lora: Lora, x: Any, dxa: Tensor, needs_dx: bool, dx: Any = None) -> tuple[Any, Any]:
    """Return `dx` plus, with `needs_dx`, LoRA's part of x's gradient, and A's gradient if x is given.

    The activations have one row for each token, and `dx` may be overwritten.
    """
    if lora.dropout is None:
        da = None if x is None else factor_gradient(lora.a, dxa.T, x)
        return Dense(lora.a).grad_input(dxa, dx) if needs_dx else dx, da
    return dropout_grads(dxa, lora.a, lora.dropout, x, needs_dx, dx) if needs_dx or x is not None else (dx, None)


def grad_a_together(
    projections: Sequence[Projection], needs: Sequence[PerTensor], x: Any, dxas: Any, needs_dx: bool, dx: Any = None
) -> tuple[Any, list[Any]]:
    """Apply `grad_a` for each projection that has LoRA. Stacked, several take one pass over x and one over dx."""
    das: list[Any] = [None] * len(projections)
    loras = {at: each.lora for at, each in enumerate(projections) if each.lora is not None}
    if len(loras) > 1 and all(each.dropout is None and needs[at].a for at, each in loras.items()):
        factors, dxa = [each.a for each in loras.values()], torch.cat([dxas[at] for at in loras], 1)
        dx = Dense(torch.cat(factors)).grad_input(dxa, dx) if needs_dx else dx
        stacked = factor_gradient(factors[0], dxa.T, x)
        for at, da in zip(loras, stacked.split_with_sizes([each.shape[0] for each in factors]), strict=True):
            das[at] = da
        return dx, das
    for at, lora in loras.items():
        dx, das[at] = grad_a(lora, x if needs[at].a else None, dxas[at], needs_dx, dx)
    return dx, das


def grad_bias(dy: Tensor) -> Tensor:
    """Sum `dy` `[tokens, outputs]` over the tokens. Many take two steps, since one has too few sums to fill a GPU."""
    if dy.shape[0] < _MANY_TOKENS or dy.shape[0] % _SUMMED_FIRST:
        return dy.sum(0)
    return dy.unflatten(0, (_SUMMED_FIRST, -1)).sum(0, dtype=at_least_fp32(dy.dtype)).sum(0).to(dy.dtype)


def grad_product(down: Projection, base: Tensor, dxa: Any, tokens: torch.Size) -> LoraOutput:
    """Join LoRA's part of an MLP's product's gradient to the weight's. Without dropout, the gating kernel adds it."""
    if (lora := down.lora) is not None and lora.dropout is not None:
        base, lora = grad_a(lora, None, dxa, True, base)[0], None
    base = base.view(*tokens, base.shape[-1])
    return LoraOutput(base) if lora is None else LoraOutput(base, dxa.view(*tokens, dxa.shape[-1]), lora.a.T)


def rows(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.reshape(-1, tensor.shape[-1])
