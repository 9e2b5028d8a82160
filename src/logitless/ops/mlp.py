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
from logitless.ops.links import Compute, apply_saving_first, result_or_link
from logitless.ops.low_rank import factor_gradients
from logitless.ops.products import as_matrix
from logitless.ops.recompute import saving_hooks
from logitless.ops.witness import Witness


def mlp(x: Tensor, first: Sequence[Linear], last: Linear, activation: str, witness: Witness | None = None) -> Tensor:
    """`first` are the projections to gate and to up, or one that packs them in that order."""
    inputs = sums(x, first, witness)

    def compute() -> Tensor:
        product = gated.product(inputs, activation)
        return last.result(product, last.down(product))

    scales, tensors = [last.scale, *[each.scale for each in inputs]], [part for each in inputs for part in each[:3]]
    return apply_saving_first(_Gating, compute, activation, scales, *last[:4], *tensors)


def _is_unseen() -> bool:
    """Whether no code but autograd's and checkpointing's can keep a tensor that is made and saved now."""
    hooks = saving_hooks()
    is_known = hooks is None or getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    return is_known and not torch._C._len_torch_dispatch_stack()


class _Gating(torch.autograd.Function):
    """Takes the last projection's four tensors, and the three of each input's sum."""

    @staticmethod
    def forward(ctx: Any, compute: Compute | None, activation: str, scales: list[float], *tensors: Any) -> Tensor:
        ctx.activation, ctx.scales, ctx.is_unseen = activation, scales, _is_unseen()
        ctx.save_for_backward(tensors[0], None, *tensors[2:])
        return result_or_link(compute, tensors[4], tensors[0].shape[0])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved, needs, (scale, *scales) = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.scales
        last, shape, dy = Linear._make([*saved[:4], scale]), (*dy.shape[:-1], saved[0].shape[1]), as_matrix(dy)
        inputs = [Sum._make([*saved[4 + 3 * at : 7 + 3 * at], scale]) for at, scale in enumerate(scales)]
        ddown, dproduct = last.down_gradient(dy), (dy @ last.weight).view(shape)
        dout = Sum(dproduct) if ddown is None else Sum(dproduct, ddown.view(*shape[:-1], ddown.shape[1]), saved[2].T)
        is_spare = ctx.is_unseen and _is_unseen() and not torch._C._autograd._get_current_graph_task_keep_graph()
        dinputs, product = gated.gradients(
            inputs, dout, ctx.activation, spare_inputs=is_spare, spare_dout=True, again=needs[0] or needs[2] or needs[3]
        )
        product = None if product is None else as_matrix(product)
        down = last.down(product) if product is not None and needs[3] else None
        results = last.gradients(needs, product, down, dy, ddown)
        for at, gradient in enumerate(dinputs):
            results += gradient, *factor_gradients(inputs[at], needs[5 + 3 * at :], as_matrix(gradient))
        return None, None, None, *results
