"""Projections that share an input, as one autograd node."""

import pytest
import torch

from logitless.ops.layers.projection import grad_bias
from tests.ops.layers.cases import check, shared_case


@pytest.mark.parametrize("ranks", [(0, 0, 0), (8, 0, 5), (0, 3, 0)], ids=str)
def test_linears(setup, ranks):
    ours, eager, tensors = shared_case(setup, ranks)
    check(setup, ours, eager, *tensors)


def test_an_unused_result_leaves_its_tensors_without_gradients(route):
    ours, eager, tensors = shared_case(route, (4, 4, 4))
    got, want = (
        torch.autograd.grad(q.sum() + v.mul_(2).square().sum(), tensors, allow_unused=True)
        for q, _, v in (ours(*tensors), eager(*tensors))
    )
    assert got[5:9] == (None,) * 4
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


def test_second_derivatives(route):
    ours, eager, tensors = shared_case(route, (4, 0, 2))

    def curvature(function):
        loss = sum(each.sin().sum() for each in function(*tensors))
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    for got, want in zip(curvature(ours), curvature(eager), strict=True):
        assert (got - want).norm() < 1e-5 * want.norm()


@pytest.mark.parametrize("tokens", [8192, 8193])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_bias_s_gradient_is_rounded_once(tokens, dtype):
    dy = torch.randint(-99, 100, (5, tokens), generator=torch.Generator().manual_seed(0)).T  # These add up exactly.
    torch.testing.assert_close(grad_bias(dy.to(dtype)), dy.sum(0).to(dtype), rtol=0, atol=0)
