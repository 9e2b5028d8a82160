"""The experts as a model's eager code computes them, and inputs for both that and the op."""

import torch
import torch.nn.functional as F

from logitless.kernels.layers.experts_types import Gate
from logitless.ops.layers.experts.mixture import mix
from logitless.ops.layers.experts.stacks import Stack
from tests.ops.layers.cases import normal
from tests.ops.setups import DEVICE

SWIGLU = Gate()
GPT_OSS = Gate("silu", interleaved=True, limit=1.5, alpha=1.702, offset=1.0)
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def eager_gating(z, gate):
    if gate.activation == "relu2":
        return F.relu(z) ** 2
    first, up = (z[:, ::2], z[:, 1::2]) if gate.interleaved else z.chunk(2, -1)
    if gate.limit is not None:
        first, up = first.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
    activated = first * torch.sigmoid(gate.alpha * first) if gate.alpha != 1 else ACTIVATIONS[gate.activation](first)
    return (up + gate.offset) * activated


def eager_experts(x, chosen, weights, gate_up, down, gate, dtype=None):
    def merged(stack):
        weight = stack.weight.mT if stack.transposed else stack.weight
        weight = weight if stack.a is None else weight + stack.scale * stack.b @ stack.a
        return zip(weight.unbind(), [None] * len(weight) if stack.bias is None else stack.bias.unbind(), strict=True)

    out = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(merged(gate_up), merged(down), strict=True)):
        tokens, choices = torch.where(chosen == expert)
        y = F.linear(eager_gating(F.linear(x[tokens], *first), gate), *second)
        out = out.index_add(0, tokens, y * weights[tokens, choices, None])
    return out


def choices(tokens, experts, top_k, seed=0):
    """Distinct experts for each token, the first ones more often. Nobody chooses the last but one."""
    scores = normal(tokens, experts, seed=seed) - torch.linspace(0, 2, experts)
    scores[:, -2] = -torch.inf
    return scores.topk(top_k).indices.to(DEVICE)


def experts_case(
    setup, gate=SWIGLU, *, ranks=(0, 0), bias=False, transposed=False, sizes=(37, 24, 40, 5, 2), chosen=None
):
    """Our function, eager's and their tensors. `sizes` are tokens, hidden, inner, experts and top_k."""
    tokens, hidden, inner, count, top_k = sizes
    chosen = choices(tokens, count, top_k) if chosen is None else chosen
    stacks = [
        [
            ((inputs, outputs) if transposed else (outputs, inputs), inputs),
            ((outputs,), 4) if bias else None,
            ((rank, inputs), inputs) if rank else None,
            ((outputs, rank), 4 * rank) if rank else None,
        ]
        for outputs, inputs, rank in ((gate.parts * inner, hidden, ranks[0]), (hidden, inner, ranks[1]))
    ]
    random = torch.Generator(DEVICE).manual_seed(3)
    present = [each for stack in stacks for each in stack if each]
    tensors = [setup.leaf(normal(tokens, hidden)), setup.leaf(normal(tokens, top_k, seed=1).sigmoid())]
    tensors += [
        setup.leaf(torch.randn(count, *shape, generator=random, device=DEVICE) * terms**-0.5)
        for shape, terms in present
    ]

    def on_tensors(function):
        def call(x, weights, *tensors):
            left = iter(tensors)
            both = [
                Stack(*(each and next(left) for each in stack), scale, transposed)
                for stack, scale in zip(stacks, (0.7, 2.0), strict=True)
            ]
            return function(x, chosen, weights, *both, gate, x.dtype)

        return call

    return on_tensors(mix), on_tensors(eager_experts), tensors
