import pytest
import torch

from tests.ops.layers.cases import GATED, check, normal


@pytest.mark.parametrize("name", GATED)
@pytest.mark.parametrize("packed", [False, True])
def test_gated(setup, name, packed):
    tensors = [normal(2, 3, 2 * 1025, size=3)] if packed else [normal(2, 3, 1025, seed=at, size=3) for at in range(2)]
    check(setup, *GATED[name], *map(setup.leaf, tensors))


@pytest.mark.parametrize("name", GATED)
def test_gated_far_from_zero(route, name):
    gate = route.leaf(torch.tensor([[-1e4, -100, -20, 0, 20, 100, 1e4]]))
    check(route, *GATED[name], gate, route.leaf(normal(1, 7)))


def test_gated_strided(route):
    ours, eager = (lambda gate, up, f=f: f(gate.transpose(0, 2), up[..., 3:8]) for f in GATED["swiglu"])
    check(route, ours, eager, route.leaf(normal(5, 3, 4)), route.leaf(normal(4, 3, 9, seed=1)))
