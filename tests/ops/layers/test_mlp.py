"""A whole MLP and a LoRA layer from their weights, against eager torch in fp64."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from logitless.ops.layers.linear import linear
from logitless.ops.layers.projection import PerTensor
from tests.ops import setups
from tests.ops.layers.cases import check, eager_linear, layer_shapes, mlp_case, normal, projection, run, seeded_dropout


@pytest.mark.parametrize("ranks", [(0, 0, 0), (16, 16, 16), (3, 0, 40), (0, 8, 0), (0, 0), (5, 16)], ids=str)
def test_mlp(setup, ranks):
    ours, eager, tensors = mlp_case(setup, ranks, bias=sum(ranks) % 2 == 0)
    check(setup, ours, eager, *tensors)


def test_float64_stays_float64():
    *functions, tensors = mlp_case(setups.TORCH[0], (5, 16))
    torch.testing.assert_close(*(run(each, tensors, torch.float64) for each in functions), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_other_activations(route, activation):
    ours, eager, tensors = mlp_case(route, (4, 4, 4), activation=activation, tokens=(5,))
    check(route, ours, eager, *tensors)


@pytest.mark.parametrize("trained", range(13))
def test_any_one_tensor_alone_can_be_trained(route, trained):
    ours, eager, tensors = mlp_case(route, (4, 4, 4), bias=True, tokens=(2, 3), inner=10)
    check(route, ours, eager, *(each.requires_grad_(at == trained) for at, each in enumerate(tensors)))


def lora_case(setup, rank=4, p=0.0):
    dropout = seeded_dropout(p)
    shapes = (3, 24, 11), *layer_shapes(130, 24, rank, bias=True)
    tensors = [setup.leaf(normal(*shape, seed=at, size=shape[-1] ** -0.5)) for at, shape in enumerate(shapes)]
    return (
        lambda x, *rest: linear(x.transpose(1, 2), projection(*rest, 0.3, dropout)),
        lambda x, *rest: eager_linear(x.transpose(1, 2), projection(*rest, 0.3, dropout)),
        tensors,
    )


@pytest.mark.parametrize("rank", [1, 16, 40])
def test_a_lora_layer_on_a_strided_input(setup, rank):
    ours, eager, tensors = lora_case(setup, rank)
    check(setup, ours, eager, *tensors)


OPS = [
    (setup, kind, 0.0) for setup in (setups.GENERAL[0], setups.TORCH[1]) for kind in ("mlp", "mlp with lora", "lora")
]
OPS += [(setups.GENERAL[0], kind, 0.5) for kind in ("mlp with lora", "lora")]


@pytest.fixture(params=OPS, ids=lambda each: "-".join(map(str, each)))
def op(request):
    setup, kind, p = request.param
    with setup.active():
        ranks = (4 * ("lora" in kind),) * 3
        yield lora_case(setup, p=p) if kind == "lora" else mlp_case(setup, ranks, bias=True, inner=20, p=p)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_second_derivatives(op):
    *functions, tensors = op

    def curvature(function):
        firsts = torch.autograd.grad(function(*tensors).square().mean(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in firsts), tensors)

    assert_close(*map(curvature, functions))


@pytest.mark.parametrize("trained", ["b", "bias"])
def test_second_derivatives_reach_an_input_that_was_not_saved(op, trained):
    *functions, (x, *tensors) = op
    for tensor, field in zip(tensors, [*PerTensor._fields[: 2 if len(tensors) == 6 else 4]] * 3, strict=False):
        tensor.requires_grad_(field == trained)
    leaves = [x, *(each for each in tensors if each.requires_grad)]

    def curvature(function):
        firsts = torch.autograd.grad(function(x, *tensors).square().mean(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in firsts), leaves)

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


@pytest.mark.parametrize(("trained", "saves"), [("b", False), ("bias", False), ("a", True), ("weight", True)])
def test_the_input_is_saved_only_if_a_gradient_needs_it(op, trained, saves):
    ours, _, (x, *tensors) = op
    fields = [*PerTensor._fields[: 2 if len(tensors) == 6 else 4]] * 3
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
    from logitless.kernels.layers import glu

    places, launch = [], glu.backward

    def watched(*arguments):
        places.append([getattr(each, "base", each).data_ptr() for each in arguments[:6]])
        launch(*arguments)

    monkeypatch.setattr(glu, "backward", watched)
    with setups.GENERAL[0].active() as setup:
        ours, _, tensors = mlp_case(setup, (0, 0, 0))
        (checkpoint(ours, *tensors, use_reentrant=False) if checkpointed else ours(*tensors)).sum().backward()
    assert [each[:3] == each[3:] for each in places] == [True]
