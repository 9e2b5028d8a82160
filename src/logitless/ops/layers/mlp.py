"""A whole gated MLP from its weights, with or without LoRA, in one pass over its wide tensors each way.

The forward keeps only gate and up. The backward's pass writes their gradients in their place, and the product, which
the last projection's gradient needs, in place of its own gradient. So three wide tensors exist at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.kernels.layers.types import LoraOutput
from logitless.ops.backend import without_autocast
from logitless.ops.layers import glu as gated
from logitless.ops.layers.lora import factor_gradients
from logitless.ops.layers.projection import Linear, sums
from logitless.ops.layers.saving import Compute, Witness, apply_saving_first, result_or_link, saving_hooks
from logitless.ops.matmul import as_matrix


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


def _in_threes(values: Sequence[Any]) -> list[Sequence[Any]]:
    return [values[start : start + 3] for start in range(0, len(values), 3)]


class _Gating(torch.autograd.Function):
    """Takes the last projection's four tensors, and then the three of each input's sum."""

    @staticmethod
    def forward(ctx: Any, compute: Compute | None, activation: str, scales: list[float], *tensors: Any) -> Tensor:
        weight, _, first, second, gate, *rest = tensors
        ctx.activation, ctx.scales, ctx.is_unseen = activation, scales, _is_unseen()
        ctx.save_for_backward(weight, first, second, gate, *rest)
        return result_or_link(compute, gate, weight.shape[0])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        (weight, first, second, *parts), (scale, *scales) = ctx.saved_tensors, ctx.scales
        last_needs, input_needs = ctx.needs_input_grad[3:7], _in_threes(ctx.needs_input_grad[7:])
        last, shape, dy = Linear(weight, None, first, second, scale), dy.shape[:-1], as_matrix(dy)
        inputs = [LoraOutput._make([*each, scale]) for each, scale in zip(_in_threes(parts), scales, strict=True)]
        # The graph of a second derivative saves gate and up itself, and may outlast this node's.
        ctx.is_unseen = ctx.is_unseen and _is_unseen() and not torch.is_grad_enabled()
        is_spare = ctx.is_unseen and not torch._C._autograd._get_current_graph_task_keep_graph()
        ddown, dproduct = last.down_gradient(dy), (dy @ weight).view(*shape, weight.shape[1])
        dout = (
            LoraOutput(dproduct) if ddown is None else LoraOutput(dproduct, ddown.view(*shape, first.shape[0]), first.T)
        )
        dinputs, product = gated.gradients(
            inputs, dout, ctx.activation, spare_inputs=is_spare, spare_dout=True, again=any(last_needs)
        )
        product = None if product is None else as_matrix(product)
        down = last.down(product) if product is not None and last_needs[3] else None
        results = last.gradients(last_needs, product, down, dy, ddown)
        for each, needs, gradient in zip(inputs, input_needs, dinputs, strict=True):
            results += gradient, *factor_gradients(each, needs[1:], as_matrix(gradient))
        return None, None, None, *results
