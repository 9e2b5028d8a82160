"""The experts in plain torch, which autograd differentiates any number of times. It loops over them on the host."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels.layers.experts_types import Gate, Routing
from logitless.ops.backend import upcast
from logitless.ops.layers.experts.stacks import Stack
from logitless.ops.layers.glu import ACTIVATIONS


def gated(z: Tensor, gate: Gate) -> Tensor:
    """Map `z` `[..., parts * width]` to `[..., width]`."""
    if gate.parts == 1:
        return F.relu(z).square()
    first, up = (z[..., ::2], z[..., 1::2]) if gate.interleaved else z.chunk(2, -1)
    if gate.limit is not None:
        first, up = first.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
    activated = ACTIVATIONS[gate.activation](first) if gate.alpha == 1 else first * torch.sigmoid(first * gate.alpha)
    return activated * (up + gate.offset if gate.offset else up)


def formula(x: Tensor, routing: Routing, weights: Tensor, gate_up: Stack, down: Stack, gate: Gate) -> Tensor:
    """Map x `[tokens, hidden]` to the sum of its experts' outputs, times `weights` `[tokens, top_k]`."""
    (tokens, top_k), starts = routing.rows.shape, routing.starts.tolist()
    counts = [end - start for start, end in itertools.pairwise(starts)]
    slots = routing.slots[: starts[-1]]
    # Each slot is read once, so the backward pass has no sum whose order could vary.
    rows = x.repeat_interleave(top_k, 0).index_select(0, slots)
    y = _project(gated(_project(rows, counts, gate_up), gate), counts, down)
    y = upcast(y) * weights.flatten().index_select(0, slots)[:, None]
    y = y.new_zeros(tokens * top_k, y.shape[1]).index_copy(0, slots, y)
    return y.view(tokens, top_k, y.shape[1]).sum(1).to(x.dtype)


def _project(x: Tensor, counts: list[int], stack: Stack) -> Tensor:
    y = _each(x, counts, stack.matrices(x.dtype), stack.bias)
    return y if stack.a is None else y + _each(_each(x, counts, stack.a), counts, stack.b) * stack.scale


def _each(x: Tensor, counts: list[int], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    biases = [None] * len(counts) if bias is None else bias.unbind()
    return torch.cat([F.linear(*each) for each in zip(x.split(counts), weight.unbind(), biases, strict=True)])
