"""The experts' forward and backward passes as kernels, under one autograd node.

Beside the input, only gate and up are kept. The backward pass multiplies the output's gradient by the down projection
before the router's weights, which gives those weights their gradient without the experts' outputs. So checkpointing
recomputes one of the two matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.compat.autograd import direct_apply, retains_graph, saves_privately
from logitless.kernels import layers as kernels
from logitless.kernels.layers.experts_types import Gate, Routing
from logitless.ops.backend import has_kernels
from logitless.ops.layers.experts.formula import formula
from logitless.ops.layers.experts.grouped import Rows, gradient, matmul
from logitless.ops.layers.experts.stacks import TENSORS, Stack
from logitless.ops.layers.formulas import gradients_of_formula
from logitless.ops.layers.saving import Deferred, VersionGuard, apply_saving_first, now_or_later, without_autocast

Gradients = list[Tensor | None]


def with_kernels(x: Tensor, routing: Routing, weights: Tensor, gate_up: Stack, down: Stack, gate: Gate) -> Tensor:
    """Compute what `formula` does. `x` and `weights` are contiguous."""
    settings = routing, gate, *(each.with_tensors([None] * TENSORS) for each in (gate_up, down))
    return apply_saving_first(_apply, settings, x, weights, *gate_up.tensors, *down.tensors)


def _times_a(x: Rows, stack: Stack, routing: Routing) -> Any:
    return None if stack.a is None else matmul(x, stack.a, routing, scale=stack.scale)


def _project(x: Rows, xa: Any, stack: Stack, routing: Routing) -> Tensor:
    update = None if xa is None else (xa, stack.b)
    return matmul(x, stack.matrices(x.tensor.dtype), routing, stack.bias, update)


def _times_b(dy: Rows, stack: Stack, routing: Routing) -> Any:
    return None if stack.b is None else matmul(dy, stack.b.mT, routing, scale=stack.scale)


def _project_back(dy: Rows, dyb: Any, stack: Stack, routing: Routing) -> Tensor:
    update = None if dyb is None else (dyb, stack.a.mT)
    return matmul(dy, stack.matrices(dy.tensor.dtype).mT, routing, None, update)


def _combine(y: Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
    out = y.new_empty(len(routing.rows), y.shape[1])
    kernels.experts.combine(out, y, weights, routing)
    return out


def _finish(z: Tensor, weights: Tensor, down: Stack, routing: Routing, gate: Gate) -> Tensor:
    product = Rows(z.new_empty(len(z), z.shape[1] // gate.parts))
    kernels.experts.forward(product.tensor, z, routing, gate)
    return _combine(_project(product, _times_a(product, down, routing), down, routing), weights, routing)


def _stack_gradients(
    stack: Stack, needs: Sequence[bool], x: Rows, xa: Any, dy: Rows, dyb: Any, ones: Any, routing: Routing
) -> Gradients:
    """Return the gradients of a stack's tensors. `ones` `[rows, 1]` is the input by which the bias is multiplied."""
    sides = (x, dy) if stack.transposed else (dy, x)
    return [
        gradient(*sides, routing) if needs[0] else None,
        gradient(Rows(ones), dy, routing).squeeze(1) if needs[1] else None,
        gradient(Rows(dyb), x, routing) if needs[2] else None,
        gradient(dy, Rows(xa), routing) if needs[3] else None,
    ]


def _backward_down(
    dy: Rows, z: Tensor, dz: Tensor, weights: Tensor, down: Stack, needs: Sequence[bool], routing: Routing, gate: Gate
) -> tuple[Tensor, Gradients]:
    """Fill `dz`, and return the gradients of the router's weights and of down's tensors."""
    dyb, dweights = _times_b(dy, down, routing), torch.empty_like(weights)
    from_bias = None if down.bias is None else matmul(dy, down.bias[:, None], routing)
    buffer = _project_back(dy, dyb, down, routing)
    kernels.experts.backward(buffer, z, dz, weights, dweights, from_bias, routing, gate, keep_output=any(needs))
    # The buffer now holds the gating's output times the router's weights, which dy then does without.
    xa = _times_a(Rows(buffer), down, routing) if needs[3] else None
    ones = weights.view(-1, 1).index_select(0, routing.slots).to(z.dtype) if needs[1] else None
    return dweights, _stack_gradients(down, needs, Rows(buffer), xa, dy, dyb, ones, routing)


def _differentiate_formula(ctx: Any, inputs: Sequence[Any], routing: Routing, dy: Tensor) -> Gradients:
    def compute(x: Tensor, weights: Tensor, *tensors: Any) -> Tensor:
        return formula(x, routing, weights, *_stacks(ctx.specs, tensors), ctx.gate)

    return gradients_of_formula(compute, inputs, ctx.needs_input_grad[2:], dy)


def _stacks(specs: Sequence[Stack], tensors: Sequence[Any]) -> tuple[Stack, Stack]:
    return specs[0].with_tensors(tensors[:TENSORS]), specs[1].with_tensors(tensors[TENSORS:])


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, later: Deferred, settings: Any, x: Tensor, weights: Tensor, *tensors: Any) -> Any:
        routing, gate, *specs = settings
        ctx.gate, ctx.specs, ctx.device, ctx.may_overwrite = gate, specs, x.device, saves_privately()
        (gate_up, down), tokens = _stacks(specs, tensors), Rows(x, gather=True)
        xa = _times_a(tokens, gate_up, routing)
        z = _project(tokens, xa, gate_up, routing)
        # Stock experts save gathered copies of these two, so a model may change them afterwards.
        ctx.guards = VersionGuard(x, "experts"), VersionGuard(weights, "experts")
        ctx.save_for_backward(*routing, z, xa, x, weights, *tensors)
        return (now_or_later(later, lambda: _finish(z, weights, down, routing, gate), x, down.shape[1]),)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        for guard in ctx.guards:
            guard.check()
        saved, split = ctx.saved_tensors, len(Routing._fields)
        z, xa, x, weights, *tensors = saved[split:]
        routing, (gate_up, down) = Routing(*saved[:split]), _stacks(ctx.specs, tensors)
        if not has_kernels(dy):
            return None, None, *_differentiate_formula(ctx, [x, weights, *tensors], routing, dy)
        needs_dx, needs_dweights, *needs = ctx.needs_input_grad[2:]
        dz = z if ctx.may_overwrite and saves_privately() and not retains_graph() else torch.empty_like(z)
        tokens = Rows(dy.contiguous(), gather=True)
        dweights, ddown = _backward_down(tokens, z, dz, weights, down, needs[TENSORS:], routing, ctx.gate)
        dzb = _times_b(Rows(dz), gate_up, routing) if needs_dx or needs[2] else None
        dx = _combine(_project_back(Rows(dz), dzb, gate_up, routing), None, routing) if needs_dx else None
        ones = z.new_ones(len(z), 1) if needs[1] else None
        dgate_up = _stack_gradients(gate_up, needs, Rows(x.contiguous(), True), xa, Rows(dz), dzb, ones, routing)
        return None, None, dx, dweights if needs_dweights else None, *dgate_up, *ddown


_apply = direct_apply(_Experts)
