"""Linear layers that share an input, as LoRA's base and first factor do.

Autograd would write each one's gradient of that input and then add them. Here each product adds to the last one's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels.sums import Sum
from logitless.ops.layer_route import is_readable, without_autocast
from logitless.ops.links import fill, new_link
from logitless.ops.low_rank import down_gradient, total, up_gradient
from logitless.ops.products import as_matrix
from logitless.ops.witness import Witness


class Linear(NamedTuple):
    """`x @ weight.T + bias + x @ first.T @ second.T * scale`. All have x's dtype."""

    weight: Tensor
    bias: Tensor | None
    first: Tensor | None = None
    second: Tensor | None = None
    scale: float = 1.0

    def down(self, x: Tensor) -> Tensor | None:
        return None if self.first is None else F.linear(x, self.first)

    def sum(self, base: Tensor, down: Tensor | None) -> Sum:
        return Sum(base, down, None if self.second is None else self.second.T, self.scale)

    def result(self, x: Tensor, down: Tensor | None) -> Tensor:
        """For use inside a Function, as are the rest."""
        return total(self.sum(F.linear(x, self.weight, self.bias), down))

    def down_gradient(self, dy: Tensor) -> Tensor | None:
        return None if self.second is None else down_gradient(dy, self.second.T, self.scale)

    def gradients(self, needs: Sequence[bool], x: Any, down: Any, dy: Tensor, ddown: Any) -> list[Tensor | None]:
        """Of the four tensors, where needed."""
        dsecond = up_gradient(dy, down, self.scale).T if needs[3] else None
        return [*_own_gradients(needs, x, dy, ddown), dsecond]


def adapted(x: Tensor, linear: Linear, witness: Witness | None) -> Tensor:
    """A layer with LoRA. A `witness` is checked before any gradient is computed."""
    with torch.no_grad():
        down = linear.down(x)
    return fill(_Adapted.apply(x, down, witness, *linear), lambda: linear.result(x, down))


def sums(x: Tensor, linears: Sequence[Linear], witness: Witness | None) -> list[Sum]:
    """Each layer's result, with its update left for the next kernel to add."""
    results = _Shared.apply(x, witness, *(tensor for each in linears for tensor in each[:3]))
    return [each.sum(*results[2 * index : 2 * index + 2]) for index, each in enumerate(linears)]


def _own_gradients(needs: Sequence[bool], x: Any, dy: Tensor, ddown: Any) -> list[Tensor | None]:
    """Of a layer's weight, bias and first factor."""
    return [
        as_matrix(dy).T @ as_matrix(x) if needs[0] else None,
        as_matrix(dy).sum(0) if needs[1] else None,
        as_matrix(ddown).T @ as_matrix(x) if needs[2] else None,
    ]


def _input_gradient(pairs: Sequence[tuple[Any, Any]]) -> Tensor:
    """The sum of each `gradient @ weight`. The thin ones come first, as a large product hides the time of adding."""
    (dy, weight), *rest = sorted((pair for pair in pairs if pair[1] is not None), key=lambda pair: pair[1].shape[0])
    dx = as_matrix(dy) @ weight
    for dy, weight in rest:
        # A batch of gradients, or one that is a subclass, has no product in place.
        dx = dx.addmm_(as_matrix(dy), weight) if is_readable(dy) else dx + as_matrix(dy) @ weight
    return dx.view(*dy.shape[:-1], weight.shape[1])


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, witness: Witness | None, *linear: Any) -> Tensor:
        ctx.witness, ctx.scale = witness, linear[4]
        ctx.save_for_backward(x, down, linear[0], None, *linear[2:4])
        return new_link(x, linear[0].shape[0])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        if ctx.witness is not None:
            ctx.witness.check()
        x, down, *tensors = ctx.saved_tensors
        linear = Linear._make([*tensors, ctx.scale])
        down = linear.down(x) if torch.is_grad_enabled() else down  # A second derivative needs its graph.
        ddown = linear.down_gradient(dy)
        dx = _input_gradient([(dy, linear.weight), (ddown, linear.first)]) if ctx.needs_input_grad[0] else None
        return dx, None, None, *linear.gradients(ctx.needs_input_grad[3:], x, down, dy, ddown), None


class _Shared(torch.autograd.Function):
    """From x and each layer's weight, bias and first factor, to each layer's base and down."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, witness: Witness | None, *tensors: Any) -> Any:
        linears = [Linear(*tensors[at : at + 3]) for at in range(0, len(tensors), 3)]
        trains = any(ctx.needs_input_grad[2:])
        ctx.witness = witness if trains else None
        ctx.save_for_backward(x if trains else None, *(w for each in linears for w in (each.weight, each.first)))
        return tuple(y for each in linears for y in (F.linear(x, each.weight, each.bias), each.down(x)))

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *dys: Any) -> Any:
        if ctx.witness is not None:
            ctx.witness.check()
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        own = [_own_gradients(needs[3 * at :], x, *dys[2 * at : 2 * at + 2]) for at in range(len(dys) // 2)]
        dx = _input_gradient(list(zip(dys, weights, strict=True))) if ctx.needs_input_grad[0] else None
        return dx, None, *(gradient for each in own for gradient in each)
