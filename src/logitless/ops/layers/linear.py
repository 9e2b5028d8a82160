"""Projections that share an input, as one autograd node: a LoRA layer by itself, q, k and v, or gate and up.

Autograd would write each one's gradient of that input and then add them up. Here each matmul adds to the last one's
result. The thin ones go first, as large ones hide adding.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from logitless.compat.autograd import direct_apply, retains_graph
from logitless.kernels.layers.types import LoraOutput
from logitless.ops.layers import fp8
from logitless.ops.layers.lora import factor_gradient, total
from logitless.ops.layers.parameters import save, saved
from logitless.ops.layers.projection import (
    PerTensor,
    Projection,
    backward_operands,
    by_projection,
    flatten,
    grad_a_together,
    grad_bias,
    grad_xa,
    rows,
    spec_of,
    times_a,
    unflatten,
    with_lora,
)
from logitless.ops.layers.saving import Deferred, VersionGuard, apply_saving_first, now_or_later, without_autocast

_NO_GRADIENTS = PerTensor(None, None, None, None)


def linear(x: Tensor, projection: Projection, guard: VersionGuard | None = None) -> Tensor:
    """Apply the projection. `guard` is checked before x is used for a gradient."""
    return apply_saving_first(_apply, x, guard, (projection,), None, *flatten(projection))


def linears(x: Tensor, projections: Sequence[Projection], guard: VersionGuard | None = None) -> Sequence[Tensor]:
    """Apply each projection. One whose result goes unused gets no gradients."""
    return _apply(None, x, guard, projections, None, *chain(*map(flatten, projections)))[: len(projections)]


def project_together(
    x: Tensor, projections: Sequence[Projection], guard: VersionGuard | None, scales: list[Any]
) -> list[LoraOutput]:
    """Apply `project_all`. For autograd each base stands for its total, so whoever adds the update must detach it.

    The node that makes all the gradients may leave their FP8 scales in `scales`, which is empty until then.
    """
    outputs = _apply(None, x, guard, projections, scales, *chain(*map(flatten, projections)))
    return list(map(with_lora, outputs[: len(projections)], outputs[len(projections) :], projections))


def project_all(x: Tensor, projections: Sequence[Projection]) -> list[LoraOutput]:
    """Multiply `x` `[..., inputs]` inside a Function, and leave LoRA's updates for the next kernel to add."""
    return list(map(with_lora, _bases(x, projections), _xas(x, projections), projections))


def project_all_backward(
    projections: Sequence[Projection],
    needs: Sequence[PerTensor],
    x: Any,
    xas: Sequence[Any],
    dys: Sequence[Tensor],
    needs_dx: bool,
    scales: Tensor | fp8.Rounded | None = None,
) -> tuple[Any, list[PerTensor]]:
    """Return x's gradient, with `needs_dx`, and the tensors' gradients that are needed.

    The activations have one row for each token. x is needed only for a weight or an A, and xa only for a B. `scales`
    are any FP8 scales that `mlp_backward` has found for `dys`, or the rounded gradients that those only stand for.
    """
    if isinstance(scales, fp8.Rounded):
        return fp8.backward_from_rounded(projections, x, scales, needs_dx)
    if fp8.applies(projections[0], *dys, x):
        return fp8.backward(projections, needs, x, xas, dys, needs_dx, scales)
    dx, das = grad_a_together(projections, needs, x, list(map(grad_xa, projections, dys)), needs_dx)
    found = []
    for (weight, _, lora), need, xa, dy, da in zip(projections, needs, xas, dys, das, strict=True):
        db = factor_gradient(lora.b, dy.T, xa, lora.scale) if need.b and lora else None
        dweight = weight.grad_weight(dy, x) if need.weight else None
        found.append(PerTensor(dweight, grad_bias(dy) if need.bias else None, da, db))
        dx = weight.grad_input(dy, dx) if needs_dx else None
    return dx, found


def take_call(ctx: Any) -> Any:
    """Return `ctx.call` in a backward pass. A loss that is kept for logging must not keep the FP8 scales in it."""
    if (call := ctx.call) is None:
        raise RuntimeError("Trying to backward through the graph a second time: the first needs retain_graph=True")
    if not retains_graph():
        ctx.call = None
    return call


def _xas(x: Tensor, projections: Sequence[Projection]) -> list[Tensor | None]:
    return [None if each.lora is None else times_a(x, each.lora) for each in projections]


def _bases(x: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
    if fp8.applies(projections[0], x):
        rounded = fp8.rounded(x, projections[0].weight)
        return [fp8.multiply(rounded, each, x) for each in projections]
    return [weight.forward(x, bias) for weight, bias, _ in projections]


def _totals(x: Tensor, projections: Sequence[Projection], xas: list[Any]) -> list[Tensor]:
    """Detach, since a Function's output that is a view, as `F.linear`'s can be, may not be edited."""
    outputs = map(with_lora, _bases(x, projections), xas, projections)
    return [each.base.detach() if each.xa is None else total(each) for each in outputs]


class _Project(torch.autograd.Function):
    """Returns every result and then every xa, through which a second derivative reaches x without x being saved."""

    @staticmethod
    def forward(ctx: Any, later: Deferred, x: Tensor, guard: Any, projections: Any, scales: Any, *tensors: Any) -> Any:
        needs, xas = by_projection(ctx.needs_input_grad[5:]), _xas(x, projections)
        needs_x = any(each.weight or each.a for each in needs)
        ctx.device, ctx.call = x.device, (list(map(spec_of, projections)), needs, x.shape, needs_x and guard, scales)
        ctx.set_materialize_grads(False)
        save(ctx, chain([x if needs_x else None], xas, *map(backward_operands, projections)))
        if later is not None:
            return now_or_later(later, lambda: _totals(x, projections, xas)[0], x, projections[0].weight.outputs), *xas
        return *(_totals(x, projections, xas) if scales is None else _bases(x, projections)), *xas

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *gradients: Any) -> Any:
        specs, needs, shape, guard, scales = take_call(ctx)
        if guard:
            guard.check()
        (x, *kept), count = saved(ctx), len(specs)
        projections, x = list(map(unflatten, specs, by_projection(kept[count:]))), rows(x)
        needs_dx, dx, found = ctx.needs_input_grad[1], None, [_NO_GRADIENTS] * count
        if used := [at for at in range(count) if gradients[at] is not None]:
            chosen = [(projections[at], needs[at], rows(kept[at]), rows(gradients[at])) for at in used]
            some, their_needs, xas, dys = zip(*chosen, strict=True)
            dx, grads = project_all_backward(some, their_needs, x, xas, dys, needs_dx, scales.pop() if scales else None)
            for at, each in zip(used, grads, strict=True):
                found[at] = each
        for at, dxa in enumerate(gradients[count:]):
            if dxa is not None:  # Only a second derivative reaches an xa.
                dx, (da,) = grad_a_together([projections[at]], [needs[at]], x, [rows(dxa)], needs_dx, dx)
                found[at] = found[at]._replace(a=da if found[at].a is None else found[at].a + da)
        return None, None if dx is None else dx.view(shape), None, None, None, *chain(*found)


_apply = direct_apply(_Project)
