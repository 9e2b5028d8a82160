"""A whole gated MLP from its projections, in one pass over its `[tokens, intermediate]` tensors each way.

The forward keeps only gate and up. The backward writes their gradients in their place, and the product, which the down
projection's gradient needs, in place of the product's own gradient. So three such tensors exist at a time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.compat.autograd import direct_apply, retains_graph, saves_privately
from logitless.kernels.layers.types import LoraOutput
from logitless.ops.layers import fp8, glu
from logitless.ops.layers.linear import project_together, take_call
from logitless.ops.layers.lora import factor_gradient, total
from logitless.ops.layers.parameters import save, saved
from logitless.ops.layers.projection import (
    PerTensor,
    Projection,
    backward_operands,
    flatten,
    grad_a,
    grad_bias,
    grad_product,
    grad_xa,
    project,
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
    scales, down = list[Any](), projections[-1]
    gate_up = project_together(x, projections[:-1], guard, scales)
    bases = [each.base for each in gate_up]
    notes = _first_notes(projections) if type(down.weight) is fp8.Fp8 else []
    return apply_saving_first(_apply, activation, gate_up, down, (scales, notes), *flatten(down), *bases)


def _first_notes(projections: Sequence[Any]) -> list[Tensor]:
    """Return x's FP8 scales if gate's and up's gradients will be read only by FP8 matmuls, as in a full fine-tune."""
    is_full = all(each.lora is None and getattr(each.weight.tensor, "requires_grad", False) for each in projections)
    return projections[0].weight.scales[1:] if is_full and all(each.bias is None for each in projections[:-1]) else []


def mlp_forward(
    gate_up: Sequence[LoraOutput], down: Projection, activation: str, notes: list[Tensor] | None = None
) -> Tensor:
    """Map gate and up `[..., intermediate]` to `[..., hidden]`. `notes` are for `backward_to_rounded`."""
    if fp8.applies(down, *[each.base for each in gate_up]):
        return total(_fp8_mlp().forward(gate_up, down, activation, notes))
    return total(project(glu.product(gate_up, activation), down))


def mlp_backward(
    gate_up: Sequence[LoraOutput],
    down: Projection,
    activation: str,
    dy: Tensor,
    needs: PerTensor,
    reuse_inputs: bool,
    scales: list[Any] | None = None,
) -> tuple[list[Tensor], PerTensor]:
    """Return the gradients of gate and up, and of down's tensors, from `dy` `[tokens, hidden]`.

    In FP8, the scales of the first two are appended to `scales`, which saves `project_all_backward` a pass over them.
    """
    if fp8.applies(down, dy, *[each.base for each in gate_up]):
        return _fp8_mlp().backward(gate_up, down, activation, dy, needs, reuse_inputs, scales)
    (weight, _, lora), dxa, da, db = down, grad_xa(down, dy), None, None
    dout = grad_product(down, weight.grad_input(dy), dxa, gate_up[0].base.shape[:-1])
    dgate_up, product = glu.gradients(
        gate_up, dout, activation, reuse_inputs=reuse_inputs, reuse_dout=True, recompute_output=any(needs)
    )
    product = rows(product)
    if lora is not None:
        da = grad_a(lora, product, dxa, needs_dx=False)[1] if needs.a else None
        db = factor_gradient(lora.b, dy.T, times_a(product, lora), lora.scale) if needs.b else None
    dweight = weight.grad_weight(dy, product) if needs.weight else None
    return dgate_up, PerTensor(dweight, grad_bias(dy) if needs.bias else None, da, db)


class _GateAndProject(torch.autograd.Function):
    """Its tensors are down's, and then the bases of gate and up, which stand for their totals."""

    @staticmethod
    def forward(
        ctx: Any, later: Deferred, activation: str, gate_up: Any, down: Projection, shared: Any, *tensors: Any
    ) -> Any:
        like, ctx.call = tensors[-1], (activation, [each.scale for each in gate_up], spec_of(down), *shared)
        ctx.device, ctx.may_overwrite, ctx.is_only_reader = like.device, saves_privately(), True
        save(ctx, (*backward_operands(down), *[part for each in gate_up for part in each[:3]]))
        compute = functools.partial(mlp_forward, gate_up, down, activation, shared[1])
        return (now_or_later(later, compute, like, down.weight.outputs),)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        (activation, lora_scales, spec, scales, notes), kept = take_call(ctx), saved(ctx)
        left, needs = iter(kept[4:]), PerTensor(*ctx.needs_input_grad[5:9])
        gate_up = [LoraOutput(next(left), next(left), next(left), scale) for scale in lora_scales]
        scales.clear()
        if torch.is_grad_enabled():
            # The graph of a second derivative saves gate and up itself, adds to their gradients, and may outlast this.
            ctx.is_only_reader, gate_up = False, list(map(_with_constant_update, gate_up))
        ctx.may_overwrite = ctx.may_overwrite and ctx.is_only_reader and saves_privately()
        operation = gate_up, unflatten(spec, kept[:4]), activation, rows(dy), needs
        if len(notes) > 1 and ctx.is_only_reader and fp8.applies(operation[1], dy, *[each.base for each in gate_up]):
            rounded, ddown = _fp8_mlp().backward_to_rounded(*operation, notes)
            scales.append(rounded)  # Autograd carries only 16-bit tensors to the first node, so these go beside it.
            dbases = [dy.new_zeros(()).expand(gate_up[0].base.shape)] * len(gate_up)
        else:
            reuse_inputs = ctx.may_overwrite and not retains_graph()
            dbases, ddown = mlp_backward(*operation, reuse_inputs, scales if ctx.is_only_reader else None)
        return None, None, None, None, None, *ddown, *dbases


@functools.cache
def _fp8_mlp() -> Any:
    from logitless.ops.layers import fp8_mlp  # It imports Triton.

    return fp8_mlp


def _with_constant_update(output: LoraOutput) -> LoraOutput:
    base, xa, lora_b, scale = output
    return output if xa is None or lora_b is None else LoraOutput(base, xa.detach(), lora_b.detach(), scale)


_apply = direct_apply(_GateAndProject)
