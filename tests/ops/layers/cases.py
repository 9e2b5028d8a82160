"""Eager formulas of the layers, and the comparison of an op with them in fp64."""

import contextlib

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from logitless.ops.layers.dropout import draw, dropped
from logitless.ops.layers.glu import ACTIVATIONS
from logitless.ops.layers.linear import linears
from logitless.ops.layers.mlp import mlp
from logitless.ops.layers.projection import Lora, Projection
from logitless.ops.layers.weights import Dense
from tests.ops.setups import DEVICE


def normal(*shape, seed=0, size=1.0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * size


def eager_norm(x, weight=None, *, eps=1e-6, offset=0.0, residual=None):
    total = x if residual is None else x + residual
    wide = total.to(torch.promote_types(x.dtype, torch.float32))
    y = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    y = y if weight is None else (offset + weight) * y
    return y if residual is None else (y, total)


def eager_rope(q, k, cos, sin, *, unsqueeze_dim=1, interleaved=False):
    def one(x):
        x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = torch.stack([-second, first], -1).flatten(-2) if interleaved else torch.cat([-second, first], -1)
        return torch.cat([x * cos.unsqueeze(unsqueeze_dim) + turned * sin.unsqueeze(unsqueeze_dim), rest], -1)

    return one(q), one(k)


def eager_gated(activation):
    return lambda gate, up=None: (
        activation(gate) * up if up is not None else eager_gated(activation)(*gate.chunk(2, -1))
    )


GATED = {
    "swiglu": (logitless.swiglu, eager_gated(F.silu)),
    "geglu": (logitless.geglu, eager_gated(lambda x: F.gelu(x, approximate="tanh"))),
    "exact geglu": (lambda *tensors: logitless.geglu(*tensors, approximate="none"), eager_gated(F.gelu)),
}


def run(function, tensors, dtype):
    """The outputs and the gradients. The inputs and the incoming gradients must come through unchanged."""
    leaves = [each.detach().to(dtype).requires_grad_(each.requires_grad) for each in tensors]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = [normal(*each.shape, seed=7 + at).bfloat16().to(each) for at, each in enumerate(outputs)]
    before = [each.detach().clone() for each in (*leaves, *upstream)]
    gradients = torch.autograd.grad(outputs, [each for each in leaves if each.requires_grad], upstream)
    assert all(map(torch.equal, before, (*leaves, *upstream)))
    assert all(each.dtype == dtype for each in (*outputs, *gradients))
    return [each.detach().double() for each in (*outputs, *gradients)]


class LongMatmuls(TorchDispatchMode):
    """Adds up fp64 matmuls in long doubles. Otherwise a reference rounds as much as the fp64 result that it judges."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.mm.default or args[0].dtype != torch.float64:
            return op(*args, **(kwargs or {}))
        left, right = (each.detach().cpu().numpy().astype(np.longdouble) for each in args)
        return torch.from_numpy((left @ right).astype(np.float64)).to(args[0].device)


def check(setup, ours, eager, *tensors):
    """Each error against fp64 is at most twice eager torch's own, or a few roundings where those are in fp32."""
    with LongMatmuls() if setup.dtype == torch.float64 else contextlib.nullcontext():
        want, stock = (run(eager, tensors, dtype) for dtype in (torch.float64, setup.dtype))
    got = run(ours, tensors, setup.dtype)
    least = 4 * min(torch.finfo(setup.dtype).eps, torch.finfo(torch.float32).eps)
    for index, (mine, theirs, exact) in enumerate(zip(got, stock, want, strict=True)):
        error, allowed = ((each - exact).norm() / exact.norm() for each in (mine, theirs))
        assert error <= max(2 * allowed, least) < 0.05, f"result {index}: {error:.1e}, and eager {allowed:.1e}"


SCALES = 0.3, 2.0, 1.5


def projection(weight, bias, a, b, scale, dropout=None):
    return Projection(Dense(weight), bias, None if a is None else Lora(a, b, scale, dropout))


def seeded_dropout(p, seed=0):
    torch.manual_seed(seed)
    return draw(p, DEVICE) if p else None


@torch.no_grad()
def mask_of(dropout, shape):
    return dropped(torch.ones(shape, device=DEVICE), dropout) != 0


def eager_dropout(x, dropout):
    return x if dropout is None else x * mask_of(dropout, x.shape) / (1 - dropout.p)


def eager_linear(x, projection):
    weight, bias, lora = projection
    y = F.linear(x, weight.tensor, bias)
    return y if lora is None else y + F.linear(F.linear(eager_dropout(x, lora.dropout), lora.a), lora.b) * lora.scale


def eager_mlp(x, projections, activation):
    *first, last = projections
    gate, up = torch.cat([eager_linear(x, each) for each in first], -1).chunk(2, -1)
    return eager_linear(ACTIVATIONS[activation](gate) * up, last)


def layer_shapes(outputs, inputs, rank, bias):
    return [
        (outputs, inputs),
        (outputs,) if bias else None,
        *([(rank, inputs), (outputs, rank)] if rank else [None] * 2),
    ]


def mlp_case(setup, ranks, *, activation="silu", hidden=24, inner=130, function=mlp, **options):
    """Our function, eager's and their tensors. `ranks` has one for each projection, and two if the first is packed."""
    sizes = [(inner, hidden)] * 2 if len(ranks) == 3 else [(2 * inner, hidden)]
    return _case(setup, [*sizes, (hidden, inner)], ranks, function, eager_mlp, activation, **options)


def shared_case(setup, ranks, function=linears):
    """As `mlp_case`, for q, k and v."""

    def eager(x, projections):
        return tuple(eager_linear(x, each) for each in projections)

    return _case(setup, [(80, 48), (16, 48), (32, 48)], ranks, function, eager, bias=True)


def _case(setup, sizes, ranks, ours, eager, *arguments, bias=False, tokens=(3, 11), p=0.0):
    layers = [layer_shapes(*size, rank, bias) for size, rank in zip(sizes, ranks, strict=True)]
    shapes = [shape for layer in layers for shape in layer if shape]
    tensors = [normal(*shape, seed=1 + at, size=shape[-1] ** -0.5) for at, shape in enumerate(shapes)]
    dropouts = [seeded_dropout(p, at) for at in range(3)]

    def on_tensors(function):
        def call(x, *tensors):
            left = iter(tensors)
            projections = [
                projection(*(shape and next(left) for shape in each), SCALES[at], dropouts[at])
                for at, each in enumerate(layers)
            ]
            return function(x, projections, *arguments)

        return call

    x = normal(*tokens, sizes[0][1])
    return on_tensors(ours), on_tensors(eager), [setup.leaf(each) for each in (x, *tensors)]
