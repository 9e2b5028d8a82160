"""The distances' kernel and their plain torch, against autograd in fp64."""

import pytest
import torch

from logitless.ops.backend import force_route
from logitless.ops.head.distance import Distance, distance
from tests.ops.setups import DEVICE


def jsd(x, y):
    log_m = (0.7 * x.exp() + 0.3 * y.exp()).log()
    return 0.7 * x.exp() * (x - log_m) + 0.3 * y.exp() * (y - log_m)


FORMULAS = {
    "kl": lambda x, y: y * (y.clamp(min=1e-4).log() - x),
    "forward_kl": lambda x, y: y.exp() * (y - x),
    "reverse_kl": lambda x, y: x.exp() * (x - y),
    "jsd": jsd,
    "tvd": lambda x, y: (x - y).abs() / 2,
}


@pytest.fixture(params=["torch", "general"], autouse=True)
def each_route(request):
    with force_route(request.param):
        yield


def distributions(kind, dtype):
    """Rows that are longer than a block, with strides."""
    logits = torch.randn(2, 1300, 2, 3, generator=torch.Generator().manual_seed(0)).movedim(1, -1)
    x, y = (2 * logits).to(DEVICE).log_softmax(-1).to(dtype).transpose(1, 2)
    return x.exp() if kind == "tvd" else x, y.exp() if kind in ("kl", "tvd") else y


@pytest.mark.parametrize(("summed", "dtype"), [(True, torch.float32), (False, torch.float16)])
@pytest.mark.parametrize("kind", FORMULAS)
def test_values_and_gradients(kind, summed, dtype):
    x, y = distributions(kind, dtype)
    counted, exact = torch.tensor([[True, False], [True, True], [False, True]], device=DEVICE), x.double()
    want = FORMULAS[kind](exact.requires_grad_(), y.double()) * counted[..., None]
    want = want.sum(-1) if summed else want
    x = x.masked_fill(~counted[..., None], torch.nan).requires_grad_()
    got = distance(x, y, Distance(kind, 0.3, 1e-4), counted, summed=summed)
    upstream = torch.linspace(50, 100, want.numel(), device=DEVICE).view(want.shape)
    got.backward(upstream), want.backward(upstream.double())
    assert got.dtype == torch.float32 and (got - want).norm() < 2e-6 * want.norm()
    assert (x.grad - exact.grad).norm() < max(2e-6, torch.finfo(dtype).eps) * exact.grad.norm()


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("kind", ["kl", "jsd"])
def test_compiled(kind, summed):
    x, y = distributions(kind, torch.float32)
    counted = torch.tensor([[True, False], [True, True], [False, True]], device=DEVICE)
    x[..., 0], y[..., 0] = -torch.inf, 0 if kind == "kl" else -torch.inf
    x, found = x.masked_fill(~counted[..., None], torch.nan).requires_grad_(), []
    torch.compiler.reset()
    for function in (distance, torch.compile(distance, fullgraph=True, backend="aot_eager")):
        value = function(x, y, Distance(kind), counted, summed=summed)
        found.append((value, torch.autograd.grad(1000 * value.sum(), x)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["kl", "forward_kl", "reverse_kl", "jsd"])
def test_an_entry_that_both_rule_out_adds_nothing(kind):
    x, y = distributions(kind, torch.float32)
    want = distance(x[..., 1:], y[..., 1:], Distance(kind))
    x[..., 0], y[..., 0] = -torch.inf, 0 if kind == "kl" else -torch.inf
    got = distance(x.requires_grad_(), y, Distance(kind))
    got.sum().backward()
    torch.testing.assert_close(got, want)
    assert not x.grad[..., 0].any() and x.grad.isfinite().all()
