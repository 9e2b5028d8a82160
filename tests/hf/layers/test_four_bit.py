"""bitsandbytes' 4-bit layers are joined and give the stock result, or are called as they are."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import logitless
from logitless.ops.backend import force_route
from tests.hf import tiny
from tests.hf.models import batch, subclass
from tests.ops import setups
from tests.ops.layers.cases import normal

bnb = pytest.importorskip("bitsandbytes")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def kernels():
    with setups.GENERAL[0].active():
        yield


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Loads a Qwen2, whose q, k and v have a bias, as users do."""
    folder = tmp_path_factory.mktemp("model")
    tiny.model("qwen2", hidden_size=64, intermediate_size=128, head_dim=16, num_hidden_layers=1).save_pretrained(folder)

    def load(dtype=FP32, compute=None, prepared=False, lora=(), kind="nf4", nested=True, storage=torch.uint8, skip=()):
        settings = {"quant_type": kind, "use_double_quant": nested, "quant_storage": storage}
        quantisation = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_compute_dtype=compute or dtype,
            llm_int8_skip_modules=["lm_head", *skip],
            **{f"bnb_4bit_{name}": value for name, value in settings.items()},
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=quantisation, dtype=dtype, device_map={"": setups.DEVICE.type}
        )
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False) if prepared else model
        config = peft.LoraConfig(**{"r": 8, "lora_alpha": 32, "target_modules": "all-linear", **dict(lora)})
        model = peft.get_peft_model(model, config)
        for at, parameter in enumerate(each for name, each in model.named_parameters() if "lora_" in name):
            parameter.data.copy_(normal(*parameter.shape, seed=at, size=0.1))
        return model.train()

    return load


def patch(model):
    return logitless.patch(model, head=False, layers=["lora", "swiglu"], unpad=False)


def decoder_layer(model):
    return model.base_model.model.model.layers[0]


def assert_same_step(stock, patched, **options):
    tiny.assert_same_step(stock, patched, batch(), fused=False, **options)


@pytest.mark.parametrize(
    ("options", "checkpointing"),
    [
        ({}, None),
        ({"kind": "fp4", "nested": False, "lora": {"use_rslora": True, "bias": "all"}}, {"use_reentrant": False}),
        ({"storage": FP32, "lora": {"target_modules": ["q_proj", "up_proj"]}}, {"use_reentrant": True}),
        ({"skip": ["model.layers.0.mlp.up_proj"]}, None),
    ],
    ids=str,
)
def test_a_step_and_the_checkpoint_equal_stock(load, options, checkpointing):
    stock, patched = load(**options), load(**options)
    for model in (stock, patched) if checkpointing else ():
        model.gradient_checkpointing_enable(checkpointing)
        model.enable_input_require_grads()
    report = patch(patched)
    assert_same_step(stock, patched)
    assert set(report.joined_calls) == {"lora", "swiglu"} and not report.unjoined_calls
    for got, want in zip(patched.state_dict().items(), stock.state_dict().items(), strict=True):
        assert got[0] == want[0] and torch.equal(got[1].view(torch.uint8), want[1].view(torch.uint8))


def in_float64(layer):
    """Copy a layer with dense weights that have the decoded values."""
    layer = copy.deepcopy(layer)
    for module in [each for each in layer.modules() if hasattr(each, "base_layer")]:
        base, state = module.base_layer, copy.copy(module.base_layer.weight.quant_state)
        state.dtype, dense = FP32, nn.Linear(base.in_features, base.out_features, bias=False)
        dense.weight.data, dense.bias = bnb.functional.dequantize_4bit(base.weight.data, state), base.bias
        module.base_layer = dense.requires_grad_(False)
    return layer.double()


def results(layer, dtype, autocast):
    x = normal(3, 11, 64).bfloat16().to(setups.DEVICE, dtype).requires_grad_()
    with torch.autocast(setups.DEVICE.type, autocast, enabled=autocast is not None):
        y = layer(x)
    leaves = [x, *(each for each in layer.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y, leaves, normal(*y.shape, seed=1).bfloat16().to(y))


@pytest.mark.parametrize(
    ("dtype", "compute", "prepared", "autocast"),
    [
        (BF16, BF16, False, BF16),
        (FP16, FP16, False, FP16),
        (BF16, BF16, True, BF16),
        (BF16, BF16, True, None),
        (FP16, BF16, True, BF16),
        (BF16, FP32, False, BF16),
        (BF16, FP32, True, None),
    ],
    ids=str,
)
def test_every_mix_of_dtypes_is_within_twice_the_stock_error(load, dtype, compute, prepared, autocast):
    stock, patched = (load(dtype, compute, prepared) for _ in range(2))
    report, given = patch(patched), FP32 if prepared else dtype
    for name in ("self_attn.q_proj", "mlp"):
        theirs, ours = (decoder_layer(model).get_submodule(name) for model in (stock, patched))
        want, got = results(theirs, given, autocast), results(ours, given, autocast)
        for mine, eager, exact in zip(got, want, results(in_float64(theirs), torch.float64, None), strict=True):
            error, allowed = ((each - exact).norm() / exact.norm() for each in (mine, eager))
            assert mine.dtype == eager.dtype and error <= max(2 * allowed, 1e-6) < 0.05
    assert report.joined_calls == {"lora": 1, "swiglu": 1}
    assert [each.dtype for each in patched.parameters()] == [each.dtype for each in stock.parameters()]


def test_no_decoded_weight_is_kept_for_the_backward_pass(load):
    patched, sizes = load(), []
    report = patch(patched)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        decoder_layer(patched).mlp(torch.ones(2, 64, device=setups.DEVICE, requires_grad=True))
    assert report.joined_calls == {"swiglu": 1} and max(sizes) == 128 * 8


def test_a_weight_that_is_replaced_is_read_anew(load):
    stock, patched = load(), load()
    report = patch(patched)
    assert_same_step(stock, patched)
    for model in (stock, patched):
        weight = bnb.nn.Params4bit(normal(128, 64, size=0.2), blocksize=128, quant_type="fp4")
        decoder_layer(model).mlp.up_proj.base_layer.weight = weight.to(setups.DEVICE)
    assert_same_step(stock, patched)
    assert not report.unjoined_calls


def as_fsdp_leaves_it(layer):
    layer.quant_state = layer.weight.quant_state
    layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)


def transposed(layer):
    layer.weight = bnb.nn.Params4bit(normal(64, 128, size=0.2)).to(setups.DEVICE)


def with_other_levels(layer):
    layer.weight.quant_state.code = layer.weight.quant_state.code.bfloat16().float()


@pytest.mark.filterwarnings("ignore:matmul_4bit")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (as_fsdp_leaves_it, "how FSDP works"),
        (transposed, "transposed"),
        (with_other_levels, "gives another result"),
        (lambda layer: subclass(layer, lambda self, x: 1.001 * bnb.nn.Linear4bit.forward(self, x)), "not a plain"),
        (lambda layer: layer.register_forward_hook(lambda module, args, y: 2 * y), "a hook"),
    ],
)
def test_an_unusual_layer_gets_its_own_call_also_when_it_is_recomputed(load, change, reason):
    stock, patched = load(), load()
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        change(decoder_layer(model).mlp.up_proj.base_layer)
    report = patch(patched)
    assert_same_step(stock, patched)
    assert all(reason in each for each in report.unjoined_calls) and sum(report.unjoined_calls.values()) == 4


def test_a_replaced_function_of_bitsandbytes_is_followed(load, monkeypatch):
    stock, patched = load(), load()
    report, matmul = patch(patched), bnb.matmul_4bit
    assert_same_step(stock, patched)
    monkeypatch.setattr(bnb, "matmul_4bit", lambda *args, **kwargs: 1.001 * matmul(*args, **kwargs))
    assert_same_step(stock, patched)
    assert report.joined_calls == {"lora": 4, "swiglu": 1}
    assert {f"runs code from {__name__}" in each for each in report.unjoined_calls} == {True}


def test_a_weight_that_is_packed_for_the_cpu_is_not_read(load, monkeypatch):
    patched = load()
    report, layer = patch(patched), decoder_layer(patched).self_attn.q_proj
    x = torch.ones(2, 64, device=setups.DEVICE)
    layer(x)
    layer.base_layer.weight.quant_state.packing_format_for_cpu = True
    monkeypatch.setattr(bnb.functional, "gemv_4bit", lambda x, *_, **__: x.clone())  # The real one needs AVX-512.
    layer(x)
    assert report.joined_calls == {"lora": 1} and ["packed" in each for each in report.unjoined_calls] == [True]


def test_a_kernel_that_fails_on_this_device_is_not_used(load, monkeypatch):
    monkeypatch.setattr("logitless.kernels.layers.four_bit.decode", lambda *_: 1 / 0)
    stock, patched = load(), load()
    report = patch(patched)
    assert_same_step(stock, patched)
    assert not report.joined_calls and {"ZeroDivisionError" in each for each in report.unjoined_calls} == {True}


def test_without_triton_the_layers_are_called(load):
    stock, patched = load(), load()
    report = patch(patched)
    with force_route("torch"):
        assert_same_step(stock, patched)
    assert not report.joined_calls and {"Triton" in each for each in report.unjoined_calls} == {True}


def test_a_steady_run_with_dropout_probes_nothing_again(load, monkeypatch):
    patched = load(BF16, prepared=True, lora={"lora_dropout": 0.1})
    report = patch(patched)
    with torch.autocast(setups.DEVICE.type, BF16):
        tiny.step(patched, batch())
        monkeypatch.setattr(logitless.hf.probing, "in_new_thread", lambda _: pytest.fail("probed again"))
        tiny.step(patched, batch(1))
    assert report.joined_calls == {"lora": 8, "swiglu": 2}
