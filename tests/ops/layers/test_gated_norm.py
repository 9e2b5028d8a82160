import pytest
import torch
import torch.nn.functional as F

from logitless.ops.layers.gated_norm import GatedNorm, gated_norm
from tests.ops.layers.cases import check, eager_norm, normal


def functions(gate_first, silu, size):
    """The gate is a slice of a wider projection, as in Mamba."""

    def ours(x, wide, weight):
        return gated_norm(x, wide[..., 8:], weight, GatedNorm(1e-6, 0.0, gate_first, silu, size, x.dtype))

    def eager(x, wide, weight):
        factor = (F.silu if silu else torch.sigmoid)(wide[..., 8:].to(torch.promote_types(x.dtype, torch.float32)))
        y = eager_norm((x * factor if gate_first else x).unflatten(-1, (-1, size))).flatten(-2).to(x.dtype) * weight
        return y if gate_first else (y * factor).to(x.dtype)

    return ours, eager


def inputs(setup):
    return [setup.leaf(normal(*shape, seed=at)) for at, shape in enumerate([(3, 50, 72), (3, 50, 80), (72,)])]


@pytest.mark.parametrize("form", [(False, True, 72), (True, True, 24), (False, False, 36)], ids=str)
def test_against_fp64(setup, form):
    check(setup, *functions(*form), *inputs(setup))


def test_a_frozen_weight_and_a_second_derivative(route):
    x, wide, weight = inputs(route)
    check(route, *functions(True, True, 24), x, wide, weight.detach())

    def second(function):
        (dx,) = torch.autograd.grad(function(x, wide * x[..., :1], weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, wide, weight])

    for got, want in zip(*map(second, functions(True, True, 24)), strict=True):
        assert (got - want).norm() < 1e-4 * want.norm()
