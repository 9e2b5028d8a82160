"""A whole MLP and a LoRA layer from their weights, against eager torch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from logitless.ops.layers.glu import ACTIVATIONS
from logitless.ops.layers.mlp import mlp
from logitless.ops.layers.projection import Linear, adapted
from tests.ops import setups
from tests.ops.test_layers import check, normal, run

SCALES = 0.3, 2.0, 1.5


@pytest.fixture(params=[*setups.GENERAL, *setups.TORCH[1:3]], ids=str)
def setup(request):
    with request.param.active() as active:
        yield active


@pytest.fixture(params=[setups.GENERAL[0], setups.TORCH[1]], ids=str)
def route(request):
    with request.param.active() as active:
        yield active


def eager_linear(x, linear):
    y = F.linear(x, linear.weight, linear.bias)
    return y if linear.first is None else y + F.linear(F.linear(x, linear.first), linear.second) * linear.scale


def eager_mlp(x, first, last, activation):
    gate, up = torch.cat([eager_linear(x, each) for each in first], -1).chunk(2, -1)
    return eager_linear(ACTIVATIONS[activation](gate) * up, last)


def layer_shapes(outputs, inputs, rank, bias):
    return [
        (outputs, inputs),
        (outputs,) if bias else None,
        *([(rank, inputs), (outputs, rank)] if rank else [None] * 2),
    ]


def case(setup, ranks, *, bias=False, activation="silu", tokens=(3, 11), hidden=24, inner=130):
    """Our function, eager's and their tensors. `ranks` has one for each projection, and two if the first is packed."""
    sizes = [(inner, hidden)] * 2 if len(ranks) == 3 else [(2 * inner, hidden)]
    layers = [layer_shapes(*size, rank, bias) for size, rank in zip([*sizes, (hidden, inner)], ranks, strict=True)]
    shapes = [shape for layer in layers for shape in layer if shape]
    tensors = [normal(*shape, seed=1 + at, size=shape[-1] ** -0.5) for at, shape in enumerate(shapes)]

    def on_tensors(function):
        def call(x, *tensors):
            left = iter(tensors)
            linears = [Linear(*(shape and next(left) for shape in each), SCALES[at]) for at, each in enumerate(layers)]
            return function(x, linears[:-1], linears[-1], activation)

        return call

    return on_tensors(mlp), on_tensors(eager_mlp), [setup.leaf(each) for each in (normal(*tokens, hidden), *tensors)]


@pytest.mark.parametrize("ranks", [(0, 0, 0), (16, 16, 16), (3, 0, 40), (0, 8, 0), (0, 0), (5, 16)], ids=str)
def test_mlp(setup, ranks):
    ours, eager, tensors = case(setup, ranks, bias=sum(ranks) % 2 == 0)
    check(setup, ours, eager, *tensors)


def test_float64_stays_float64():
    *functions, tensors = case(setups.TORCH[0], (5, 16))
    torch.testing.assert_close(*(run(each, tensors, torch.float64) for each in functions), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_other_activations(route, activation):
    ours, eager, tensors = case(route, (4, 4, 4), activation=activation, tokens=(5,))
    check(route, ours, eager, *tensors)


@pytest.mark.parametrize("trained", range(13))
def test_any_one_tensor_alone_can_be_trained(route, trained):
    ours, eager, tensors = case(route, (4, 4, 4), bias=True, tokens=(2, 3), inner=10)
    check(route, ours, eager, *(each.requires_grad_(at == trained) for at, each in enumerate(tensors)))


def lora_case(setup, rank=4):
    shapes = (3, 24, 11), *layer_shapes(130, 24, rank, bias=True)
    tensors = [setup.leaf(normal(*shape, seed=at, size=shape[-1] ** -0.5)) for at, shape in enumerate(shapes)]
    return (
        lambda x, *rest: adapted(x.transpose(1, 2), Linear(*rest, 0.3), None),
        lambda x, *rest: eager_linear(x.transpose(1, 2), Linear(*rest, 0.3)),
        tensors,
    )


@pytest.mark.parametrize("rank", [1, 16, 40])
def test_a_lora_layer_on_a_strided_input(setup, rank):
    ours, eager, tensors = lora_case(setup, rank)
    check(setup, ours, eager, *tensors)


@pytest.fixture(params=["mlp", "mlp with lora", "lora"])
def op(request, route):
    ranks = (4 * ("lora" in request.param),) * 3
    return lora_case(route) if request.param == "lora" else case(route, ranks, bias=True, inner=20)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_second_derivatives(op):
    *functions, tensors = op

    def curvature(function):
        firsts = torch.autograd.grad(function(*tensors).square().mean(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in firsts), tensors)

    assert_close(*map(curvature, functions))


def test_second_derivatives_whose_graph_outlasts_the_first_s(op):
    """On a GPU that can happen within one backward pass too, as autograd orders nodes by a count for each thread."""
    *functions, (x, *weights) = op
    last = weights[-2 if len(weights) == 6 else -4]

    def penalty_gradient(function):
        score = function(x, *weights).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        torch.autograd.grad(score, last)
        return torch.autograd.grad(slope.square().mean(), last)

    assert_close(*map(penalty_gradient, functions))


@pytest.mark.parametrize(("trained", "saves"), [("second", False), ("bias", False), ("first", True), ("weight", True)])
def test_the_input_is_saved_only_if_a_gradient_needs_it(op, trained, saves):
    ours, _, (x, *tensors) = op
    fields = [*Linear._fields[: 2 if len(tensors) == 6 else 4]] * 3
    for tensor, field in zip(tensors, fields, strict=False):
        tensor.requires_grad_(field == trained)
    places = []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: places.append(y.data_ptr()) or y, lambda y: y):
        ours(x, *tensors).sum().backward()
    assert (x.data_ptr() in places) == (saves and trained in fields)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_second_backward_gives_the_same(op, checkpointed):
    ours, _, tensors = op
    loss = (checkpoint(ours, *tensors, use_reentrant=False) if checkpointed else ours(*tensors)).square().sum()
    first, second = (torch.autograd.grad(loss, tensors, retain_graph=keep) for keep in (True, False))
    assert all(map(torch.equal, first, second))


def test_a_batch_of_gradients(op):
    *functions, tensors = op
    upstream = normal(2, *functions[1](*tensors).shape).to(setups.DEVICE)
    assert_close(*(torch.autograd.grad(f(*tensors), tensors, upstream, is_grads_batched=True) for f in functions))


def test_the_result_can_be_edited_in_place(op):
    *functions, tensors = op
    assert_close(*(torch.autograd.grad(f(*tensors).mul_(2).square().mean(), tensors) for f in functions))


def test_a_backward_under_autocast_keeps_the_forward_s_dtype(op):
    ours, eager, tensors = op
    loss = ours(*tensors).square().mean()
    with torch.autocast(setups.DEVICE.type, torch.bfloat16):
        got = torch.autograd.grad(loss, tensors)
    assert_close(got, torch.autograd.grad(eager(*tensors).square().mean(), tensors))


def test_no_tokens(op):
    ours, _, (x, *weights) = op
    assert not any(each.any() for each in torch.autograd.grad(ours(x[:0], *weights).sum(), weights))


def test_what_a_saving_hook_holds_is_not_overwritten(op):
    ours, _, tensors = op
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append((x, x.clone())) or x, lambda x: x):
        loss = ours(*tensors).square().sum()
    loss.backward()
    assert held and all(torch.equal(*pair) for pair in held)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_backward_pass_makes_one_wide_tensor(monkeypatch, checkpointed):
    from logitless.kernels.layers import glu as gated

    places, launch = [], gated.backward

    def watched(*arguments):
        places.append([getattr(each, "base", each).data_ptr() for each in arguments[:6]])
        launch(*arguments)

    monkeypatch.setattr(gated, "backward", watched)
    with setups.GENERAL[0].active() as setup:
        ours, _, tensors = case(setup, (0, 0, 0))
        (checkpoint(ours, *tensors, use_reentrant=False) if checkpointed else ours(*tensors)).sum().backward()
    assert [each[:3] == each[3:] for each in places] == [True]
