"""What holds for all the layer ops."""

import pytest
import torch

import logitless
from tests.ops.layers.cases import check, normal
from tests.ops.setups import DEVICE


def block(x, weight, cos, sin):
    """Every op, one after another."""
    y, total = logitless.rms_norm(x, weight, residual=x.flip(0))
    q, k = logitless.rope(y, total, cos, sin)
    return logitless.swiglu(q, k) + logitless.geglu(torch.cat([k, q], -1))


def block_inputs(route):
    return route.leaf(normal(2, 2, 3, 4)), route.leaf(normal(4, seed=1)), *normal(2, 1, 3, 4, seed=2).to(DEVICE)


def test_second_derivatives(route):
    x, weight, cos, sin = block_inputs(route)

    def curvature(first):
        return torch.autograd.grad(first.square().sum(), (x, weight))

    got = curvature(torch.autograd.grad(block(x, weight, cos, sin).square().sum(), x, create_graph=True)[0])
    # torch.func takes the plain formulas.
    want = curvature(torch.func.grad(lambda x: block(x, weight, cos, sin).square().sum())(x))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


def test_compiled_equals_eager(route):
    check(route, torch.compile(block, fullgraph=True, backend="aot_eager"), block, *block_inputs(route))


def test_a_second_backward_gives_the_same(route):
    x, weight, cos, sin = block_inputs(route)
    loss = block(x, weight, cos, sin).square().sum()
    first, second = (torch.autograd.grad(loss, (x, weight), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_gradient_without_memory_of_its_own_never_reaches_a_kernel(route):
    x, weight, cos, sin = block_inputs(route)
    output = block(x, weight, cos, sin)
    upstream = normal(2, *output.shape).to(DEVICE)
    (got,) = torch.autograd.grad(output, x, upstream, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close(got[1], torch.autograd.grad(output, x, upstream[1])[0], rtol=1e-4, atol=1e-4)


def test_no_tokens(route):
    x, weight, cos, sin = block_inputs(route)
    block(x[:, :, :0], weight, cos[:, :0], sin[:, :0]).sum().backward()
    assert weight.grad.tolist() == [0] * 4


X, HEADS, TABLE = torch.zeros(3, 8), torch.zeros(2, 4, 3, 8), torch.zeros(1, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: logitless.rms_norm(X, torch.zeros(7)), r"weight must have shape \[8\], got \[7\]"),
        (lambda: logitless.rms_norm(X.long()), "torch.int64"),
        (lambda: logitless.rms_norm(X, eps=-1), "got -1"),
        (lambda: logitless.rms_norm(X, offset=1), "offset=1"),
        (lambda: logitless.rms_norm(X, dtype="bf16"), "'bf16'"),
        (lambda: logitless.rms_norm(X, residual=X.half()), "residual is torch.float16"),
        (lambda: logitless.swiglu(X, X[:2]), r"up must have shape \[3, 8\], got \[2, 8\]"),
        (lambda: logitless.swiglu(X[:, :7]), r"\[3, 7\]"),
        (lambda: logitless.geglu(X, X, approximate="erf"), "'erf'"),
        (lambda: logitless.rope(HEADS, HEADS[:1], TABLE, TABLE), r"\[1, 4, 3, 8\]"),
        (lambda: logitless.rope(HEADS, HEADS, TABLE, TABLE, unsqueeze_dim=2), r"\[2 or 1, 4, .* got \[1, 3, 8\]"),
        (lambda: logitless.rope(HEADS, HEADS, TABLE[..., :3], TABLE[..., :3]), r"\[1, 3, 3\]"),
        (lambda: logitless.rope(HEADS, HEADS, TABLE, TABLE, unsqueeze_dim=0), "got 0"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
