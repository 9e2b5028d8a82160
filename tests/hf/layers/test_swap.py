"""Model code and hooks that a swapped layer must either follow or refuse aloud."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import logitless
from logitless.hf import FallbackWarning
from tests.hf import tiny
from tests.hf.models import subclass, with_lora


@pytest.mark.parametrize("kind", ["rms_norm", "lora"])
def test_an_input_changed_in_place_under_checkpointing_is_an_error(kind):
    model = with_lora(tiny.model().bfloat16())
    logitless.patch(model)
    layer = model.base_model.model.model.layers[0]
    module = layer.input_layernorm if kind == "rms_norm" else layer.self_attn.o_proj

    def block(x):
        x = x.clone()
        x += module(x)
        return x.square()

    with torch.autocast("cpu", torch.bfloat16):
        output = checkpoint(block, torch.randn(3, 32).bfloat16().requires_grad_(), use_reentrant=False)
    with pytest.raises(RuntimeError, match=f"the input of {kind} was changed in place"):
        output.sum().backward()


def test_a_product_that_a_hook_edits_is_not_recomputed():
    stock, patched, report = tiny.twins()

    def ablate(module, args):
        args[0].data[..., :24] = 0

    for model in (stock, patched):
        model.model.layers[0].mlp.down_proj.register_forward_pre_hook(ablate)
    tiny.assert_same_step(stock, patched)
    assert report.layer_calls["swiglu"] == 2


def guarding_fp16(self, x):
    product = F.silu(self.gate_proj(x)) * self.up_proj(x)
    return self.down_proj(product.clamp(-64000, 64000) if product.dtype == torch.float16 else product)


def without_autocast(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize("forward", [guarding_fp16, without_autocast])
def test_an_mlp_that_goes_another_way_in_16_bits_stays_stock_there(forward):
    model = tiny.model()
    subclass(model.model.layers[0].mlp, forward)
    report = logitless.patch(model)
    with torch.autocast("cpu", torch.float16):
        model(**tiny.batch())
    assert report.layer_calls["swiglu"] == sum(report.layer_fallbacks.values()) == 1


def test_a_dropout_switched_on_inside_the_activation_is_followed():
    stock, patched = models = tiny.model(), tiny.model()
    for model in models:
        model.model.layers[0].mlp.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(0.0))
    report = logitless.patch(patched)
    for share in (0.0, 0.5):
        for model in models:
            model.model.layers[0].mlp.act_fn[1].p = share
        tiny.assert_same_step(stock, patched)
    assert report.layer_calls["swiglu"] == 3


def test_a_global_hook_still_sees_the_activation():
    stock, patched, _ = tiny.twins()
    activation = type(stock.model.layers[0].mlp.act_fn)
    tiny.assert_same_step(stock, patched)
    hook = nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if isinstance(m, activation) else y)
    with hook, pytest.warns(FallbackWarning, match="watches the head"):
        tiny.assert_same_step(stock, patched, fused=False)


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_scripted_module_is_passed_by(patch_first):
    stock, patched = tiny.model(), tiny.model()
    if patch_first:
        logitless.patch(patched)
    patched.model.layers[0].mlp.act_fn = torch.jit.script(nn.SiLU())
    patched.model.layers[1].mlp.down_proj = torch.jit.script(patched.model.layers[1].mlp.down_proj)
    if not patch_first:
        logitless.patch(patched)
    tiny.assert_same_step(stock, patched)


def test_a_reference_pass_swaps_nothing_between_a_forward_and_its_recomputation():
    model = tiny.model()
    logitless.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    adapted = with_lora(model)
    hidden = model.model(tiny.batch()["input_ids"]).last_hidden_state
    with torch.no_grad():
        adapted(**tiny.batch())
    hidden.square().sum().backward()
    assert all(each.grad.any() for each in adapted.parameters() if each.requires_grad)


OTHER_METHODS = {
    "AdaLoraConfig": {"total_step": 10},
    "LoHaConfig": {},
    "VeraConfig": {"r": 4},
    "OFTConfig": {"oft_block_size": 4},
    "LoraConfig": {"target_modules": ["embed_tokens"], "target_parameters": ["mlp.up_proj.weight"]},
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("method", OTHER_METHODS)
def test_layers_that_only_look_like_lora_are_left_to_peft(method, patch_first):
    models = tiny.model(), tiny.model()
    if patch_first:
        logitless.patch(models[1])
    options = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "up_proj"], **OTHER_METHODS[method]}
    stock, patched = (tiny.fill(peft.get_peft_model(model, getattr(peft, method)(**options))) for model in models)
    report = logitless.patch(patched)
    tiny.assert_same_step(stock, patched)
    assert "lora" not in report.layer_calls and report.layer_calls["swiglu"] == 2
