"""A joined MLP on one tile of tokens at a time, as one autograd node that saves only its input.

The backward pass computes a tile's gate and up again. In a checkpointed layer that is no extra work, since the layer's
own recomputation stops before this node's output. The weights' gradients are added up in fp32 and delivered once.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.compat.autograd import direct_apply
from logitless.ops.backend import upcast
from logitless.ops.layers.formulas import gradients_of_formula
from logitless.ops.layers.linear import project_all, project_all_backward, take_call
from logitless.ops.layers.mlp import mlp, mlp_backward, mlp_forward
from logitless.ops.layers.parameters import save, saved
from logitless.ops.layers.projection import (
    PerTensor,
    Projection,
    by_projection,
    flatten,
    operands,
    rows,
    spec_of,
    unflatten,
)
from logitless.ops.layers.saving import Deferred, VersionGuard, apply_saving_first, now_or_later, without_autocast

_ROW_MULTIPLE = 128


def mlp_in_tiles(
    x: Tensor, projections: Sequence[Projection], activation: str, guard: VersionGuard | None, tile: int
) -> Tensor:
    """Compute what `mlp` does, with the same dropout masks, on at most `tile` tokens at a time."""
    tensors = [tensor for each in projections for tensor in flatten(each)]
    return apply_saving_first(_apply, x, projections, activation, guard, tile, *tensors)


def _tiles(tokens: int, tile: int, projections: Sequence[Projection]) -> Iterator[tuple[slice, list[Projection]]]:
    """Cut the tokens into tiles of nearly one size, so that each finds the last one's memory."""
    count = -(-tokens // tile)
    size = min(tile, -(-tokens // (count * _ROW_MULTIPLE)) * _ROW_MULTIPLE)
    for start in range(0, tokens, size):
        yield slice(start, start + size), [_from_row(each, start) for each in projections]


def _from_row(projection: Projection, start: int) -> Projection:
    """Move a dropout mask on. The kernels hash a row's index plus the seed's first and last entries."""
    if (lora := projection.lora) is None or lora.dropout is None:
        return projection
    seed = lora.dropout.seed.clone()
    seed[::2] += start
    return projection._replace(lora=lora._replace(dropout=lora.dropout._replace(seed=seed)))


def _forward(x: Tensor, projections: Sequence[Projection], activation: str, tile: int) -> Tensor:
    y = x.new_empty(*x.shape[:-1], projections[-1].weight.outputs)
    inputs, outputs = rows(x), rows(y)
    for span, (*gate_up, down) in _tiles(len(inputs), tile, projections):
        outputs[span] = mlp_forward(project_all(inputs[span], gate_up), down, activation)
    return y


def _backward(
    x: Tensor, projections: Sequence[Projection], activation: str, tile: int, dy: Tensor, needs: Sequence[bool]
) -> list[Any]:
    """Return the gradients of x and of the projections' tensors, where `needs` has True."""
    dx, totals = x.new_empty(x.shape) if needs[0] else None, list[Any]([None] * (len(needs) - 1))
    inputs, upstream, grouped = rows(x), rows(dy), by_projection(needs[1:])
    for span, moved in _tiles(len(inputs), tile, projections):
        dpart, found = _tile_backward(inputs[span], moved, activation, upstream[span], grouped, needs[0])
        if dx is not None:
            rows(dx)[span] = dpart
        for at, each in enumerate(tensor for four in found for tensor in four):
            if each is not None:
                totals[at] = upcast(each) if totals[at] is None else totals[at].add_(each)
        del dpart, found
    return [dx, *totals]


def _tile_backward(
    x: Tensor, projections: list[Projection], activation: str, dy: Tensor, needs: list[PerTensor], needs_dx: bool
) -> tuple[Any, list[PerTensor]]:
    (*inputs, down), scales = projections, list[Tensor]()
    gate_up = project_all(x, inputs)
    dys, ddown = mlp_backward(gate_up, down, activation, dy, needs[-1], True, scales)
    xas = [each.xa for each in gate_up]
    dx, found = project_all_backward(inputs, needs[:-1], x, xas, dys, needs_dx, scales.pop() if scales else None)
    return dx, [*found, ddown]


class _Tiles(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, later: Deferred, x: Tensor, projections: Any, activation: str, guard: Any, tile: int, *_: Any
    ) -> Any:
        ctx.device, ctx.call = x.device, (list(map(spec_of, projections)), activation, guard, tile)
        save(ctx, [x, *(tensor for each in projections for tensor in operands(each))])
        width = projections[-1].weight.outputs
        return (now_or_later(later, lambda: _forward(x, projections, activation, tile), x, width),)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        specs, activation, guard, tile = take_call(ctx)
        if guard is not None:
            guard.check()
        needs, inputs = (ctx.needs_input_grad[1], *ctx.needs_input_grad[6:]), saved(ctx)

        def projections(tensors: Sequence[Any]) -> list[Projection]:
            return list(map(unflatten, specs, by_projection(tensors)))

        if torch.is_grad_enabled():  # A second derivative keeps every tile's graph, so tiles would save nothing.
            found = gradients_of_formula(lambda x, *rest: mlp(x, projections(rest), activation), inputs, needs, dy)
        else:
            found = _backward(inputs[0], projections(inputs[1:]), activation, tile, dy, needs)
        return None, found[0], None, None, None, None, *found[1:]


_apply = direct_apply(_Tiles)
