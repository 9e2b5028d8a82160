import copy
import pickle

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import logitless
from logitless.finetune.model.quantize import keep_trainable
from logitless.hf.layers.experts import layer
from logitless.hf.layers.experts.four_bit import FourBitStack, quantized
from logitless.hf.layers.experts.loading import dequantize_experts, nf4_config
from tests.hf import tiny
from tests.hf.layers import experts_models as models
from tests.hf.layers.experts_models import experts_of
from tests.ops import setups
from tests.ops.setups import DEVICE

pytest.importorskip("bitsandbytes")
pytestmark = models.needs_stacked_experts


@pytest.fixture(scope="module", params=["qwen3_moe", "gpt_oss"])
def folder(request, tmp_path_factory):
    """The block size of 64 divides no width."""
    models.model(request.param).save_pretrained(folder := tmp_path_factory.mktemp("moe"))
    return folder


def load(folder, config=None, **options):
    config = config or nf4_config(torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": DEVICE}, **options)
    keep_trainable(model)
    return model.train()


def with_decoded_experts(model):
    for name, weight in list((experts := experts_of(model)).named_parameters()):
        if isinstance(weight, FourBitStack):
            setattr(experts, name, torch.nn.Parameter(weight.decoded(), False))
    return model


def with_adapter(base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=models.TARGETS, init_lora_weights=False)
    return peft.get_peft_model(base, config)


def test_experts_are_quantised_as_they_load(folder):
    model, exact = load(folder), experts_of(AutoModelForCausalLM.from_pretrained(folder))
    for name in ("gate_up_proj", "down_proj"):
        got, want = getattr(experts_of(model), name), getattr(exact, name)
        assert 2 * got.codes.nbytes == want.numel()
        assert 0.05 < (got.decoded().cpu() - want).norm() / want.norm() < 0.12
    assert model.is_loaded_in_4bit and model.quantization_method == "bitsandbytes"
    assert type(model.model.layers[0].self_attn.q_proj).__name__ == "Linear4bit"


def test_skipped_modules_stay_as_they_are(folder):
    model = load(folder, nf4_config(llm_int8_skip_modules=["lm_head", "experts"]))
    assert type(experts_of(model).down_proj) is torch.nn.Parameter


@pytest.mark.parametrize("reentrant", [None, False])
def test_the_kernels_train_as_peft_does_on_the_decoded_weights(folder, reentrant):
    stock, patched = with_adapter(with_decoded_experts(load(folder))), with_adapter(load(folder))
    if reentrant is not None:
        patched = with_adapter(peft.prepare_model_for_kbit_training(load(folder), True, {"use_reentrant": reentrant}))
    with setups.GENERAL[0].active():
        models.assert_fused_step(stock, patched, logitless.patch(patched, layers=["experts"]))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_stock_code_gets_them_decoded(folder, implementation):
    want = with_adapter(with_decoded_experts(load(folder, experts_implementation=implementation)))
    got, inputs = with_adapter(load(folder, experts_implementation=implementation)), tiny.batch(device=DEVICE)
    for _ in range(2):
        assert tiny.largest_error(tiny.step(got, inputs)[1], tiny.step(want, inputs)[1])[0] < 1e-6
    with torch.inference_mode(), got.disable_adapter(), want.disable_adapter():
        torch.testing.assert_close(got.eval()(**inputs).logits, want.eval()(**inputs).logits)
    with torch.inference_mode():
        torch.testing.assert_close(got(**inputs).logits, want(**inputs).logits)
    assert isinstance(experts_of(got).down_proj, FourBitStack)


def test_the_adapter_loads_on_the_stock_model_and_merges_into_the_dequantised_one(folder, tmp_path):
    model, inputs = with_adapter(load(folder)), tiny.batch(device=DEVICE)
    model.save_pretrained(tmp_path)
    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder).to(DEVICE), tmp_path)
    torch.testing.assert_close(peft.get_peft_model_state_dict(stock), peft.get_peft_model_state_dict(model))
    merged = peft.PeftModel.from_pretrained(load(folder).dequantize(), tmp_path).merge_and_unload()
    torch.testing.assert_close(merged(**inputs).loss, model(**inputs).loss)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_into_4_bits_is_quantised_again(folder, safe_merge):
    model, want = with_adapter(load(folder)), with_adapter(with_decoded_experts(load(folder))).merge_and_unload()
    with pytest.warns(UserWarning, match="quantised again"):
        got = experts_of(model.merge_and_unload(safe_merge=safe_merge)).down_proj
    torch.testing.assert_close(got.decoded(), quantized(experts_of(want).down_proj).decoded())


@pytest.mark.parametrize("foreach", [False, True])
def test_training_the_codes_is_refused(foreach):
    weight = quantized(torch.randn(3, 8, 24, device=DEVICE)).requires_grad_()
    weight.square().sum().backward()
    with pytest.raises(RuntimeError, match="cannot be trained"):
        torch.optim.SGD([weight], foreach=foreach).step()


def test_the_compute_dtype_outlasts_a_cast_to_fp32(folder, monkeypatch):
    model, dtypes = with_adapter(peft.prepare_model_for_kbit_training(load(folder, nf4_config()), False)), []
    monkeypatch.setattr(layer, "mix", lambda x, *rest: dtypes.append(rest[-1]) or x)
    logitless.patch(model, head=False, layers=["experts"])
    with setups.GENERAL[0].active():
        model(**tiny.batch(device=DEVICE))
    assert dtypes == [torch.bfloat16]


def test_torch_compile_steps_around_them():
    module, x = torch.nn.ParameterList([quantized(torch.randn(3, 8, 24, device=DEVICE))]), torch.ones(24, device=DEVICE)
    got = torch.compile(lambda x: (module[0].mT.sum(-1) * x).sin(), backend="aot_eager")(x)
    torch.testing.assert_close(got, (module[0].decoded().mT.sum(-1) * x).sin())


def test_the_config_as_a_dict(folder):
    assert isinstance(experts_of(load(folder, nf4_config().to_dict())).down_proj, FourBitStack)


def test_the_base_is_not_saved_in_part(folder, tmp_path):
    with pytest.raises(ValueError, match="not serializable"):
        load(folder).save_pretrained(tmp_path)
    logitless.hf.quantize_experts(model := AutoModelForCausalLM.from_pretrained(folder))
    with pytest.raises(RuntimeError, match="dequantize_experts first"):
        model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="quantised again"):
        experts_of(model).down_proj[1] = 0
    dequantize_experts(model)
    model.save_pretrained(tmp_path)
    weight = experts_of(AutoModelForCausalLM.from_pretrained(tmp_path)).down_proj
    assert weight[0].any() and not weight[1].any()


def test_a_checkpoint_of_another_shape_is_refused(folder):
    size = "intermediate_size" if "gpt_oss" in (folder / "config.json").read_text() else "moe_intermediate_size"
    with pytest.raises(RuntimeError, match=r"conversion|mismatch"):
        load(folder, **{size: 16})


def test_casts_copies_and_broadcasts_keep_the_codes():
    module = torch.nn.ParameterList([quantized(torch.randn(3, 8, 24, device=DEVICE))])
    want = module[0].decoded()
    with torch.no_grad():
        module[0].copy_(want)
        with pytest.warns(UserWarning, match="quantised again"):
            module[0].double().mul_(2)
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module.cpu().bfloat16()):
        assert isinstance(each[0], FourBitStack) and each[0].codes.device == each[0].device
        torch.testing.assert_close(each[0] + 0, want.to(each[0].device, each[0].dtype))
