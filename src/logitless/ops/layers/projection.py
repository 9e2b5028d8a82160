"""Linear layers that share an input, as LoRA's base and first factor do.

Autograd would write each one's gradient of that input and then add them. Here each product adds to the last one's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels.layers.types import LoraOutput
from logitless.ops.backend import is_readable, without_autocast
from logitless.ops.layers.lora import add_low_rank, scaled_product, total
from logitless.ops.layers.saving import Compute, Witness, apply_saving_first, result_or_link
from logitless.ops.matmul import as_matrix


class Linear(NamedTuple):
    """`x @ weight.T + bias + x @ first.T @ second.T * scale`. All have x's dtype."""

    weight: Tensor
    bias: Tensor | None
    first: Tensor | None = None
    second: Tensor | None = None
    scale: float = 1.0

    def down(self, x: Tensor) -> Tensor | None:
        return None if self.first is None else F.linear(x, self.first)

    def result(self, x: Tensor, down: Tensor | None) -> Tensor:
        """For use inside a Function, as are the rest."""
        return total(LoraOutput(F.linear(x, self.weight, self.bias), down, self.second, self.scale))

    def down_gradient(self, dy: Tensor) -> Tensor | None:
        return None if self.second is None else scaled_product(dy, self.second, self.scale)

    def gradients(self, needs: Sequence[bool], x: Any, down: Any, dy: Tensor, ddown: Any) -> list[Tensor | None]:
        """Of the four tensors, where needed, from matrices."""
        return [*_own_gradients(needs, x, dy, ddown), scaled_product(dy.T, down, self.scale) if needs[3] else None]


def adapted(x: Tensor, linear: Linear, witness: Witness | None) -> Tensor:
    """A layer with LoRA. A `witness` is checked before any gradient is computed."""
    weight, bias, first, second, scale = linear
    assert first is not None and second is not None
    if torch.is_grad_enabled() and not (first.requires_grad or weight.requires_grad):  # Then x need not be saved.
        return add_low_rank(lambda: F.linear(x, weight, bias), F.linear(x, first), second.T, scale)
    with torch.no_grad():
        down = linear.down(x)
    return apply_saving_first(_Adapted, lambda: linear.result(x, down), x, down, witness, *linear)


def sums(x: Tensor, linears: Sequence[Linear], witness: Witness | None) -> list[LoraOutput]:
    """Each layer's result, with its update left for the next kernel to add."""
    results = _Shared.apply(x, witness, *[tensor for each in linears for tensor in each[:3]])
    return [
        LoraOutput(results[2 * at], results[2 * at + 1], each.second, each.scale) for at, each in enumerate(linears)
    ]


def _own_gradients(needs: Sequence[bool], x: Any, dy: Any, ddown: Any) -> list[Tensor | None]:
    """Of a layer's weight, bias and first factor."""
    return [dy.T @ x if needs[0] else None, dy.sum(0) if needs[1] else None, ddown.T @ x if needs[2] else None]


def _input_gradient(pairs: Sequence[tuple[Any, Any]]) -> Tensor:
    """The sum of each `gradient @ weight`. Give the thin ones first, as a large product hides the time of adding."""
    (dy, weight), *rest = [pair for pair in pairs if pair[1] is not None]
    dx = dy @ weight
    for dy, weight in rest:
        # A batch of gradients, or one that is a subclass, has no product in place.
        dx = dx.addmm_(dy, weight) if is_readable(dy) else dx + dy @ weight
    return dx


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Compute | None, x: Tensor, down: Tensor, witness: Any, *linear: Any) -> Tensor:
        weight, _, first, second, ctx.scale = linear
        ctx.witness = witness
        ctx.save_for_backward(x, down, weight, first, second)
        return result_or_link(compute, x, weight.shape[0])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        if ctx.witness is not None:
            ctx.witness.check()
        (x, down, weight, first, second), needs = ctx.saved_tensors, ctx.needs_input_grad
        linear, rows, dy = Linear(weight, None, first, second, ctx.scale), as_matrix(x), as_matrix(dy)
        down = linear.down(rows) if torch.is_grad_enabled() else as_matrix(down)  # A second derivative needs its graph.
        ddown = linear.down_gradient(dy)
        dx = _input_gradient([(ddown, first), (dy, weight)]).view(x.shape) if needs[1] else None
        return None, dx, None, None, *linear.gradients(needs[4:], rows, down, dy, ddown), None


class _Shared(torch.autograd.Function):
    """From x and each layer's weight, bias and first factor, to each layer's base and down."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, witness: Witness | None, *tensors: Any) -> Any:
        weights, firsts, needs = tensors[::3], tensors[2::3], ctx.needs_input_grad[2:]
        needs_x = any(needs[::3]) or any(needs[2::3])
        ctx.witness, ctx.shape = witness if needs_x else None, x.shape
        ctx.save_for_backward(x if needs_x else None, *firsts, *weights)
        results: list[Tensor | None] = []
        for weight, bias, first in zip(weights, tensors[1::3], firsts, strict=True):
            results += F.linear(x, weight, bias), None if first is None else F.linear(x, first)
        return tuple(results)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.witness is not None:
            ctx.witness.check()
        (x, *firsts_and_weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        x, *matrices = [each if each is None else as_matrix(each) for each in (x, *gradients)]
        dys, ddowns, results = matrices[::2], matrices[1::2], []
        for at, dy in enumerate(dys):
            results += _own_gradients(needs[2 + 3 * at :], x, dy, ddowns[at])
        pairs = list(zip(ddowns + dys, firsts_and_weights, strict=True))
        return _input_gradient(pairs).view(ctx.shape) if needs[0] else None, None, *results
