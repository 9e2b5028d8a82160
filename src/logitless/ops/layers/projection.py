"""A linear layer with its bias and its LoRA, forward and backward.

Where layers share an input, as LoRA's base and A do, autograd would write each one's gradient of that input and then
add them up. Here each matmul adds to the last one's result. The thin ones go first, as large ones hide adding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.compat.autograd import direct_apply
from logitless.kernels.layers.types import Dropout, LoraOutput
from logitless.ops.layers.dropout import dropout_grads, dropout_matmul
from logitless.ops.layers.lora import scaled_matmul, total
from logitless.ops.layers.saving import Deferred, VersionGuard, apply_saving_first, now_or_later, without_autocast
from logitless.ops.layers.weights import Dense, Weight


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


def flatten(projection: Projection) -> tuple[Tensor | None, ...]:
    """List the tensors in the order of `PerTensor`, since autograd sees only those that are arguments of their own."""
    weight, bias, lora = projection
    return (weight.tensor, bias, None, None) if lora is None else (weight.tensor, bias, lora.a, lora.b)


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


def grad_tensors(
    projection: Projection, needs: PerTensor, x: Any, xa: Any, dy: Tensor, dxa: Any, needs_dx: bool, dx: Any = None
) -> tuple[Any, PerTensor]:
    """Return `dx` plus, with `needs_dx`, LoRA's part of x's gradient, and the tensors' gradients that are needed.

    The activations have one row for each token, and `dx` may be overwritten.
    """
    (weight, _, lora), da, db = projection, None, None
    if lora is not None:
        if lora.dropout is None:
            dx, da = Dense(lora.a).grad_input(dxa, dx) if needs_dx else dx, dxa.T @ x if needs.a else None
        elif needs_dx or needs.a:
            dx, da = dropout_grads(dxa, lora.a, lora.dropout, x if needs.a else None, needs_dx, dx)
        db = scaled_matmul(dy.T, xa, lora.scale) if needs.b else None
    return dx, PerTensor(weight.grad_weight(dy, x) if needs.weight else None, dy.sum(0) if needs.bias else None, da, db)


def linear(x: Tensor, projection: Projection, guard: VersionGuard | None = None) -> Tensor:
    """Apply the projection as one autograd node. `guard` is checked before x is used for a gradient."""
    return apply_saving_first(_apply_linear, x, guard, projection, *flatten(projection))


def project_together(x: Tensor, projections: Sequence[Projection], guard: VersionGuard | None) -> list[LoraOutput]:
    """Apply `project` for each projection, as one autograd node that adds up their gradients of x."""
    outputs = _apply_together(x, guard, projections, *[tensor for each in projections for tensor in flatten(each)])
    return list(map(with_lora, outputs[: len(projections)], outputs[len(projections) :], projections))


def rows(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.reshape(-1, tensor.shape[-1])


class _Linear(torch.autograd.Function):
    """Also returns xa, so that a second derivative can reach x through it without x being saved."""

    @staticmethod
    def forward(ctx: Any, later: Deferred, x: Tensor, guard: Any, projection: Projection, *tensors: Any) -> Any:
        (weight, bias, lora), needs = projection, PerTensor(*ctx.needs_input_grad[4:])
        xa, needs_x = None if lora is None else times_a(x, lora), needs.weight or needs.a
        ctx.device, ctx.call = x.device, (spec_of(projection), needs, x.shape, x.dtype, guard if needs_x else None)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if needs_x else None, xa, *tensors)
        y = now_or_later(later, lambda: total(with_lora(weight.forward(x, bias), xa, projection)), x, weight.outputs)
        return y, xa

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Any, dxa: Tensor | None) -> Any:
        spec, needs, shape, dtype, guard = ctx.call
        if guard is not None:
            guard.check()
        x, xa, *tensors = ctx.saved_tensors
        projection = unflatten(spec, tensors)
        if dy is None:  # A second derivative has reached only xa.
            dy = torch.zeros(*shape[:-1], projection.weight.outputs, dtype=dtype, device=ctx.device)
        dy = rows(dy)
        dxa = grad_xa(projection, dy) if dxa is None else grad_xa(projection, dy) + rows(dxa)
        needs_dx = ctx.needs_input_grad[1]
        dx, dtensors = grad_tensors(projection, needs, rows(x), rows(xa), dy, dxa, needs_dx)
        return None, projection.weight.grad_input(dy, dx).view(shape) if needs_dx else None, None, None, *dtensors


class _Together(torch.autograd.Function):
    """Returns every base and then every xa. Whoever adds the update gives B its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, guard: Any, projections: Sequence[Projection], *tensors: Any) -> Any:
        ctx.specs, ctx.needs = list(map(spec_of, projections)), by_projection(ctx.needs_input_grad[3:])
        needs_x = any(each.weight or each.a for each in ctx.needs)
        ctx.shape, ctx.device, ctx.guard = x.shape, x.device, guard if needs_x else None
        ctx.save_for_backward(x if needs_x else None, *tensors)
        outputs = [project(x, each) for each in projections]
        return *[each.base for each in outputs], *[each.xa for each in outputs]

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.guard is not None:
            ctx.guard.check()
        (x, *tensors), matrices = ctx.saved_tensors, list(map(rows, gradients))
        projections, dtensors = list(map(unflatten, ctx.specs, by_projection(tensors))), list[Any]()
        dys, dxas = matrices[: len(projections)], matrices[len(projections) :]
        x, needs_dx = rows(x), ctx.needs_input_grad[0]
        dx: Any = None
        for projection, needs, dy, dxa in zip(projections, ctx.needs, dys, dxas, strict=True):
            dx, found = grad_tensors(projection, needs._replace(b=False), x, None, dy, dxa, needs_dx, dx)
            dtensors += found
        for projection, dy in zip(projections, dys, strict=True) if needs_dx else ():
            dx = projection.weight.grad_input(dy, dx)
        return dx.view(ctx.shape) if needs_dx else None, None, None, *dtensors


_apply_linear, _apply_together = direct_apply(_Linear), direct_apply(_Together)
