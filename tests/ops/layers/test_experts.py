import pytest
import torch
from torch.utils.checkpoint import checkpoint

from logitless.kernels.layers.experts_types import Gate
from logitless.ops.layers.experts import passes
from logitless.ops.layers.experts.mixture import bytes_per_token, experts
from logitless.ops.layers.experts.stacks import Stack
from tests.ops import setups
from tests.ops.layers.cases import check, normal, run
from tests.ops.layers.experts_cases import GPT_OSS, choices, eager_experts, experts_case
from tests.ops.setups import DEVICE


@pytest.fixture
def kernels():
    with setups.GENERAL[0].active() as active:
        yield active


@pytest.fixture
def poisoned():
    """New tensors hold NaN, as freed memory may."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def check_case(setup, *arguments, **options):
    ours, eager, tensors = experts_case(setup, *arguments, **options)
    check(setup, ours, eager, *tensors)


def test_every_gradient_with_lora_and_biases(setup, poisoned):
    check_case(setup, ranks=(3, 20), bias=True)


@pytest.mark.parametrize(
    "gate", [GPT_OSS, Gate("gelu"), Gate("gelu_tanh", interleaved=True), Gate(limit=1.0), Gate("relu2")], ids=str
)
def test_gatings(route, gate):
    check_case(route, gate, transposed=gate.interleaved, bias=gate is GPT_OSS, sizes=(9, 16, 24, 3, 2))


def test_runs_and_widths_of_several_tiles(kernels, poisoned):
    check_case(kernels, ranks=(0, 4), sizes=(150, 72, 260, 3, 1))


@pytest.mark.parametrize("transposed", [False, True])
def test_hopper_s_tiles_and_descriptors(transposed, poisoned, monkeypatch):
    from logitless.kernels.layers import experts_types

    monkeypatch.setattr(experts_types, "matmul_tile", lambda *_: experts_types.GroupedTile(128, 256, 64, 8, 3))
    with setups.HOPPER.active() as setup:
        check_case(setup, ranks=(4, 0), bias=True, transposed=transposed, sizes=(150, 72, 136, 4, 2))


def test_all_tokens_go_to_one_expert_twice(route, poisoned):
    chosen = torch.full((37, 2), 3, device=DEVICE)
    ours, eager, tensors = experts_case(route, ranks=(2, 2), bias=True, chosen=chosen)
    check(route, ours, eager, *tensors)
    assert all(not each[[0, 1, 2, 4]].any() for each in run(ours, tensors, route.dtype)[3:])


def test_an_index_that_names_no_expert_adds_nothing(route, poisoned):
    chosen = choices(70, 5, 2)
    chosen[:66, 0], chosen[::3, 1], chosen[1] = -1, 5, 2**16
    check_case(route, ranks=(2, 2), bias=True, chosen=chosen, sizes=(70, 24, 40, 5, 2))


@pytest.mark.parametrize("trained", [{0}, {1}, {2, 7}, {3, 6}, {4, 9}, {5, 8}], ids=str)
def test_only_wanted_gradients_are_computed(kernels, trained, monkeypatch):
    ours, eager, tensors = experts_case(kernels, ranks=(2, 2), bias=True, sizes=(9, 16, 24, 3, 2))
    calls, gradient = [], passes.gradient
    monkeypatch.setattr(passes, "gradient", lambda *arguments: calls.append(1) or gradient(*arguments))
    check(kernels, ours, eager, *(each.requires_grad_(at in trained) for at, each in enumerate(tensors)))
    assert len(calls) == len(trained - {0, 1})


def test_checkpointing_recomputes_one_matmul_and_changes_no_bit(kernels, monkeypatch):
    ours, _, tensors = experts_case(kernels, sizes=(9, 16, 24, 3, 2))
    want, calls, finish = run(ours, tensors, kernels.dtype), [], passes._finish
    monkeypatch.setattr(passes, "_finish", lambda *arguments: calls.append(1) or finish(*arguments))
    got = run(lambda *leaves: checkpoint(ours, *leaves, use_reentrant=False), tensors, kernels.dtype)
    assert all(map(torch.equal, got, want))
    assert len(calls) == 1


def test_a_change_to_the_input_is_noticed_under_checkpointing(kernels):
    ours, _, (x, *rest) = experts_case(kernels, sizes=(9, 16, 24, 3, 2))
    y = checkpoint(lambda x: ours(copy := x + 0, *rest) * copy.mul_(2), x, use_reentrant=False)
    with pytest.raises(RuntimeError, match="the input of experts was changed in place"):
        y.sum().backward()


def test_a_retained_graph_gives_the_same_again(kernels):
    ours, _, tensors = experts_case(kernels, sizes=(9, 16, 24, 3, 2))
    loss = ours(*tensors).sum()
    assert all(
        map(torch.equal, torch.autograd.grad(loss, tensors, retain_graph=True), torch.autograd.grad(loss, tensors))
    )


def test_second_derivative_through_the_router(kernels):
    *functions, (x, weights, *rest) = experts_case(kernels, ranks=(2, 2), sizes=(9, 16, 24, 3, 2))

    def second(function):
        y = function(x, weights * x[:, :2].sigmoid(), *rest)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, weights, *rest])

    for got, want in zip(*map(second, functions), strict=True):
        assert (got - want).norm() < 1e-5 * want.norm()


def test_bytes_per_token_is_what_is_kept(kernels):
    ours, _, tensors = experts_case(kernels, sizes=(64, 16, 24, 3, 2))
    saved, given = [], {each.data_ptr() for each in tensors}
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        ours(*tensors)
    kept = sum(each.nbytes for each in saved if each.data_ptr() not in given)
    assert kept <= 64 * bytes_per_token(16, 24, 2, 4)[0] < 1.05 * kept


def public_inputs(tokens=(2, 5)):
    chosen = choices(10, 4, 2)[: tokens[0] * tokens[1]].view(*tokens, 2)
    x, weights = normal(*tokens, 16), normal(*tokens, 2, seed=1)
    stacks = normal(4, 48, 16, seed=2, size=0.2), normal(4, 16, 24, seed=3, size=0.2)
    x, weights, gate_up, down = (each.to(DEVICE).requires_grad_() for each in (x, weights, *stacks))
    return {"x": x, "chosen": chosen, "weights": weights, "gate_up": gate_up, "down": down}


def test_public_op_under_autocast(route):
    x, chosen, weights, gate_up, down = public_inputs().values()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = experts(x, chosen, weights, gate_up, down, limit=1)
    rows = (each.flatten(0, 1) for each in (x, chosen, weights))
    want = eager_experts(*rows, Stack(gate_up), Stack(down), Gate(limit=1.0)).view_as(x)
    assert got.dtype == torch.float32
    assert 1e-4 < (got - want).norm() / want.norm() < 2e-2


def test_no_tokens_give_zero_gradients(route):
    inputs = public_inputs((0, 5))
    experts(**inputs).sum().backward()
    assert inputs["down"].grad.shape == (4, 16, 24) and not inputs["down"].grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transposed": True}, r"gate_up must have shape \[4, 16, 32\]"),
        ({"activation": "tanh"}, "got 'tanh'"),
        ({"activation": "gelu", "alpha": 2}, "alpha=2"),
        ({"limit": -1}, "limit must be positive"),
        ({"chosen": torch.zeros(2, 5, 2, device=DEVICE)}, "chosen must be int32 or int64"),
        ({"down_bias": torch.zeros(16, device=DEVICE)}, r"down_bias must have shape \[4, 16\]"),
        ({"down": torch.zeros(4, 16, 24, device=DEVICE).half()}, "down is torch.float16"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        experts(**public_inputs() | change)
