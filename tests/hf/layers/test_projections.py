"""An MLP's or a LoRA layer's projections run as one op only where no other code could tell."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import logitless
from logitless.ops.backend import force_route
from tests.hf import tiny
from tests.hf.models import batch, on_device, subclass, with_lora


def lora_twins(family="llama", checkpointing=None, **options):
    models = on_device(tiny.model(family, mlp_bias=True), tiny.model(family, mlp_bias=True))
    for model in models if checkpointing else ():
        model.gradient_checkpointing_enable(checkpointing)
    stock, patched = (with_lora(model, **options) for model in models)
    return stock, patched, logitless.patch(patched)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bias": "all", "rank_pattern": {"up_proj": 7}, "alpha_pattern": {"gate_proj": 1}}),
        ("llama", {"target_modules": ["q_proj", "up_proj"]}),
        ("gemma2", {}),
        ("phi3", {}),
    ],
)
def test_lora_is_joined_and_equals_stock(checkpointing, family, options):
    stock, patched, report = lora_twins(family, checkpointing, **options)
    tiny.assert_same_step(stock, patched, batch())
    passes = 2 if checkpointing else 1
    assert set(report.joined_calls) == set(report.fused_layers) - {"rms_norm", "rope"} and not report.unjoined_calls
    assert report.layer_calls["lora"] >= report.fused_layers["lora"] and min(report.joined_calls.values()) >= passes


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("kept", [[], [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]], ids=["none", "mm"])
def test_selective_checkpointing(kept):
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    stock, patched, report = lora_twins(checkpointing={"use_reentrant": False, "context_fn": contexts})
    tiny.assert_same_step(stock, patched, batch())
    assert report.joined_calls == {"lora": 16, "swiglu": 4} and report.layer_calls["lora"] == 28


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_hook_on_the_decoder_layer_may_lend_its_weights_other_data(has_lora):
    models = on_device(tiny.model("llama"), tiny.model("llama"))
    stock, patched = [with_lora(model) for model in models] if has_lora else models
    report = logitless.patch(patched)
    for layer in [layer for model in (stock, patched) for layer in model.get_decoder().layers]:
        own = {each.weight: each.weight.data for each in layer.modules() if type(each) is nn.Linear}

        def lend(*_, own=own, factor=1):
            for weight, data in own.items():
                weight.data = data * factor

        layer.register_forward_pre_hook(functools.partial(lend, factor=2))
        layer.register_forward_hook(lend)
    tiny.assert_same_step(stock, patched, batch())
    assert report.joined_calls["swiglu"] == 2 and not report.unjoined_calls


class Wrapped(torch.Tensor):
    pass


def in_a_subclass(model):
    return model(**batch()).loss.as_subclass(Wrapped)


def around_a_watched_evaluation(model):
    loss = model(**batch()).loss
    with (
        model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").register_forward_hook(doubled),
        torch.no_grad(),
    ):
        model(**batch())
    return loss


def with_a_default_device(model):
    inputs = batch()
    with inputs["labels"].device:
        return model(**inputs).loss


@pytest.mark.parametrize("loss_of", [in_a_subclass, around_a_watched_evaluation, with_a_default_device])
def test_checkpointing_finds_the_same_path_again(loss_of):
    *models, report = lora_twins(checkpointing={"use_reentrant": False})
    for model in models:
        loss_of(model).backward()
    want, got = ({name: p.grad for name, p in model.named_parameters() if p.requires_grad} for model in models)
    assert tiny.largest_error(got, want)[0] < 2e-5 and report.joined_calls["swiglu"] >= 4


def doubled(module, args, output):
    return 2 * output


WATCHERS = {
    "forward hook": lambda linear: linear.register_forward_hook(doubled),
    "hook before": lambda linear: linear.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "backward hook": lambda linear: linear.register_full_backward_pre_hook(lambda module, dys: (2 * dys[0],)),
    "forward": lambda linear: setattr(linear, "forward", lambda x: 2 * type(linear).forward(linear, x)),
}


@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"])
def test_code_around_any_part_of_a_projection_still_runs(watcher, part):
    stock, patched, report = lora_twins()
    tiny.assert_same_step(stock, patched, batch())
    for model in (stock, patched):
        WATCHERS[watcher](model.get_submodule(f"base_model.model.model.layers.1.mlp.down_proj{part}"))
    tiny.assert_same_step(stock, patched, batch())
    assert report.joined_calls["swiglu"] == 3 and re.search(f"not joined: 1 x swiglu: .* from {__name__}", str(report))


def doubled_in_the_mlp(linear):
    return lambda x, weight, bias=None: linear(x, weight, bias) * (2 if len(weight) == 48 else 1)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (doubled_in_the_mlp(function) if function is F.linear else function)(*args, **kwargs or {})


@pytest.mark.parametrize("how", ["function", "class", "mode"])
def test_a_change_to_all_linear_layers_still_applies(monkeypatch, how):
    stock, patched = tiny.model(), tiny.model()
    report = logitless.patch(patched, head=False)
    if how == "function":
        monkeypatch.setattr(F, "linear", doubled_in_the_mlp(F.linear))
    if how == "class":
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(2 * x, self.weight))
    with Doubling() if how == "mode" else torch.enable_grad():
        tiny.assert_same_step(stock, patched, fused=False)
    assert not report.joined_calls and (report.layer_fallbacks if how == "mode" else report.unjoined_calls)


@pytest.mark.parametrize("lora", [False, True])
def test_a_hook_that_is_gone_before_checkpointing_recomputes(lora):
    models = tiny.model(), tiny.model()
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    wrapped = [with_lora(model) if lora else model for model in models]
    logitless.patch(wrapped[1])
    for model, outer in zip(models, wrapped, strict=True):
        down = model.model.layers[0].mlp.down_proj
        with getattr(down, "base_layer", down).register_forward_hook(lambda *_: None):
            loss = outer(**tiny.batch()).loss
        loss.backward()
    want, got = ({name: p.grad for name, p in model.named_parameters() if p.requires_grad} for model in wrapped)
    assert tiny.largest_error(got, want)[0] < 2e-5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda up: subclass(up, lambda self, x: F.linear(x, self.weight) + 1), "not a plain nn.Linear"),
        (lambda up: setattr(up, "weight", nn.Parameter(up.weight.detach().as_subclass(Wrapped))), "not a plain tensor"),
    ],
)
def test_an_unusual_projection_gets_its_own_call(change, reason):
    stock, patched = tiny.model(), tiny.model()
    report = logitless.patch(patched)
    x = torch.randn(2, 3, 32)
    for model in (stock, patched):
        change(model.model.layers[0].mlp.up_proj)
    torch.testing.assert_close(*(model.model.layers[0].mlp(x) for model in (patched, stock)))
    assert [reason in each for each in report.unjoined_calls] == [True]


def test_the_reasons_of_lora_s_own_are_reported():
    *_, patched, report = lora_twins(lora_dropout=0.1, target_modules=["up_proj"])
    with force_route("torch"):
        tiny.step(patched, batch())
        tiny.step(patched.eval(), batch())
    assert report.unjoined_calls == {
        f"{kind}: LoRA's dropout is joined only by a Triton kernel": 2 for kind in ("swiglu", "lora")
    }
    assert report.joined_calls == {"swiglu": 2}
    patched = with_lora(tiny.model().bfloat16(), target_modules=["q_proj"])
    report = logitless.patch(patched)
    tiny.step(patched, tiny.batch())
    assert ["lora: its weights differ in dtype" in reason for reason in report.unjoined_calls] == [True]
