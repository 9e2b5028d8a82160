import pytest
import torch

import logitless
from tests.ops.layers.cases import check, eager_norm, normal
from tests.ops.setups import DEVICE


@pytest.mark.parametrize(("shape", "offset"), [((3, 50, 96), 0.0), ((7, 1), 0.0), ((5, 4097), 1.0), ((2, 8200), 1.0)])
def test_rms_norm(setup, shape, offset):
    x, weight = setup.leaf(normal(*shape, size=0.5)), setup.leaf(normal(shape[-1], seed=1))
    options = {"eps": 0.1, "offset": offset}
    check(setup, lambda *t: logitless.rms_norm(*t, **options), lambda *t: eager_norm(*t, **options), x, weight)


def test_rms_norm_with_a_residual(setup):
    x, weight, residual = (setup.leaf(normal(*shape, seed=at)) for at, shape in enumerate([(9, 40), (40,), (40, 9)]))
    ours, eager = (lambda x, w, r, f=f: f(x, w, residual=r.T) for f in (logitless.rms_norm, eager_norm))
    check(setup, ours, eager, x, weight, residual)


@pytest.mark.parametrize("view", [lambda x: x.transpose(1, 2), lambda x: x[:, ::2, :, :8], lambda x: x.transpose(2, 3)])
@pytest.mark.parametrize("weight", ["trained", "frozen", "absent"])
def test_rms_norm_of_strided_heads(route, view, weight):
    x = route.leaf(normal(2, 5, 3, 16))
    scale = route.leaf(normal(view(x).shape[-1], seed=1)).requires_grad_(weight == "trained")
    ours, eager = (lambda x, *w, f=f: f(view(x), *w, eps=0.0) for f in (logitless.rms_norm, eager_norm))
    check(route, ours, eager, x, *([] if weight == "absent" else [scale]))


def test_rms_norm_rounds_to_the_dtype_asked_for(route):
    x, weight = normal(6, 32).to(DEVICE, torch.bfloat16).requires_grad_(), route.leaf(normal(32, seed=1))
    y = logitless.rms_norm(x, weight, dtype=torch.float32)
    torch.testing.assert_close(y, eager_norm(x.float(), weight))
    assert [each.dtype for each in torch.autograd.grad(y.sum(), (x, weight))] == [torch.bfloat16, torch.float32]
