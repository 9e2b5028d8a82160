"""A whole gated MLP from its weights, with or without LoRA, in one pass over its wide tensors each way.

The forward keeps only gate and up. The backward's pass writes their gradients in their place, and the product, which
the last projection's gradient needs, in place of its own gradient. So three wide tensors exist at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.kernels.sums import Sum
from logitless.ops import gated
from logitless.ops.layer_route import without_autocast
from logitless.ops.linear import Linear, sums
from logitless.ops.links import fill, new_link
from logitless.ops.low_rank import down_gradient, up_gradient
from logitless.ops.recompute import saving_hooks
from logitless.ops.witness import Witness


def mlp(x: Tensor, first: Sequence[Linear], last: Linear, activation: str, witness: Witness | None = None) -> Tensor:
    """`first` are the projections to gate and to up, or one that packs them in that order."""
    inputs = sums(x, first, witness)

    def compute() -> Tensor:
        product = gated.product(inputs, activation)
        return last.result(product, last.down(product))

    scales = [each.scale for each in inputs], last.scale
    return fill(_Gating.apply(activation, scales, *last[:4], *(part for each in inputs for part in each[:3])), compute)


def _is_unseen() -> bool:
    """Whether no code but autograd's and checkpointing's can keep a tensor that is made and saved now."""
    hooks = saving_hooks()
    is_known = hooks is None or getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    return is_known and not torch._C._len_torch_dispatch_stack()


class _Gating(torch.autograd.Function):
    """From the last projection's four tensors, and the three of each input's sum, to a link."""

    @staticmethod
    def forward(ctx: Any, activation: str, scales: Any, *tensors: Any) -> Tensor:
        ctx.activation, ctx.scales, ctx.is_unseen = activation, scales, _is_unseen()
        ctx.save_for_backward(tensors[0], None, *tensors[2:])
        return new_link(tensors[4], tensors[0].shape[0])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved, needs, (scales, last_scale) = ctx.saved_tensors, ctx.needs_input_grad[2:], ctx.scales
        last = Linear._make([*saved[:4], last_scale])
        inputs = [Sum._make([*saved[4 + 3 * at : 7 + 3 * at], scale]) for at, scale in enumerate(scales)]
        ddown = last.down_gradient(dy)
        is_spare = ctx.is_unseen and _is_unseen() and not torch._C._autograd._get_current_graph_task_keep_graph()
        dinputs, product = gated.gradients(
            inputs,
            Sum(dy @ last.weight, ddown, last.first),
            ctx.activation,
            spare_inputs=is_spare,
            spare_dout=True,
            again=needs[0] or needs[2] or needs[3],
        )
        down = last.down(product) if product is not None and needs[3] else None
        results = last.gradients(needs, product, down, dy, ddown)
        for at, (each, gradient) in enumerate(zip(inputs, dinputs, strict=True)):
            results += _sum_gradients(each, needs[4 + 3 * at :], gradient)
        return None, None, *results


def _sum_gradients(each: Sum, needs: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
    if each.down is None or each.up is None:
        return [gradient, None, None]
    ddown = down_gradient(gradient, each.up, each.scale) if needs[1] else None
    return [gradient, ddown, up_gradient(gradient, each.down, each.scale) if needs[2] else None]
