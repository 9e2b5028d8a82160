"""A linear layer with its bias and its LoRA, forward and backward.

Where layers share an input, as LoRA's base and A do, autograd would write each one's gradient of that input and then
add them up. Here each matmul adds to the last one's result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.compat.autograd import direct_apply
from logitless.kernels.layers.types import LoraOutput
from logitless.ops.layers.lora import scaled_matmul, total
from logitless.ops.layers.saving import Deferred, VersionGuard, apply_saving_first, now_or_later, without_autocast
from logitless.ops.layers.weights import Dense, Weight


class Lora(NamedTuple):
    a: Tensor
    """`[rank, inputs]`"""
    b: Tensor
    """`[outputs, rank]`"""
    scale: float


class Projection(NamedTuple):
    """`x @ weight.T + bias + x @ a.T @ b.T * scale`, computed in x's dtype."""

    weight: Weight
    bias: Tensor | None = None
    lora: Lora | None = None


class PerTensor(NamedTuple):
    """One value for each of a projection's tensors: the tensor, whether it needs a gradient, or that gradient."""

    weight: Any
    bias: Any
    a: Any
    b: Any


Spec = tuple[Weight, float | None]
"""What is left of a projection without its tensors: the kind of weight, and LoRA's scale if there is one."""


def flatten(projection: Projection) -> tuple[Tensor | None, ...]:
    """List the tensors in the order of `PerTensor`, since autograd sees only those that are arguments of their own."""
    weight, bias, lora = projection
    return (weight.tensor, bias, None, None) if lora is None else (weight.tensor, bias, lora.a, lora.b)


def spec_of(projection: Projection) -> Spec:
    return projection.weight.with_tensor(None), None if projection.lora is None else projection.lora.scale


def unflatten(spec: Spec, tensors: Sequence[Any]) -> Projection:
    (kind, scale), (weight, bias, a, b) = spec, tensors
    return Projection(kind.with_tensor(weight), bias, None if scale is None else Lora(a, b, scale))


def by_projection(values: Sequence[Any]) -> list[PerTensor]:
    """Group values that are in the order of several projections' tensors."""
    return list(map(PerTensor, *[iter(values)] * len(PerTensor._fields)))


def project(x: Tensor, projection: Projection) -> LoraOutput:
    """Multiply `x` `[..., inputs]`, and leave LoRA's update for the next kernel to add."""
    weight, bias, lora = projection
    return with_lora(weight.forward(x, bias), None if lora is None else F.linear(x, lora.a), projection)


def with_lora(base: Tensor, xa: Tensor | None, projection: Projection) -> LoraOutput:
    return LoraOutput(base) if projection.lora is None else LoraOutput(base, xa, *projection.lora[1:])


def grad_xa(projection: Projection, dy: Tensor) -> Any:
    """Map `dy` `[tokens, outputs]` to `[tokens, rank]`, or to None without LoRA."""
    return None if projection.lora is None else scaled_matmul(dy, projection.lora.b, projection.lora.scale)


def grad_tensors(projection: Projection, needs: PerTensor, x: Any, xa: Any, dy: Tensor, dxa: Any) -> PerTensor:
    """Return the gradients that are needed. The four activations have one row for each token."""
    return PerTensor(
        projection.weight.grad_weight(dy, x) if needs.weight else None,
        dy.sum(0) if needs.bias else None,
        dxa.T @ x if needs.a else None,
        scaled_matmul(dy.T, xa, projection.lora.scale) if needs.b and projection.lora else None,
    )


def grad_input(projections: Sequence[Projection], dys: Sequence[Tensor], dxas: Sequence[Any]) -> Tensor:
    """Add up the gradients `[tokens, inputs]` of a shared input. Thin matmuls go first, as large ones hide adding."""
    dx: Any = None
    for projection, dxa in zip(projections, dxas, strict=True):
        if projection.lora is not None:
            dx = Dense(projection.lora.a).grad_input(dxa, dx)
    for projection, dy in zip(projections, dys, strict=True):
        dx = projection.weight.grad_input(dy, dx)
    return dx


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
        xa, needs_x = None if lora is None else F.linear(x, lora.a), needs.weight or needs.a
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
        dx = grad_input([projection], [dy], [dxa]).view(shape) if ctx.needs_input_grad[1] else None
        return None, dx, None, None, *grad_tensors(projection, needs, rows(x), rows(xa), dy, dxa)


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
        for projection, needs, dy, dxa in zip(projections, ctx.needs, dys, dxas, strict=True):
            dtensors += grad_tensors(projection, needs._replace(b=False), rows(x), None, dy, dxa)
        dx = grad_input(projections, dys, dxas).view(ctx.shape) if ctx.needs_input_grad[0] else None
        return dx, None, None, *dtensors


_apply_linear, _apply_together = direct_apply(_Linear), direct_apply(_Together)
