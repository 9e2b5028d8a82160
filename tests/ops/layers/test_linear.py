"""Projections that share an input, as one autograd node."""

import pytest
import torch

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
