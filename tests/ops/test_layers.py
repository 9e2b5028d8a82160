"""The layer ops against the formulas of transformers' models, run in fp64."""

import gc

import pytest
import torch
import torch.nn.functional as F

import logitless
from logitless.ops.layers.glu import gated
from logitless.ops.layers.lora import add_low_rank
from logitless.ops.layers.saving import recomputing
from tests.ops import setups
from tests.ops.setups import DEVICE


@pytest.fixture(params=[*setups.GENERAL, *setups.TORCH[:3]], ids=str)
def setup(request):
    with request.param.active() as active:
        yield active


@pytest.fixture(params=[setups.GENERAL[0], setups.TORCH[1]], ids=str)
def route(request):
    with request.param.active() as active:
        yield active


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


def check(setup, ours, eager, *tensors):
    """Each error against fp64 is at most twice eager torch's own, or a few roundings where those are in fp32."""
    want = run(eager, tensors, torch.float64)
    got, stock = (run(function, tensors, setup.dtype) for function in (ours, eager))
    least = 4 * min(torch.finfo(setup.dtype).eps, torch.finfo(torch.float32).eps)
    for index, (mine, theirs, exact) in enumerate(zip(got, stock, want, strict=True)):
        error, allowed = ((each - exact).norm() / exact.norm() for each in (mine, theirs))
        assert error <= max(2 * allowed, least) < 0.05, f"result {index}: {error:.1e}, and eager {allowed:.1e}"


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


ROTATIONS = {
    "grouped heads": {},
    "one table for all rows": {"rows": 1},
    "partial": {"turned": 10},
    "interleaved and partial": {"turned": 16, "interleaved": True},
    "heads after tokens": {"unsqueeze_dim": 2},
    "more heads than a tile": {"heads": 70},
}


@pytest.mark.parametrize("case", ROTATIONS.values(), ids=ROTATIONS)
def test_rope(setup, case):
    options = dict(case)
    heads, rows, turned = options.pop("heads", 6), options.pop("rows", 2), options.pop("turned", 24)
    # As one projection gives them. The tables' halves differ, so that a mixed-up half shows.
    packed = setup.leaf(normal(2, 3, heads + 2, 24))
    cos, sin = (setup.leaf(normal(rows, 3, turned, seed=seed)).detach() for seed in (1, 2))

    def split(function):
        axis = options.get("unsqueeze_dim", 1)
        return lambda qk, cos, sin: function(*qk.transpose(axis, 2).split([heads, 2], axis), cos, sin, **options)

    check(setup, split(logitless.rope), split(eager_rope), packed, cos, sin)


def test_rope_gives_trained_tables_their_gradients(route):
    shapes = (2, 4, 3, 8), (2, 2, 3, 8), (1, 3, 8), (1, 3, 8)
    check(route, logitless.rope, eager_rope, *(route.leaf(normal(*each, seed=at)) for at, each in enumerate(shapes)))


def test_rope_leaves_a_frozen_k_frozen(route):
    q, k, table = route.leaf(normal(1, 2, 3, 8)), normal(1, 1, 3, 8).to(DEVICE), normal(1, 3, 8).to(DEVICE)
    assert [each.requires_grad for each in logitless.rope(q, k, table, table)] == [True, False]


@pytest.mark.parametrize("rank", [1, 16, 40])
def test_low_rank(setup, rank):
    tensors = [normal(3, 11, 130), normal(3, 11, rank, seed=1), normal(rank, 130, seed=2, size=rank**-0.5)]
    ours, eager = (
        lambda base, *factors: add_low_rank(lambda: base, *factors, 0.3),
        lambda base, down, up: base + down @ up * 0.3,
    )
    check(setup, ours, eager, *map(setup.leaf, tensors))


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


def test_rope_keeps_a_contiguous_input_s_layout(route):
    q, table = route.leaf(normal(2, 4, 3, 8)), normal(1, 3, 8).to(DEVICE)
    assert all(each.is_contiguous() for each in logitless.rope(q, q, table, table))


def test_no_tokens(route):
    x, weight, cos, sin = block_inputs(route)
    block(x[:, :, :0], weight, cos[:, :0], sin[:, :0]).sum().backward()
    assert weight.grad.tolist() == [0] * 4


def recomputed_projection(gate, up, weight, calls):
    def again():
        calls.append(1)
        return gated(gate, up, "silu")

    product = again()
    with recomputing(product, again):
        return F.linear(product, weight), torch.multiprocessing.reductions.StorageWeakRef(product.untyped_storage())


def test_a_recomputed_tensor_is_freed_and_gives_the_same_gradients(route):
    tensors, calls = [route.leaf(normal(*shape, seed=at)) for at, shape in enumerate([(2, 3, 8)] * 2 + [(5, 8)])], []
    output, storage = recomputed_projection(*tensors, calls)
    gc.collect()  # Triton's interpreter leaves cycles.
    assert storage.expired()
    got = torch.autograd.grad(output.square().sum(), tensors)
    want = torch.autograd.grad(F.linear(logitless.swiglu(*tensors[:2]), tensors[2]).square().sum(), tensors)
    assert len(calls) == 2 and all(map(torch.equal, got, want))


def test_recomputing_still_notices_a_weight_that_was_changed(route):
    tensors = [route.leaf(normal(*shape)) for shape in [(3, 8), (3, 8), (5, 8)]]
    output, _ = recomputed_projection(*tensors, [])
    with torch.no_grad():
        tensors[2].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_recomputing_leaves_other_hooks_in_charge(route):
    tensors, calls, seen = [route.leaf(normal(*shape)) for shape in [(3, 8), (3, 8), (5, 8)]], [], []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: seen.append(1) or saved.detach(), lambda saved: saved):
        output, _ = recomputed_projection(*tensors, calls)
    output.sum().backward()
    assert (len(calls), len(seen)) == (1, 4)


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
