"""With the kernels, LoRA's dropout is joined. PEFT's layers must then agree when they are given the same masks."""

import functools

import pytest
import torch
from torch import nn

import logitless
from logitless.hf.layers import dropout as reading
from tests.hf import tiny
from tests.hf.models import batch, on_device, subclass, with_lora
from tests.ops import setups
from tests.ops.layers.cases import eager_dropout, mask_of


@pytest.fixture
def drawn(monkeypatch):
    """Every mask that is drawn, on the kernels' route."""
    found, draw = [], reading.draw
    monkeypatch.setattr(reading, "draw", lambda *arguments: found.append(draw(*arguments)) or found[-1])
    with setups.GENERAL[0].active():
        yield found


def twins(checkpointing=None, **options):
    models = on_device(*(tiny.model("qwen2", num_hidden_layers=1) for _ in range(2)))
    if checkpointing:
        models[1].gradient_checkpointing_enable(checkpointing)
    stock, patched = (with_lora(model, lora_dropout=0.5, **options) for model in models)
    return stock, patched, logitless.patch(patched, head=False, layers=["lora", "swiglu"], unpad=False)


def dropouts(model):
    return [each for each in model.modules() if isinstance(each, nn.Dropout)]


@pytest.mark.parametrize(
    ("checkpointing", "half"),
    [(None, False), ({"use_reentrant": False}, False), ({"use_reentrant": True}, False), (None, True)],
    ids=str,
)
def test_a_step_is_peft_s_with_the_same_masks(drawn, checkpointing, half):
    stock, patched, report = twins(checkpointing, r=8, lora_alpha=4, use_rslora=True)
    with torch.autocast(setups.DEVICE.type, torch.float16, enabled=half):
        got, got_gradients = tiny.step(patched, batch())
        for module, dropout in zip(dropouts(stock), drawn[:7], strict=True):
            module.forward = functools.partial(eager_dropout, dropout=dropout)
        want, want_gradients = tiny.step(stock, batch())
    tolerance = 2e-2 if half else 2e-5
    torch.testing.assert_close(got.loss, want.loss, rtol=tolerance / 10, atol=0)
    assert tiny.largest_error(got_gradients, want_gradients)[0] < tolerance
    assert len(drawn) == (14 if checkpointing else 7) and not report.unjoined_calls


def test_each_adapter_and_call_has_its_own_mask_from_torch_s_seed_and_eval_has_none(drawn):
    stock, patched, report = twins(target_modules=["q_proj", "k_proj", "v_proj"])
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        patched(**batch())
    masks = torch.stack([mask_of(each, (48, 32)).flatten() for each in drawn]).float()
    assert torch.equal(masks[:3], masks[6:]) and masks[:6].corrcoef().fill_diagonal_(0).abs().max() < 0.12
    tiny.assert_same_step(stock.eval(), patched.eval(), batch(), fused=False)
    assert len(drawn) == 9 and not report.unjoined_calls


def test_a_new_rate_is_followed(drawn):
    _, patched, _ = twins(target_modules=["q_proj"])
    for p in (0.5, 0.1, 0.0):
        dropouts(patched)[0].p = p
        patched(**batch())
    assert [each.p for each in drawn] == [0.5, 0.1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda module: setattr(module, "p", 1.0), "drops everything"),
        (lambda module: subclass(module, lambda self, x: 2 * x), "not torch's own"),
    ],
)
def test_another_dropout_is_called(drawn, change, reason):
    stock, patched, report = twins(target_modules=["q_proj", "v_proj"])
    for module in (*dropouts(stock), *dropouts(patched)):
        change(module)
    torch.testing.assert_close(*(model(**batch()).loss for model in (patched, stock)))
    assert not drawn and [reason in each for each in report.unjoined_calls] == [True]


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(lambda *_: 1 / 0, "fails here: ZeroDivisionError"), (lambda x, dropout: 2 * x, "gives another result")],
)
def test_a_kernel_that_is_wrong_on_this_device_leaves_dropout_to_peft(drawn, monkeypatch, kernel, reason):
    monkeypatch.setattr("logitless.kernels.layers.dropout.apply", kernel)
    monkeypatch.setattr(reading, "_unsupported_reason", reading._unsupported_reason.__wrapped__)
    stock, patched, report = twins(target_modules=["q_proj"])
    tiny.assert_same_step(stock, patched, batch(), fused=False)
    assert not drawn and [reason in each for each in report.unjoined_calls] == [True]


def test_an_input_that_is_changed_afterwards_is_noticed_under_saving_hooks(drawn):
    """PEFT saves the dropped copy, so for it the change is harmless."""
    layer = twins()[1].base_model.model.model.layers[0].self_attn.q_proj
    x = torch.randn(3, 32, device=setups.DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
        y = layer(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def hook_base_layers(model):
    layers = [each for name, each in model.named_modules() if name.endswith("base_layer")]
    return [each.register_forward_hook(lambda *_: None) for each in layers]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_has_the_masks_of_a_forward_pass_whose_hooks_are_gone(drawn, reentrant):
    gradients = []
    for checkpointing in (None, {"use_reentrant": reentrant}):
        model = twins(checkpointing)[1]
        handles = hook_base_layers(model)
        torch.manual_seed(0)
        loss = model(**batch()).loss
        for handle in handles:
            handle.remove()
        loss.backward()
        gradients.append([each.grad for each in model.parameters() if each.requires_grad])
    torch.testing.assert_close(*gradients)
    assert not drawn


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_that_would_change_the_masks_of_a_recomputation_is_refused(drawn, reentrant):
    _, model, report = twins({"use_reentrant": reentrant})
    loss = model(**batch()).loss
    hook_base_layers(model)
    with pytest.raises(RuntimeError, match="Make that change between steps"):
        loss.backward()
    model(**batch()).loss.backward()
    assert len(drawn) == 7 and report.unjoined_calls
