"""A whole gated MLP from its projections, in one pass over its `[tokens, intermediate]` tensors each way.

The forward keeps only gate and up. The backward writes their gradients in their place, and the product, which the down
projection's gradient needs, in place of the product's own gradient. So three such tensors exist at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.compat.autograd import direct_apply, retains_graph, saves_privately
from logitless.kernels.layers.types import LoraOutput
from logitless.ops.layers import glu
from logitless.ops.layers.dropout import dropout_grads
from logitless.ops.layers.lora import output_grads, total
from logitless.ops.layers.projection import (
    PerTensor,
    Projection,
    flatten,
    grad_tensors,
    grad_xa,
    project,
    project_together,
    rows,
    spec_of,
    times_a,
    unflatten,
)
from logitless.ops.layers.saving import Deferred, VersionGuard, apply_saving_first, now_or_later, without_autocast


def mlp(x: Tensor, projections: Sequence[Projection], activation: str, guard: VersionGuard | None = None) -> Tensor:
    """Compute `down(activation(gate(x)) * up(x))`, for x `[..., hidden]`.

    `projections` are gate, up and down, or one that packs gate and up in that order, and down.
    """
    # Two autograd nodes and not one: a second derivative reaches x through the first, which then need not save x.
    gate_up, down = project_together(x, projections[:-1], guard), projections[-1]
    parts = [part for each in gate_up for part in each[:-1]]
    return apply_saving_first(_apply, activation, gate_up, down, *parts, *flatten(down))


def mlp_forward(gate_up: Sequence[LoraOutput], down: Projection, activation: str) -> Tensor:
    """Map gate and up `[..., intermediate]` to the MLP's output `[..., hidden]`."""
    return total(project(glu.product(gate_up, activation), down))


def mlp_backward(
    gate_up: Sequence[LoraOutput], down: Projection, activation: str, dy: Tensor, needs: PerTensor, reuse_inputs: bool
) -> tuple[list[Tensor], PerTensor]:
    """Return the gradients of gate and up, and of down's tensors, from `dy` `[tokens, hidden]`."""
    dout, dxa = _grad_product(down, dy, gate_up[0].base.shape[:-1])
    dgate_up, product = glu.gradients(
        gate_up, dout, activation, reuse_inputs=reuse_inputs, reuse_dout=True, recompute_output=any(needs)
    )
    xa = times_a(rows(product), down.lora) if needs.b and down.lora else None
    return dgate_up, grad_tensors(down, needs, rows(product), xa, dy, dxa, needs_dx=False)[1]


def _grad_product(down: Projection, dy: Tensor, tokens: torch.Size) -> tuple[LoraOutput, Any]:
    """Return the gradients of the product and of down's xa. Without dropout, the gating kernel adds LoRA's part."""
    lora, dxa, masked = down.lora, grad_xa(down, dy), None
    if lora is not None and lora.dropout is not None:
        masked, _ = dropout_grads(dxa, lora.a, lora.dropout, None, needs_dx=True)
    dproduct = down.weight.grad_input(dy, masked)
    dproduct = dproduct.view(*tokens, dproduct.shape[-1])
    if lora is None or masked is not None:
        return LoraOutput(dproduct), dxa
    return LoraOutput(dproduct, dxa.view(*tokens, dxa.shape[-1]), lora.a.T), dxa


class _GateAndProject(torch.autograd.Function):
    """Its tensors are the base, xa and B of gate and of up, and then down's."""

    @staticmethod
    def forward(
        ctx: Any, later: Deferred, activation: str, gate_up: list[LoraOutput], down: Projection, *tensors: Any
    ) -> Any:
        ctx.activation, ctx.scales, ctx.spec = activation, [each.scale for each in gate_up], spec_of(down)
        ctx.device, ctx.may_overwrite = tensors[0].device, saves_privately()
        ctx.save_for_backward(*tensors)
        return (now_or_later(later, lambda: mlp_forward(gate_up, down, activation), tensors[0], down.weight.outputs),)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate_up, tensors = _grouped(ctx.scales, ctx.saved_tensors)
        needs, down_needs = _grouped(ctx.scales, ctx.needs_input_grad[4:])
        # The graph of a second derivative saves gate and up itself, and may outlast this node's.
        ctx.may_overwrite = ctx.may_overwrite and saves_privately() and not torch.is_grad_enabled()
        down, reuse_inputs = unflatten(ctx.spec, tensors), ctx.may_overwrite and not retains_graph()
        dbases, ddown = mlp_backward(gate_up, down, ctx.activation, rows(dy), down_needs, reuse_inputs)
        grads = [each for group in zip(gate_up, needs, dbases, strict=True) for each in output_grads(*group)]
        return None, None, None, None, *grads, *ddown


def _grouped(scales: Sequence[float], values: Sequence[Any]) -> tuple[list[LoraOutput], PerTensor]:
    left = iter(values)
    return [LoraOutput(next(left), next(left), next(left), scale) for scale in scales], PerTensor(*left)


_apply = direct_apply(_GateAndProject)
