"""Autograd's contract, autocast, and fp16's range."""

import gc
import itertools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import logitless
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head
from tests.ops import reference
from tests.ops.setups import DEVICE, GENERAL, ONE_EACH, TORCH, Setup, watched_plans

REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "none"])


@REDUCTIONS
def test_inputs_and_upstream_gradients_are_not_overwritten(setup, reduction):
    tensors = setup.inputs(bias=True, ignored=0)
    upstream = torch.full((12,) if reduction == "none" else (), 0.5, device=DEVICE)
    before = [tensor.clone() for tensor in (*tensors, upstream)]
    setup.check(tensors, upstream, reduction=reduction)
    assert all(map(torch.equal, before, (*tensors, upstream)))


@REDUCTIONS
def test_a_second_backward_pass_leaves_the_first_ones_results_alone(setup, reduction):
    hidden, weight, target, bias = setup.inputs(bias=True)
    loss = logitless.linear_cross_entropy(hidden, weight, target, bias, reduction=reduction)
    first = torch.autograd.grad(3 * loss.sum(), (hidden, weight, bias), retain_graph=True)
    second = torch.autograd.grad(-loss.sum(), (hidden, weight, bias))
    exact = [reference.exact(tensor) for tensor in (hidden, weight, target, bias)]
    want = reference.evaluate(reference.linear_cross_entropy, exact, reduction=reduction)
    reference.assert_matches([loss, *(gradient.double() / 3 for gradient in first)], want, setup.dtype)
    reference.assert_matches([loss, *(-gradient for gradient in second)], want, setup.dtype)


def test_two_losses_on_the_same_input(route):
    def both(function):
        return lambda x, w, y, b: function(x, w, y, b) + 0.5 * function(x, w, y.flip(0), b, softcap=5.0)

    tensors = route.inputs(bias=True)
    want = reference.evaluate(both(reference.linear_cross_entropy), [reference.exact(x) for x in tensors])
    reference.assert_matches(reference.evaluate(both(logitless.linear_cross_entropy), tensors), want, route.dtype)


@REDUCTIONS
def test_the_loss_can_be_changed_in_place(route, reduction):
    def doubled(*tensors):
        return logitless.linear_cross_entropy(*tensors, reduction=reduction).mul_(2)

    tensors = route.inputs()
    got, want = reference.evaluate(doubled, tensors), route.check(tensors, reduction=reduction)
    assert all(torch.equal(a, 2 * b) for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_gradient_checkpointing(route, reentrant):
    hidden, weight, target, _ = route.inputs()
    checkpoint(logitless.linear_cross_entropy, hidden, weight, target, use_reentrant=reentrant).backward()
    assert all(map(torch.equal, (hidden.grad, weight.grad), route.check([hidden, weight, target])[1:]))


@pytest.mark.parametrize("trained", list(itertools.product([False, True], repeat=3)))
@REDUCTIONS
def test_only_some_inputs_trainable(route, trained, reduction):
    hidden, weight, target, bias = route.inputs(bias=True)
    for tensor, wanted in zip((hidden, weight, bias), trained, strict=True):
        tensor.requires_grad_(wanted)
    assert len(route.check([hidden, weight, target, bias], reduction=reduction)) == 1 + sum(trained)


@pytest.mark.parametrize(
    "hidden_trains, weight_trains, grad_mode, reduction, matmuls",
    [
        (True, True, True, "mean", 3),
        (True, False, True, "mean", 2),
        (False, True, True, "mean", 2),
        (True, True, False, "mean", 1),
        (True, False, True, "none", 2),
        (True, True, True, "none", 4),
    ],
)
def test_no_work_for_ignored_tokens_or_unwanted_gradients(hidden_trains, weight_trains, grad_mode, reduction, matmuls):
    with TORCH[1].active() as setup:
        hidden, weight, target, _ = setup.inputs(16, 32, 100, ignored=0.5)
        hidden.requires_grad_(hidden_trains), weight.requires_grad_(weight_trains)
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(grad_mode):
            loss = logitless.linear_cross_entropy(hidden, weight, target, reduction=reduction).sum()
            if grad_mode:
                loss.backward()
    assert counter.get_total_flops() == matmuls * 2 * 8 * 32 * 100


@REDUCTIONS
# Triton's interpreter keeps its arguments in reference cycles, so the kernels take this test only on a GPU.
@pytest.mark.parametrize("setup", ONE_EACH if DEVICE.type == "cuda" else TORCH[1:2], ids=str, indirect=True)
@pytest.mark.parametrize("speculation", [False, True])
def test_nothing_large_waits_for_the_garbage_collector(setup, reduction, speculation, monkeypatch):
    monkeypatch.setattr("logitless.ops.head.labels.Targets.is_under_way", lambda self: speculation)
    hidden, weight, target, _ = setup.inputs()

    def gradient_storages():
        loss = logitless.linear_cross_entropy(hidden, weight, target, reduction=reduction)
        return [StorageWeakRef(x.untyped_storage()) for x in torch.autograd.grad(2 * loss.sum(), (hidden, weight))]

    gradient_storages()  # compiling a kernel makes cycles too
    gc.disable()
    try:
        assert all(storage.expired() for storage in gradient_storages())
    finally:
        gc.enable()


def test_inference_mode(route):
    tensors = route.inputs()
    with torch.inference_mode():
        loss = logitless.linear_cross_entropy(*(x if x is None else x.clone() for x in tensors))
    assert torch.equal(loss, route.check(tensors)[0])


def test_changing_the_weight_before_the_backward_pass_is_an_error(route):
    hidden, weight, target, _ = route.inputs()
    loss = logitless.linear_cross_entropy(hidden, weight, target, reduction="none")
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.sum().backward()


def test_second_derivatives_are_refused():
    hidden, weight, target, _ = TORCH[1].inputs()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(logitless.linear_cross_entropy(hidden, weight, target), hidden, create_graph=True)


def test_the_placeholder_shares_the_losss_node_and_the_divisor_replaces_the_count(route):
    hidden, weight, target, _ = route.inputs()
    placeholder = torch.arange(3.0, device=DEVICE)
    result = project(
        Head(hidden, weight), Targets(target), LossOptions(), placeholder=placeholder, divisor=torch.tensor(18)
    )
    assert result.placeholder.grad_fn is result.value.grad_fn and torch.equal(result.placeholder, placeholder)
    got = [2 * result.value, *torch.autograd.grad(2 * result.value + 0 * result.placeholder.sum(), (hidden, weight))]
    reference.assert_matches(got, route.check([hidden, weight, target]), route.dtype)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtypes", list(itertools.product([torch.float32, torch.bfloat16], repeat=2)), ids=str)
@REDUCTIONS
def test_bf16_autocast(route, dtypes, has_bias, reduction):
    hidden, weight, target, bias = Setup(route.route, torch.bfloat16).inputs(bias=has_bias)
    tensors = [hidden.to(dtypes[0]), weight.to(dtypes[1]), target, bias.to(dtypes[1]) if has_bias else None]
    with torch.autocast(DEVICE.type, torch.bfloat16), watched_plans() as ran:
        got = Setup(route.route, torch.bfloat16).check(tensors, reduction=reduction)
    assert [x.dtype for x in got] == [torch.float32, *dtypes, *[dtypes[1]] * has_bias]
    assert {size.item for size, _ in ran} == {2}


def test_autocast_leaves_fp64_alone():
    with TORCH[0].active() as setup, torch.autocast(DEVICE.type, torch.bfloat16):
        assert setup.check(setup.inputs())[0].dtype == torch.float64


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
@pytest.mark.parametrize("options", [{}, {"z_loss": 1e-4, "label_smoothing": 0.1}], ids=["plain", "options"])
def test_small_fp16_gradients_survive_until_the_loss_scale_arrives(stored, options):
    setup = GENERAL[2] if DEVICE.type == "cuda" else TORCH[3]
    hidden, weight, target, _ = setup.inputs(4096, 16, 32000, ignored=0, spread=1.0)
    target %= 1000
    with setup.active(), torch.autocast(DEVICE.type, torch.float16):
        tensors = [hidden.to(stored), weight.to(stored), target]
        got = reference.evaluate(logitless.linear_cross_entropy, tensors, torch.tensor(65536.0), **options)
    want = reference.evaluate(
        reference.linear_cross_entropy, [hidden.float(), weight.float(), target], torch.tensor(65536.0), **options
    )
    reference.assert_matches(got, want, torch.float16)
    # These rows are never a target. Each entry is a sum of terms near 1e-8 until the loss scale is applied.
    assert reference.error(got[2][1000:], want[2][1000:]) <= reference.GRADIENT_ERROR[torch.float16]


def test_an_fp16_overflow_shows_as_infinity():
    with TORCH[3].active() as setup:
        gradients = reference.evaluate(logitless.linear_cross_entropy, setup.inputs(), torch.tensor(2.0**40))[1:]
    assert all(gradient.isinf().any() for gradient in gradients)


def test_an_ignored_tokens_upstream_gradient_may_be_nan(setup):
    tensors = setup.inputs()
    upstream = torch.ones(12, device=DEVICE)
    got = reference.evaluate(
        logitless.linear_cross_entropy, tensors, upstream.masked_fill(tensors[2] == -100, torch.nan), reduction="none"
    )
    assert all(map(torch.equal, got, setup.check(tensors, upstream, reduction="none")))


def test_labels_from_inference_mode(route):
    hidden, weight, target, _ = route.inputs(ignored=0)
    with torch.inference_mode():
        labels = target.clone()
    got = reference.evaluate(logitless.linear_cross_entropy, [hidden, weight, labels])
    assert all(map(torch.equal, got, route.check([hidden, weight, target])))


def test_an_outlier_channel_costs_the_other_columns_nothing_in_fp16():
    setup = GENERAL[2] if DEVICE.type == "cuda" else TORCH[3]
    hidden, weight, target, _ = setup.inputs(4096, 16, 512, ignored=0, spread=1.0)
    with torch.no_grad():
        hidden[:, 0], weight[:256, 0], weight[256:, 0] = 128, 0, -0.0625
    with setup.active():
        got = setup.check([hidden, weight, target % 256], torch.tensor(4096.0))
    tensors = [reference.exact(x) for x in (hidden, weight, target % 256)]
    want = reference.evaluate(reference.linear_cross_entropy, tensors, torch.tensor(4096.0))
    assert reference.error(got[2][256:, 1:], want[2][256:, 1:]) <= reference.GRADIENT_ERROR[torch.float16]


@pytest.mark.parametrize("setup", [GENERAL[2], TORCH[3]], ids=str, indirect=True)
def test_hidden_states_of_zero_in_fp16(setup):
    hidden, weight, target, _ = setup.inputs()
    assert not setup.check([setup.leaf(hidden * 0), weight, target], torch.tensor(16384.0))[2].any()
