"""LoRA's factors are cast in one launch, and never from values that have changed since."""

import gc
import weakref

import pytest
import torch

import logitless
from logitless.hf.layers import casts
from tests.hf import tiny
from tests.hf.models import batch, on_device, with_lora
from tests.ops.setups import DEVICE

FACTORS = 28
CHECKPOINTING = pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])


def twins(checkpointing=None):
    """The first casts each factor with an autograd node of its own, as a model whose factors are plain tensors does."""
    models = on_device(tiny.model("llama"), tiny.model("llama"))
    for model in models if checkpointing else ():
        model.gradient_checkpointing_enable(checkpointing)
    models = [with_lora(model) for model in models]
    for model in models:
        logitless.patch(model)
    return models


def forward(model, one_by_one=False):
    with pytest.MonkeyPatch.context() as patcher, torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
        if one_by_one:
            patcher.setattr("logitless.hf.layers.projections.cast_factor", lambda _, each, dtype: each.to(dtype))
        return model(**batch()).loss


def gradients(model, one_by_one=False, **options):
    model.zero_grad()
    with pytest.MonkeyPatch.context() as patcher:
        if one_by_one:
            patcher.setattr("logitless.hf.layers.projections.cast_factor", lambda _, each, dtype: each.to(dtype))
        forward(model).backward(**options)
    return [each.grad for each in trained(model)]


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def assert_equal(got, want):
    assert len(got) == FACTORS and all(each.dtype == torch.float32 and each.any() for each in got)
    # A GPU's matmul writes these gradients in fp32, which autograd's own casts would have rounded.
    rounding = torch.finfo(torch.bfloat16).eps if got[0].is_cuda else 0
    torch.testing.assert_close(got, want, rtol=rounding, atol=rounding * 1e-3 * max(each.abs().max() for each in want))


@pytest.fixture
def counts(monkeypatch):
    """How many casts were made in all, and how many of them in each joint launch."""
    counts, stand_in, copy_each = {"all": 0, "joint": []}, casts.stand_in, casts.copy_each
    monkeypatch.setattr(casts, "stand_in", lambda *each: counts.update(all=counts["all"] + 1) or stand_in(*each))
    monkeypatch.setattr(casts, "copy_each", lambda *each: counts["joint"].append(len(each[0])) or copy_each(*each))
    return counts


@CHECKPOINTING
def test_steps_equal_those_with_a_cast_for_each_use(checkpointing, counts):
    plain, model = twins(checkpointing)
    for _ in range(3):
        assert_equal(gradients(model), gradients(plain, one_by_one=True))
        for each, twin in zip(trained(plain), trained(model), strict=True):
            each.data.sub_(each.grad.sign() / 64)
            twin.data.copy_(each)  # As bitsandbytes' optimizers do, this leaves the version as it is.
    assert counts["joint"] == [0, FACTORS, FACTORS]
    assert counts["all"] == 3 * FACTORS * (2 if checkpointing and checkpointing["use_reentrant"] else 1)


def test_a_hook_may_change_a_factor_in_the_middle_of_a_forward(counts):
    plain, model = twins()
    gradients(model)
    for each in (plain, model):
        layer = each.get_submodule("base_model.model.model.layers.1")
        layer.register_forward_pre_hook(lambda layer, _: [p.data.mul_(2) for p in trained(layer)] and None)
    assert_equal(gradients(model), gradients(plain, one_by_one=True))
    assert not any(counts["joint"])


def test_a_step_between_a_forward_and_its_backward_leaves_the_gradients_of_that_forward():
    plain, model = twins()
    want, loss = gradients(plain, one_by_one=True), forward(model)
    with torch.no_grad():
        for each in trained(model):
            each.mul_(2)
    forward(model)
    assert_equal(list(torch.autograd.grad(loss, trained(model))), want)


@CHECKPOINTING
def test_a_teacher_s_factors_may_be_swapped_in_between_a_forward_and_its_backward(checkpointing):
    plain, model = twins(checkpointing)
    want, loss = gradients(plain, one_by_one=True), forward(model)
    for each in trained(model):
        each.data.mul_(2)
    teachers = [forward(model), forward(model)]
    for each in trained(model):
        each.data.div_(2)
    loss.backward()
    assert_equal([each.grad for each in trained(model)], want)
    assert all(each != loss for each in teachers)


@CHECKPOINTING
def test_a_loss_that_is_kept_keeps_no_cast(checkpointing):
    _, model = twins(checkpointing)
    losses = [forward(model), forward(model)]
    losses[0].backward(retain_graph=True)
    for loss in losses:
        loss.backward()
    gc.collect()
    assert not any(key[0] in set(map(id, trained(model))) for key in casts._pending)


def test_checkpointing_keeps_no_weight_that_a_hook_streams_in():
    (plain, model), streamed = twins({"use_reentrant": False}), []

    def stream_in(layer, _):
        for base in [each.base_layer for each in layer.modules() if hasattr(each, "base_layer")]:
            base.weight = torch.nn.Parameter(base.weight.clone(), requires_grad=False)
            streamed.append(weakref.ref(base.weight))

    for layer in model.get_decoder().layers:
        layer.register_forward_pre_hook(stream_in)
    loss, used = forward(model), list(streamed)
    for layer in model.get_decoder().layers:
        stream_in(layer, ())
    assert len(used) == FACTORS // 2 and not any(each() is not None for each in used)
    loss.backward()
    assert_equal([each.grad for each in trained(model)], gradients(plain, one_by_one=True))


def test_a_second_derivative_reaches_the_factors():
    found = []
    for model, one_by_one in zip(twins(), (True, False), strict=True):
        logitless.patch(model, head=False)
        model.set_attn_implementation("eager")
        first = torch.autograd.grad(forward(model, one_by_one), trained(model), create_graph=True)
        found.append(torch.autograd.grad(sum(each.square().sum() for each in first), trained(model)))
    # The two add up a factor's gradients in different dtypes.
    assert all((got - want).norm() < 2e-2 * want.norm() for want, got in zip(*found, strict=True))
