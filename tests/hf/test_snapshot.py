"""A fused path runs only while all that it skips is the code and settings that were probed."""

import functools
import random

import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import add_hook_to_module
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.loss import loss_utils

import logitless
from logitless.hf import FallbackWarning, probing, state
from logitless.hf.snapshot import Snapshot
from tests.hf import changes, tiny
from tests.hf.changes import MOMENTS, ON_A_MODULE, AfterForward, compare, masked, modeling
from tests.hf.models import subclass, with_lora

EVERYWHERE = ["q_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
LAYER = "model.layers.0"
Q = f"{LAYER}.self_attn.q_proj"


def random_change(seed):
    """Draw once for each model that it is made to, so that the twins get the same."""

    def change(model, patcher):
        draw = random.Random(seed)
        what = draw.choice(["module"] * 4 + ["function", "setting"])
        if what == "module":
            called = (each for each in model.modules() if not isinstance(each, nn.ModuleDict | nn.ModuleList))
            inner = [each for each in called if each not in (model, model.model, model.model.embed_tokens)]
            module = draw.choice([each for each in inner if not isinstance(each, nn.ParameterDict)])
            draw.choice(list(ON_A_MODULE.values()))(module, patcher)
        elif what == "function":
            changes.wrap(patcher, *draw.choice(list(changes.FUNCTIONS.values()))(model))
        else:
            holder, key, value = draw.choice(list(changes.settings_of(model)))
            holder[key] = value

    return change


@pytest.mark.parametrize("seed", range(200))
def test_any_change_at_any_moment_gives_the_stock_step(seed):
    draw = random.Random(f"model {seed}")
    options = draw.choice(MOMENTS), draw.choice([None, EVERYWHERE]), draw.choice(["qwen2", "gemma2"])
    report = compare(random_change(seed), *options)
    assert report.fused_calls or report.fallbacks or not report.fused


def at(path, change):
    return lambda model, patcher: change(model.get_submodule(path), patcher)


def replacing_b(path, make):
    def change(model, patcher):
        factors = model.get_submodule(path).lora_B
        factors["default"] = tiny.fill(make(factors["default"]))

    return change


def biased(old):
    return nn.Linear(old.in_features, old.out_features, bias=True)


def accelerate_hook(path, function):
    return at(path, lambda module, _: add_hook_to_module(module, AfterForward(function)))


def with_z_loss(logits, *args, **kwargs):
    return loss_utils.ForCausalLMLoss(logits, *args, **kwargs) + logits.logsumexp(-1).square().mean()


def smoothed(holder, name):
    return lambda _, patcher: patcher.setattr(holder, name, functools.partial(F.cross_entropy, label_smoothing=0.3))


def quantised(x, weight, bias=None):
    return torch.matmul(x, (weight + ((4 * weight).round() / 4 - weight).detach()).T) + (0 if bias is None else bias)


def lora_with_relu(self, x):
    return self.base_layer(x) + self.lora_B["default"](self.lora_A["default"](x).relu()) * self.scaling["default"]


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = (args[0], args[1] / 2, *args[2:]) if function is F.linear else args
        return function(*args, **kwargs or {})


def halving(model, patcher):
    model.register_forward_pre_hook(lambda *_: Halving().__enter__() and None)
    model.register_forward_hook(lambda *_: Halving().__exit__(None, None, None))


def weighted_by_spread(model, patcher):
    base = type(model)

    def forward(self, *args, **kwargs):
        output = base.forward(self, *args, **kwargs)
        output.loss = output.loss * output.logits.detach().std()
        return output

    subclass(model, forward)


def interleaved(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


ON_THE_HEAD = {
    **{f"{name} on B": (at("lm_head.lora_B.default", change), ["lm_head"]) for name, change in ON_A_MODULE.items()},
    "B behind a GELU": (replacing_b("lm_head", lambda old: nn.Sequential(nn.GELU(), old)), ["lm_head"]),
    "B with a bias": (replacing_b("lm_head", biased), ["lm_head"]),
    "LoRA's forward": (lambda _, p: p.setattr(peft.tuners.lora.Linear, "forward", lora_with_relu), ["lm_head"]),
    "accelerate hook that masks": (accelerate_hook("lm_head", masked), None),
    "accelerate hook": (accelerate_hook("lm_head", torch.tanh), None),
    "call that masks": (lambda model, _: changes.with_method(model.lm_head, "__call__", masked), None),
    "compiled by itself": (lambda model, _: model.lm_head.compile(backend="eager"), None),
    "loss_type": (lambda model, _: setattr(model, "loss_type", "ForMaskedLM"), None),
    "LOSS_MAPPING": (lambda _, patcher: patcher.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", with_z_loss), None),
    "fixed_cross_entropy": (lambda _, patcher: changes.wrap(patcher, loss_utils, "fixed_cross_entropy"), None),
    "F.cross_entropy": (smoothed(F, "cross_entropy"), None),
    "F.linear": (lambda _, patcher: patcher.setattr(F, "linear", quantised), None),
    "nn.Linear": (lambda _, p: p.setattr(nn.Linear, "forward", lambda m, x: quantised(x, m.weight, m.bias)), None),
    "function mode": (halving, None),
    "class of the model": (weighted_by_spread, None),
}


@pytest.mark.parametrize("moment", MOMENTS[::2])
@pytest.mark.parametrize("name", ON_THE_HEAD)
def test_a_change_to_what_the_head_skips_is_a_reported_fallback(name, moment):
    change, targets = ON_THE_HEAD[name]
    report = compare(change, moment, targets)
    assert report.fused_calls == (moment == MOMENTS[2]) and (len(report.fallbacks) == 1 or not report.fused)


def relu_inside(model, patcher):
    model.get_submodule(f"{LAYER}.mlp.act_fn").act = F.relu


IN_A_LAYER = {
    "bias on q_proj's B": (replacing_b(Q, biased), {"targets": ["q_proj"]}),
    "bias on up_proj's B": (replacing_b(f"{LAYER}.mlp.up_proj", biased), {"targets": ["up_proj"]}),
    "accelerate hook on the activation": (accelerate_hook(f"{LAYER}.mlp.act_fn", torch.tanh), {}),
    "accelerate hook on B": (accelerate_hook(f"{Q}.lora_B.default", torch.tanh), {"targets": ["q_proj"]}),
    "function in a GELU": (relu_inside, {"hidden_act": "gelu"}),
    "function in Gemma's GELU": (relu_inside, {"family": "gemma2"}),
    "rotate_half": (lambda model, p: p.setattr(modeling(model), "rotate_half", lambda x: interleaved(x).flip(-1)), {}),
    "Tensor.pow": (lambda _, patcher: changes.wrap(patcher, torch.Tensor, "pow", torch.sqrt), {}),
}


@pytest.mark.parametrize("moment", MOMENTS[::2])
@pytest.mark.parametrize("name", IN_A_LAYER)
def test_a_change_to_what_a_layer_skips_is_a_reported_fallback(name, moment):
    change, options = IN_A_LAYER[name]
    report = compare(change, moment, **options)
    assert report.layer_fallbacks or report.stock_layers


def test_a_change_that_another_kernel_serves_is_probed_again_and_fused():
    def change(model, patcher):
        patcher.setattr(modeling(model), "rotate_half", interleaved)
        model.get_submodule(f"{LAYER}.mlp").act_fn = nn.GELU()
        model.model.norm.variance_epsilon = 0.5

    report = compare(change, MOMENTS[2])
    assert report.layer_calls == {"rms_norm": 6, "rope": 2, "swiglu": 2} and not report.layer_fallbacks


def test_an_activation_that_is_a_plain_function_is_followed():
    stock, patched, report = tiny.twins()
    for function in (F.silu, F.relu):
        for model in (stock, patched):
            model.model.layers[0].mlp._modules.pop("act_fn", None)
            model.model.layers[0].mlp.act_fn = function
        tiny.assert_same_step(stock, patched)
    assert report.layer_calls["swiglu"] == 3


def test_a_layer_that_stores_something_stays_stock():
    def forward(self, x):
        self.product = F.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(self.product)

    model = tiny.model()
    subclass(model.model.layers[0].mlp, forward)
    assert "stores `product`" in str(logitless.patch(model))


def test_an_integer_that_the_forward_reads_is_followed():
    def forward(self, input_ids, labels, **kwargs):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        if self.live:
            logits[..., self.live :] = -30
        return modeling(self).CausalLMOutputWithPast(self.loss_function(logits, labels, tiny.VOCAB), logits)

    models = tiny.model(), tiny.model()
    for model in models:
        subclass(model, forward)
        model.live = 0
    logitless.patch(models[1])
    tiny.assert_same_step(*models)
    for model in models:
        model.live = 200
    with pytest.warns(FallbackWarning, match="more to the logits"):
        tiny.assert_same_step(*models, fused=False)


@pytest.mark.parametrize("path", ["lm_head", f"{LAYER}.mlp.gate_proj"])
def test_patching_does_not_advance_a_parametrization(path):
    def change(model, patcher):
        torch.manual_seed(0)
        nn.utils.parametrizations.spectral_norm(model.get_submodule(path))

    assert compare(change, MOMENTS[0]).fused_calls == 1


def test_trainable_tokens_that_drop_the_head_s_bias_are_left_to_peft(monkeypatch):
    def without_bias(self, x):
        return F.linear(x, self.get_merged_weights(self.active_adapters))

    monkeypatch.setattr(peft.tuners.trainable_tokens.TrainableTokensLayer, "forward", without_bias)
    stock, patched = (with_lora(tiny.model("phi"), trainable_token_indices={"lm_head": [5, 200]}) for _ in range(2))
    with pytest.warns(FallbackWarning, match="upgrade peft"):
        logitless.patch(patched)
    tiny.assert_same_step(stock, patched, fused=False)


@pytest.mark.parametrize("moment", MOMENTS[1:])
@pytest.mark.parametrize("name", ["hook", "F.cross_entropy"])
def test_a_compiled_call_falls_back_too(name, moment):
    torch.compiler.reset()
    hook = at("lm_head", lambda head, _: head.register_forward_hook(lambda module, args, output: masked(output)))
    report = compare(hook if name == "hook" else ON_THE_HEAD[name][0], moment, compiled=True)
    assert report.fused_calls == (moment == MOMENTS[2]) and len(report.fallbacks) == 1


def test_a_torch_that_takes_no_guard_costs_the_compiled_call_its_fusing(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(state, "add_guard", lambda *_: False)
    report = compare(lambda *_: None, MOMENTS[1], compiled=True)
    assert ["this torch cannot check" in reason for reason in report.fallbacks] == [True]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_steady_run_probes_nothing_again(monkeypatch, checkpointed):
    model = with_lora(tiny.model(), target_modules=EVERYWHERE, lora_dropout=0.1)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    report = logitless.patch(model)

    def round_of_dpo(length):
        tiny.step(model.train(), tiny.batch(length=length))
        with torch.no_grad():
            with model.disable_adapter():
                model(**tiny.batch(length=length))
            model.eval()(**tiny.batch(length=length))

    round_of_dpo(12)
    monkeypatch.setattr(probing, "in_new_thread", lambda _: pytest.fail("probed again"))
    round_of_dpo(15)
    assert report.fused_calls == 6 and not report.layer_fallbacks


@pytest.mark.parametrize("count", [1, 40])
def test_a_name_that_was_absent_is_noticed_when_it_appears(count):
    table, snapshot = {"kept": 1}, Snapshot()
    for name in range(count):
        snapshot.item(table, name)
    snapshot.seal()
    table["other"] = 2
    assert snapshot.holds()
    table[count - 1] = None
    assert not snapshot.holds()
