"""Under `torch.compile(fullgraph=True)`."""

import pytest
import torch

import logitless
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head
from tests.ops import reference
from tests.ops.setups import DEVICE, TORCH, Setup


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check(setup, tensors, upstream=None, backend="aot_eager", function="linear_cross_entropy", **options):
    compiled = torch.compile(getattr(logitless, function), fullgraph=True, backend=backend)
    got = reference.evaluate(compiled, tensors, upstream, **options)
    want = reference.evaluate(getattr(reference, function), [reference.exact(x) for x in tensors], upstream, **options)
    reference.assert_matches(got, want, setup.dtype)
    return got


def test_equals_eager(setup):
    tensors = setup.inputs((3, 4), bias=True)
    assert all(map(torch.equal, check(setup, tensors), setup.check(tensors)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_options(route, reduction):
    ramp = torch.linspace(0.5, 2, 12, device=DEVICE).view(3, 4)
    weights = {"class_weight": torch.linspace(1, 2, 150, device=DEVICE), "token_weight": ramp.flip(1)}
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "logit_scale": 0.7, "scratch_bytes": 2**24}
    upstream = ramp if reduction == "none" else torch.tensor(0.3)
    check(route, route.inputs((3, 4), bias=True), upstream, reduction=reduction, **weights, **options)


@pytest.mark.parametrize("trained", [(), (0,), (1,)])
def test_frozen_inputs(route, trained):
    tensors = [x.detach() if x is not None and at not in trained else x for at, x in enumerate(route.inputs())]
    check(route, tensors, softcap=5.0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_inductor_with_changing_lengths_and_labels(reduction):
    setup = Setup("hopper", torch.bfloat16) if DEVICE.type == "cuda" else TORCH[1]
    with setup.active():
        for tokens, ignored in ((12, 0.25), (12, 0), (12, 1), (20, 0.5), (7, 0.3)):
            check(setup, setup.inputs(tokens, ignored=ignored), backend="inductor", reduction=reduction)


def test_autocast(route):
    setup = Setup(route.route, torch.bfloat16)
    hidden, weight, target, _ = setup.inputs()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = check(setup, [hidden, weight.float(), target])
    assert [x.dtype for x in got] == [torch.float32, torch.bfloat16, torch.float32]


def test_existing_logits(route):
    hidden, weight, target, _ = route.inputs((3, 4))
    check(route, [route.leaf(hidden @ weight.T), target], function="cross_entropy", z_loss=0.1)


def test_a_bad_label_is_still_an_exception(route):
    hidden, weight, target, _ = route.inputs(ignored=0)
    check(route, [hidden, weight, target])
    with pytest.raises(ValueError, match="label 150 at position"):
        check(route, [hidden, weight, torch.full_like(target, 150)])


def test_a_number_as_the_divisor():
    def loss(hidden, weight, target, _):
        return project(Head(hidden, weight), Targets(target), LossOptions(), divisor=18).value

    with TORCH[1].active() as setup:
        got = reference.evaluate(torch.compile(loss, fullgraph=True, backend="aot_eager"), setup.inputs())
        reference.assert_matches([2 * each for each in got], setup.check(setup.inputs()), setup.dtype)
