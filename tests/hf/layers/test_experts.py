import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import logitless
from tests.hf import tiny
from tests.hf.backbone.batches import padded
from tests.hf.layers import experts_models as models
from tests.hf.layers.experts_models import assert_fused_step, assert_same_step, experts_of, twins, with_lora
from tests.ops.setups import DEVICE

pytestmark = models.needs_stacked_experts


@pytest.mark.parametrize("family", models.FAMILIES)
def test_families(family):
    stock, patched, report = twins(family)
    assert report.fused_layers == {"experts": 1}
    gradients = assert_fused_step(stock, patched, report)[1]
    assert any(each.any() for name, each in gradients.items() if name.endswith(("gate.weight", "router.weight")))


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_topk_prob": False, "experts_implementation": "eager"},
        {"hidden_act": "gelu_new", "output_router_logits": True, "router_aux_loss_coef": 0.5},
    ],
    ids=str,
)
def test_routers_and_implementations(route, changes):
    assert_fused_step(*twins(**changes))


@pytest.mark.parametrize(
    ("family", "inner"), [("qwen3_moe", 8), ("qwen3_moe", 16), ("qwen3_moe", 32), ("gpt_oss", 16), ("gpt_oss", 32)]
)
def test_lora_equals_peft_s_whichever_axis_is_longer(family, inner):
    stock, patched, report = twins(family, with_lora, moe_intermediate_size=inner, intermediate_size=inner)
    assert_fused_step(stock, patched, report)
    assert report.joined_calls == {"experts": 1} and "1 experts (1 with LoRA)" in report.layers


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_checkpointing(route, family, reentrant):
    stock, patched, report = twins(family, with_lora)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.enable_input_require_grads()
    assert_fused_step(stock, patched, report)
    assert report.layer_calls["experts"] == 2


def test_lora_with_its_axes_swapped_as_in_older_peft():
    def prepare(base):
        experts_of(base).is_transposed = True
        model = with_lora(base)
        experts_of(base).is_transposed = False
        return model

    assert_fused_step(*twins(prepare=prepare, moe_intermediate_size=16))


def test_a_trained_adapter_loads_and_merges_without_us(tmp_path):
    _, patched, report = twins(prepare=with_lora)
    inputs = tiny.batch(device=DEVICE)
    tiny.step(patched, inputs)
    torch.optim.SGD([each for each in patched.parameters() if each.requires_grad], 1.0).step()
    patched.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(with_lora(models.model()).unload(), tmp_path).merge_and_unload()
    torch.testing.assert_close(merged(**inputs).loss, patched(**inputs).loss)
    assert report.joined_calls["experts"] == 2


def test_switching_adapters():
    def prepare(base):
        model = with_lora(base, ["experts.down_proj"])
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"]))
        return tiny.fill(model)

    stock, patched, report = twins(prepare=prepare)
    for names in (["other"], ["default", "other"]):
        for each in (stock, patched):
            each.base_model.set_adapter(names)
        assert_fused_step(stock, patched, report)
    inputs = tiny.batch(device=DEVICE)
    with stock.disable_adapter(), patched.disable_adapter():
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)
    patched.merge_adapter()
    torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss)
    assert (report.layer_calls, report.joined_calls, report.layer_fallbacks) == ({"experts": 4}, {"experts": 2}, {})


def test_lora_added_after_the_patch():
    stock, patched, report = twins()
    assert_fused_step(with_lora(stock), with_lora(patched), report)


def test_the_report_says_when_no_adapter_reaches_the_experts():
    assert "1 experts (none with LoRA)" in twins(prepare=lambda base: with_lora(base, None))[2].layers


def test_lora_on_a_bias_stays_peft_s():
    stock, patched, report = twins("gpt_oss", lambda base: with_lora(base, [*models.TARGETS, "experts.down_proj_bias"]))
    assert_same_step(stock, patched)
    assert any("LoRA also targets its `down_proj_bias`" in each for each in report.stock_layers)


def test_a_hook_that_reads_the_weights_sees_lora_in_them():
    stock, patched, report = twins(prepare=with_lora)
    assert_fused_step(stock, patched, report)
    for each in (stock, patched):
        experts_of(each).register_forward_hook(lambda module, _, output: output * module.down_proj.std())
    assert_same_step(stock, patched)
    assert ["watches the experts under its LoRA" in each for each in report.layer_fallbacks] == [True]


def test_lora_on_experts_that_are_compiled_by_themselves():
    stock, patched, report = twins(prepare=with_lora)
    experts_of(patched).compile(backend="eager")
    assert_same_step(stock, patched)
    assert any("is compiled by itself" in each for each in report.layer_fallbacks)


def test_weights_that_a_hook_lends_for_one_call(route):
    def prepare(model):
        weight, layer = experts_of(model).down_proj, model.model.layers[0]
        own = weight.data
        layer.register_forward_pre_hook(lambda *_: setattr(weight, "data", own.mul(4).round() / 4))
        layer.register_forward_hook(lambda *_: setattr(weight, "data", own))
        return model

    assert_fused_step(*twins(prepare=prepare))


def test_unpadding_with_lora_and_the_router_s_loss(route):
    stock, patched, report = twins(prepare=with_lora, output_router_logits=True, router_aux_loss_coef=0.5)
    inputs = {name: each.to(DEVICE) for name, each in padded("abcdef", "abc...").items()}
    tiny.assert_same_step(stock, patched, inputs)
    assert report.tokens_computed < report.tokens_given and report.joined_calls == {"experts": 1}


@pytest.mark.filterwarnings("ignore:logitless")
def test_under_fp8_all_they_stay_exact_and_the_report_says_so():
    report = logitless.patch(patched := models.model(), layers=["experts"], precision="fp8-all")
    tiny.step(patched, tiny.batch(device=DEVICE))
    assert report.layer_calls["experts"] == 1 and "experts' matmuls stay exact" in str(report)


def test_inference_is_stock():
    stock, patched, report = twins(prepare=lambda base: with_lora(base.eval()))
    ids = tiny.batch(device=DEVICE)["input_ids"]
    with torch.no_grad():
        assert torch.equal(patched(ids).logits, stock(ids).logits)
    assert not report.layer_calls and not report.layer_fallbacks


def test_copies_and_unpatching():
    stock, patched, report = twins(prepare=with_lora)
    assert_same_step(stock, copy.deepcopy(patched))
    logitless.unpatch(patched)
    assert_same_step(stock, patched, fused=False)
    assert not report.layer_calls


def test_a_changed_limit_is_followed():
    stock, patched, report = twins("gpt_oss")
    assert_fused_step(stock, patched, report)
    experts_of(stock).limit = experts_of(patched).limit = 0.5
    assert_fused_step(stock, patched, report)


def test_autocast_with_fp32_weights(route):
    stock, patched, report = twins(prepare=with_lora, num_experts_per_tok=4)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_fused_step(stock, patched, report, tolerance=5e-2)


class HandWritten(nn.Module):
    """Experts that do not go through transformers' implementations. `oddity` may change any step."""

    def __init__(self, source, oddity):
        super().__init__()
        self.gate_up_proj, self.down_proj, self.oddity = source.gate_up_proj, source.down_proj, oddity

    def forward(self, x, chosen, weights):
        out, weights = torch.zeros_like(x), self.oddity.get("weights", _same)(weights)
        for expert in range(len(self.down_proj)):
            tokens, choices = (each[: self.oddity.get("capacity")] for each in torch.where(chosen == expert))
            gate, up = self.oddity.get("z", _same)(F.linear(x[tokens], self.gate_up_proj[expert])).chunk(2, -1)
            y = F.linear(self.oddity.get("activation", F.silu)(gate) * up, self.down_proj[expert])
            out = out.index_add(0, tokens, y * weights[tokens, choices, None])
        return out + x * (chosen > 3).sum(1, keepdim=True) if "identity" in self.oddity else out


def _same(tensor):
    return tensor


def hand_written(oddity, model):
    model.model.layers[0].mlp.experts = HandWritten(experts_of(model), oddity)
    return model


def test_experts_are_known_by_what_they_compute():
    assert_fused_step(*twins(prepare=functools.partial(hand_written, {})))


ODDITIES = {
    "a far clamp": {"z": lambda z: z.clamp(-1000, 1000)},
    "up before gate": {"z": lambda z: z.roll(z.shape[-1] // 2, -1)},
    "another activation": {"activation": F.mish},
    "a detached router": {"weights": torch.detach},
    "normalised weights": {"weights": lambda weights: weights.softmax(-1)},
    "a capacity": {"capacity": 20},
    "experts that are the identity": {"identity": True},
}


@pytest.mark.parametrize("oddity", ODDITIES.values(), ids=ODDITIES)
def test_other_formulas_stay_stock_and_are_reported(oddity):
    stock, patched, report = twins(prepare=functools.partial(hand_written, oddity))
    assert not report.fused_layers
    assert any(each.startswith("HandWritten: it") for each in report.stock_layers), report
    assert_same_step(stock, patched)
