"""Projections in FP8: each is the exact one on rounded operands, and the rounding costs what e4m3 must."""

import weakref

import pytest
import torch

from logitless.kernels import tiles
from logitless.kernels.layers.types import FP8, Blocks
from logitless.ops.layers import fp8
from logitless.ops.layers.four_bit import FourBit
from logitless.ops.layers.linear import linear, linears
from logitless.ops.layers.mlp import mlp
from logitless.ops.layers.projection import Projection
from logitless.ops.layers.rms_norm import Norm, normalise
from logitless.ops.layers.weights import Dense
from tests.ops import setups
from tests.ops.layers import cases
from tests.ops.layers.cases import normal, run

BF16 = torch.bfloat16
# e4m3 is off by 2.7% on average, and a matmul rounds two operands. An MLP's gradients have passed four in a row.
MATMUL, MLP = 0.045, 0.09


@pytest.fixture
def setup():
    with setups.HOPPER.active() as active:
        yield active


@pytest.fixture(autouse=True)
def fresh_memory_is_nan(monkeypatch):
    """Padding, or any other entry that no kernel wrote, must not enter a matmul."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        out = new_empty(*arguments, **options)
        out.view(-1).view(torch.uint8).fill_(0xFF)
        return out

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def error(got, want, dim=None):
    return ((got - want).norm(dim=dim) / want.norm(dim=dim)).max().item()


def e4m3(x, scales):
    return (x / scales).float().clamp(-448, 448).to(FP8).double() * scales


def scales_of(x):
    return x.abs().amax(-1, keepdim=True) / 448


def in_fp8(function):
    return lambda x, projections, *rest: function(x, list(map(fp8.in_fp8, projections)), *rest)


def fp8_linear(x, weight, bias=None):
    return linear(x, fp8.in_fp8(Projection(Dense(weight), bias)))


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 8208, 16), (17, 2880, 16), (131, 80, 80)])
def test_each_matmul_is_exact_on_its_rounded_operands(setup, tokens, inputs, outputs):
    tensors = normal(tokens, inputs) * torch.logspace(0, 2, tokens)[:, None], normal(outputs, inputs, seed=1)
    tensors = [setup.leaf(each) for each in (*tensors, normal(outputs, seed=2))]
    (x, weight, bias), dy = (each.detach().double() for each in tensors), normal(tokens, outputs, seed=7).bfloat16()
    dy = dy.to(x)
    balance, scale = (scales_of(x) / scales_of(dy)).sqrt(), (scales_of(x) * scales_of(dy)).max().sqrt()
    wanted = [
        e4m3(x, scales_of(x)) @ e4m3(weight, scales_of(weight)).T + bias,
        e4m3(dy, scales_of(dy)) @ e4m3(weight, scales_of(weight).max()),
        e4m3(dy * balance, scale).T @ e4m3(x / balance, scale),
        dy.sum(0),
    ]
    # Beside bf16's own rounding, the scales' last bits tip a few of the ties that bf16 operands give.
    assert max(map(error, run(fp8_linear, tensors, BF16), wanted)) < 1e-2


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        ((0, 0, 0), {}),
        ((0, 0, 0), {"bias": False, "tokens": (2, 35)}),
        ((0, 0), {"bias": False, "activation": "gelu"}),
        ((0, 0), {"activation": "gelu_tanh", "tokens": (5,), "inner": 80}),
        ((3, 16, 40), {"tokens": (2, 131), "inner": 80}),
        ((8, 0, 0), {}),
        ((70, 70), {}),
        ((4, 4, 4), {"p": 0.5}),
    ],
    ids=str,
)
def test_mlp(setup, ranks, options):
    options = {"bias": True, "tokens": (3, 11), "hidden": 48, "inner": 144, **options}
    ours, eager, tensors = cases.mlp_case(setup, ranks, function=in_fp8(mlp), **options)
    errors = list(map(error, run(ours, tensors, BF16), run(eager, tensors, torch.float64)))
    assert errors[0] > 0.015 and max(errors) < MLP, errors


def test_a_product_too_wide_for_one_program(setup, monkeypatch):
    monkeypatch.setattr(tiles, "WIDEST_FP8_GLU", 128)
    test_mlp(setup, (0, 0, 0), {})


@pytest.mark.parametrize("trained", range(13))
def test_any_one_tensor_alone_can_be_trained(setup, trained):
    ours, _, tensors = cases.mlp_case(setup, (4, 4, 4), bias=True, hidden=16, inner=32, function=in_fp8(mlp))
    together = run(ours, tensors, BF16)[1 + trained]
    alone = run(ours, [each.requires_grad_(at == trained) for at, each in enumerate(tensors)], BF16)[1]
    assert error(alone, together) < 5e-3


@pytest.mark.parametrize("ranks", [(0, 0, 0), (8, 0, 5)], ids=str)
def test_projections_that_share_an_input(setup, ranks):
    ours, eager, tensors = cases.shared_case(setup, ranks, function=in_fp8(linears))
    errors = list(map(error, run(ours, tensors, BF16), run(eager, tensors, torch.float64)))
    assert min(errors[:4]) > 0.015 and max(errors) < MATMUL, errors


@pytest.mark.parametrize("ranks", [(0, 0, 0), (4, 4, 4)], ids=str)
def test_zero_rows_stay_zeros_and_small_ones_keep_their_precision(setup, ranks):
    ours, eager, (x, *tensors) = cases.mlp_case(setup, ranks, tokens=(9,), hidden=128, inner=256, function=in_fp8(mlp))
    sizes = torch.tensor([0, 1, 1e-2, 1e-4, 1, 1, 1, 1, 1], device=x.device)[:, None]
    x, dy = setup.leaf(x * sizes), setup.leaf(normal(9, 128).to(x.device) * sizes.flip(0)).detach()

    def results(function, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in (x, *tensors)]
        y = function(*leaves)
        return [each.double() for each in (y, *torch.autograd.grad(y, leaves, dy.to(dtype)))]

    (y, dx, *others), (want_y, want_dx, *wanted) = results(ours, BF16), results(eager, torch.float64)
    assert not y[0].any() and not dx[0].any() and not dx[-1].any()
    assert max(error(y[1:], want_y[1:], 1), error(dx[1:-1], want_dx[1:-1], 1), *map(error, others, wanted)) < MLP


def test_a_result_that_is_kept_after_the_backward_pass_keeps_no_scales(setup):
    weight = setup.leaf(normal(16, 16))
    projection = fp8.in_fp8(Projection(Dense(weight)))
    y, scales = mlp(weight[:4], [projection] * 3, "silu"), list(map(weakref.ref, projection.weight.scales))
    del projection
    y.sum().backward()
    assert [each() for each in scales] == [None, None]
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


def test_all_zeros_give_zeros(setup):
    tensors = [setup.leaf(torch.zeros(16, 16)) for _ in range(2)]
    y = fp8_linear(*tensors)
    assert not any(each.any() for each in (y, *torch.autograd.grad(y, tensors, torch.zeros_like(y))))


def test_a_huge_token_with_a_small_gradient_does_not_flush_the_others(setup):
    x, dy, weight = normal(64, 32), normal(64, 48, seed=1), setup.leaf(normal(48, 32, seed=2))
    x[0], dy[0] = x[0] * 1e6, dy[0] * 1e-6
    x, dy = (setup.leaf(each).detach() for each in (x, dy))
    (got,) = torch.autograd.grad(fp8_linear(x, weight), weight, dy)
    assert error(got.double(), dy.double().T @ x.double()) < MATMUL


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_what_is_not_finite_is_not_hidden(setup, value):
    x, weight = normal(4, 32), setup.leaf(normal(16, 32, seed=1))
    x[2, 5] = value
    y = fp8_linear(setup.leaf(x), weight)
    assert not y[2].isfinite().any() and not torch.autograd.grad(y.sum(), weight)[0].isfinite().all()


@pytest.mark.parametrize(("kind", "nested", "size"), [("nf4", True, 64), ("fp4", False, 128)])
def test_four_bit(setup, kind, nested, size):
    """Blocks straddle the rows."""
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = setup.leaf(normal(80, 144) * torch.logspace(-1, 1, 80)[:, None]).detach()
    codes, state = functional.quantize_4bit(weight, blocksize=size, compress_statistics=nested, quant_type=kind)
    blocks = Blocks(codes, state.code, state.absmax, size)
    if nested:
        blocks = blocks._replace(nested=(state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize))
    four_bit = FourBit(blocks, state.shape, None, BF16)
    (values, scales), decoded = four_bit.to_fp8(), four_bit.decode(torch.float32).double()
    assert error(values.double() * scales[:, None], e4m3(decoded, scales[:, None]), 1) < 1e-3
    assert 0.9 < scales_of(decoded).max() / scales[0] < 1.0001
    x = setup.leaf(normal(19, 144))
    got = run(lambda x: linear(x, fp8.in_fp8(Projection(four_bit))), [x], BF16)
    assert max(map(error, got, run(lambda x: x @ decoded.T, [x], torch.float64))) < MATMUL


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_norm_rounds_to_the_bits_of_a_pass_of_its_own(setup, dtype):
    x, weight, rounded = setup.leaf(normal(3, 7, 96)).to(dtype), setup.leaf(normal(96, seed=1)).to(dtype), []
    y = normalise(x, weight, Norm(1e-6, 0.0, dtype, True), rounded=rounded)
    torch.testing.assert_close(y, normalise(x, weight, Norm(1e-6, 0.0, dtype, True)))
    want = Dense(y.detach().bfloat16()).to_fp8()
    assert all(torch.equal(got.float(), each.float()) for got, each in zip(rounded[0], want, strict=True))


@pytest.mark.parametrize("ranks", [(0, 0, 0), (4, 4, 4)], ids=str)
def test_a_second_backward_gives_the_same_and_a_second_derivative_works(setup, ranks):
    ours, eager, tensors = cases.mlp_case(setup, ranks, hidden=64, inner=96, function=in_fp8(mlp))
    loss = ours(*tensors).square().sum()
    assert all(map(torch.equal, *(torch.autograd.grad(loss, tensors, retain_graph=True) for _ in range(2))))

    def curvature(function, tensors):
        (first,) = torch.autograd.grad(function(*tensors).square().sum(), tensors[0], create_graph=True)
        return [each.double() for each in torch.autograd.grad(first.square().sum(), tensors)]

    wanted = curvature(eager, [each.detach().double().requires_grad_() for each in tensors])
    assert max(map(error, curvature(ours, tensors), wanted)) < 2 * MLP
