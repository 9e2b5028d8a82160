"""Swapped layers give the stock results, are recognised by what they compute, and leave other models alone."""

import contextlib
import copy
import pickle
import types

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from logitless.hf import FallbackWarning
from logitless.ops.backend import force_route
from tests.hf import tiny
from tests.hf.models import batch, on_device, subclass, with_lora
from tests.ops import setups

LLAMA = {"rms_norm": 5, "rope": 2, "swiglu": 2}
FAMILIES = {
    "llama": ({}, LLAMA),
    "qwen2": ({}, LLAMA),
    "mistral": ({}, LLAMA),
    "qwen3": ({}, {**LLAMA, "rms_norm": 9}),
    "gemma2": ({}, {"rms_norm": 9, "rope": 2, "geglu": 2}),
    "gemma3_text": ({}, {"rms_norm": 13, "rope": 2, "geglu": 2}),
    "phi3": ({"partial_rotary_factor": 0.5}, LLAMA),
    "cohere": ({}, {"rope": 2, "swiglu": 2}),
    "olmo2": ({}, {**LLAMA, "rms_norm": 9}),
}


def unjoined(model):
    """As under an engine that hooks each linear layer. The down projection stays one that is known to only read."""
    for name, module in model.named_modules():
        if name.endswith(("up_proj", "base_layer")) and not name.endswith("down_proj.base_layer"):
            module.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_equals_stock(route, family, joined):
    changes, layers = FAMILIES[family]
    stock, patched, report = tiny.twins(family, **changes)
    tiny.assert_same_step(*on_device(stock, patched if joined else unjoined(patched)), batch())
    assert sum(report.joined_calls.values()) == 2 * joined == 2 - sum(report.unjoined_calls.values())
    assert report.fused_layers == report.layer_calls == layers
    assert report.layer_route.startswith(route) and not report.layer_fallbacks


def errors_against_fp64(build, dtype, autocast):
    """The stock and the patched model's errors over all gradients, and the report."""
    exact, stock, patched = on_device(build(dtype).double(), build(dtype), build(dtype))
    report, want = logitless.patch(patched), tiny.step(exact, batch())[1]
    errors = []
    for model in (stock, patched):
        with torch.autocast(setups.DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = model(**batch()).loss
        loss.backward()
        errors.append(torch.cat([(model.get_parameter(name).grad - want[name]).flatten() for name in want]).norm())
    return *errors, report


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)]
)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("joined", [True, False])
def test_in_bf16_the_error_is_within_twice_the_stock_model_s(route, dtype, autocast, lora, joined):
    def build(dtype):
        model = tiny.model("qwen3").to(dtype)
        model = with_lora(model) if lora else model
        return model if joined else unjoined(model)

    stock, patched, report = errors_against_fp64(build, dtype, autocast)
    assert 0 < patched < 2 * stock
    assert report.layer_calls == report.fused_layers and ("lora" in report.layer_calls) == lora


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("patch_first", [False, True])
def test_without_triton_dropout_has_peft_s_own_masks(checkpointing, patch_first):
    models = on_device(tiny.model(), tiny.model())
    report = logitless.patch(models[1]) if patch_first else None
    for model in models:
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
    stock, patched = (with_lora(model, lora_dropout=0.3) for model in models)
    report = report or logitless.patch(patched)
    with force_route("torch"):
        tiny.assert_same_step(stock, patched, batch())
    assert report.fused_layers["lora"] == 14 <= report.layer_calls["lora"]


def test_several_adapters_switched_off_and_merged():
    stock, patched = models = [with_lora(tiny.model()) for _ in range(2)]
    report = logitless.patch(patched)
    for model in models:
        model.add_adapter("other", peft.LoraConfig(r=3, use_rslora=True, target_modules=["q_proj", "up_proj"]))
        tiny.fill(model).base_model.set_adapter(["default", "other"])
    tiny.assert_same_step(stock, patched)
    with stock.disable_adapter(), patched.disable_adapter():
        torch.testing.assert_close(patched(**tiny.batch()).loss, stock(**tiny.batch()).loss)
    patched.merge_adapter()
    torch.testing.assert_close(patched(**tiny.batch()).loss, stock(**tiny.batch()).loss)
    assert report.layer_calls["lora"] == 14


def test_dora_is_left_to_peft():
    stock, patched = (with_lora(tiny.model(), use_dora=True) for _ in range(2))
    report = logitless.patch(patched)
    tiny.assert_same_step(stock, patched)
    assert report.stock_layers["Linear: it is a variant of LoRA, DoraLinearVariant (plain LoRA is faster)"] == 14
    assert report.layer_calls == report.fused_layers == LLAMA


class Products(TorchDispatchMode):
    """Counts the products whose result is `[tokens, width]`, from an inner size of `depth`."""

    def __init__(self, depth, width):
        super().__init__()
        self.shape, self.count = (depth, width), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.mm.default and args[1].shape == self.shape and not args[1].is_contiguous()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [None, {}, {"lora_dropout": 0.1}, {"layers": ["lora"]}], ids=str)
def test_checkpointing_does_not_repeat_the_last_base_product(options):
    model = tiny.model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layers = (options or {}).get("layers", True)
    model = model if options is None else with_lora(model, lora_dropout=options.get("lora_dropout", 0.0))
    logitless.patch(model, layers=layers)
    with Products(48, 32) as down_projections:
        model(**tiny.batch()).loss.backward()
    assert down_projections.count == 2


class DownInputs(TorchDispatchMode):
    """Keeps a weak reference to the memory of each down projection's input."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and args[1].shape == (48, 32):
            self.found.append(StorageWeakRef(args[0].untyped_storage()))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("joined", [True, False])
def test_the_mlp_s_product_is_not_kept_for_the_backward_pass(joined):
    stock, patched, _ = tiny.twins()
    with DownInputs() as products:
        losses = [model(**tiny.batch()).loss for model in (stock, patched if joined else unjoined(patched))]
    assert all(loss.requires_grad for loss in losses)
    assert [product.expired() for product in products.found] == [False, False, True, True]


def test_the_gate_s_gradient_takes_the_memory_of_the_product_s(monkeypatch):
    from logitless.kernels.layers import glu

    stock, patched, _ = tiny.twins()
    shared, launch = [], glu.backward

    def watched(gate, up, dout, dgate, *rest):
        shared.append(dout.base.data_ptr() == dgate.data_ptr())
        launch(gate, up, dout, dgate, *rest)

    monkeypatch.setattr(glu, "backward", watched)
    with setups.GENERAL[0].active():
        tiny.assert_same_step(*on_device(stock, unjoined(patched)), batch())
    assert shared == [True, True]


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("hook", ["backward", "global", "tensor", "parametrised"])
def test_a_gradient_that_a_hook_keeps_is_not_overwritten(hook):
    _, model, report = tiny.twins()
    down, kept = on_device(model)[0].model.layers[0].mlp.down_proj, []
    for layer in model.model.layers:  # With a module here, a global hook would send the MLP to its stock forward.
        del layer.mlp.act_fn
        layer.mlp.act_fn = F.silu

    def keep(gradient):
        kept.append((gradient, gradient.clone()))

    def after_backward(module, inputs, outputs):
        if module is down:
            keep(inputs[0])

    def before_forward(module, args):
        args[0].register_hook(keep)

    def parametrised():
        def forward(self, x):
            before_forward(self, [x])
            return F.linear(x, self.weight)

        subclass(down, forward)
        nn.utils.parametrize.register_parametrization(down, "weight", nn.Identity())
        return contextlib.nullcontext()

    register = {
        "parametrised": parametrised,
        "backward": lambda: down.register_full_backward_hook(after_backward),
        "global": lambda: nn.modules.module.register_module_full_backward_hook(after_backward),
        "tensor": lambda: down.register_forward_pre_hook(before_forward),
    }
    with setups.GENERAL[0].active(), register[hook]():
        model(**batch(), skip_logits=False).loss.backward()
    ((gradient, copied),) = kept
    assert torch.equal(gradient, copied) and report.layer_calls["swiglu"] == 2


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


ODD_NORMS = {
    "centred": lambda self, x: rms(x - x.mean(-1, keepdim=True)) * self.weight,
    "in groups": lambda self, x: rms(x.unflatten(-1, (-1, 16))).flatten(-2) * self.weight,
    "epsilon outside the root": lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * self.weight,
    "clamped": lambda self, x: rms(x.clamp(-1000, 1000)) * self.weight,
    "detached size": lambda self, x: x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + 1e-6) * self.weight,
}
ODD_MLPS = {
    "clamped": lambda self, x: self.down_proj(F.silu(self.gate_proj(x).clamp(max=500)) * self.up_proj(x)),
    "scaled": lambda self, x: self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x)) * 1.001,
    "quick gelu": lambda self, x: self.down_proj(F.silu(1.702 * self.gate_proj(x)) / 1.702 * self.up_proj(x)),
    "dropout": lambda self, x: self.down_proj(F.dropout(F.silu(self.gate_proj(x)) * self.up_proj(x), 0.1)),
    "detached gate": lambda self, x: self.down_proj(F.silu(self.gate_proj(x).detach()) * self.up_proj(x)),
    "in place": lambda self, x: self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x)).mul_(2),
}


@pytest.mark.parametrize(
    ("name", "forward"),
    [*(("input_layernorm", each) for each in ODD_NORMS.values()), *(("mlp", each) for each in ODD_MLPS.values())],
    ids=[*ODD_NORMS, *ODD_MLPS],
)
def test_a_layer_that_computes_something_else_stays_stock(name, forward):
    stock, patched = tiny.model(), tiny.model()
    for model in (stock, patched):
        subclass(getattr(model.model.layers[0], name), forward)
    report = logitless.patch(patched)
    tiny.assert_same_step(stock, patched)
    assert sum(report.layer_calls.values()) == sum(LLAMA.values()) - 1
    assert [reason[:3] for reason in report.stock_layers] == ["Odd"] and "stock: 1 x Odd" in str(report)


def test_a_layer_is_known_by_what_it_computes_not_by_its_names():
    stock, patched = tiny.model(), tiny.model()
    for model in (stock, patched):
        layer = model.model.layers[0]
        subclass(layer.mlp, lambda self, x: self.down_proj(self.gate_proj(x) * F.gelu(self.up_proj(x))))
        layer.input_layernorm = tiny.fill(nn.RMSNorm(32, eps=0.01))
    report = logitless.patch(patched)
    tiny.assert_same_step(stock, patched)
    assert report.layer_calls == {**LLAMA, "swiglu": 1, "geglu": 1}


def test_changes_after_the_patch_are_followed():
    stock, patched, report = tiny.twins()
    tiny.assert_same_step(stock, patched)
    for model in (stock, patched):
        model.model.norm.variance_epsilon = 0.5
        model.model.layers[0].mlp.act_fn = nn.ReLU()
        model.model.layers[1].mlp.act_fn.register_forward_hook(lambda module, args, output: output * 2)
    tiny.assert_same_step(stock, patched)
    assert list(report.layer_fallbacks) == [
        "swiglu: it is not a SwiGLU or GeGLU",
        f"swiglu: a hook from {__name__} watches its activation (remove it for the fast path)",
    ]


def test_a_hook_on_a_lora_factor_sees_what_it_always_saw():
    stock, patched = (with_lora(tiny.model(), target_modules=["q_proj"]) for _ in range(2))
    report = logitless.patch(patched)
    for model in (stock, patched):
        factor = model.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"]
        factor.register_forward_pre_hook(lambda module, args: args[0].tanh())
    tiny.assert_same_step(stock, patched)
    assert report.layer_calls["lora"] == sum(report.layer_fallbacks.values()) == 1


def test_a_forward_that_another_library_replaced_is_kept():
    model = tiny.model()
    model.model.norm.forward = types.MethodType(lambda self, x: x, model.model.norm)
    report = logitless.patch(model)
    assert report.fused_layers["rms_norm"] == 4 and "replaced by code from" in next(iter(report.stock_layers))


def test_other_models_and_inference_keep_their_exact_results():
    stock, patched = tiny.model().bfloat16().eval(), tiny.model().bfloat16().eval()
    ids = tiny.batch()["input_ids"]
    before = stock(ids).logits
    report = logitless.patch(patched)
    with torch.no_grad():
        assert torch.equal(patched(ids).logits, before)
    assert torch.equal(stock(ids).logits, before) and not report.layer_calls
    patched(ids)
    logitless.unpatch(patched)
    assert torch.equal(patched(ids).logits, before) and report.layer_calls == LLAMA and not report.fused_layers


@pytest.mark.parametrize(
    ("family", "autocast"), [("qwen3", False), ("qwen3", True), ("gemma2", False), ("olmo2", False)]
)
def test_in_bf16_the_layers_round_where_the_stock_ones_do(route, family, autocast):
    stock, patched = on_device(*(with_lora(tiny.model(family).bfloat16()) for _ in range(2)))
    report = logitless.patch(patched)
    with torch.autocast(setups.DEVICE.type, torch.bfloat16, enabled=autocast):
        want, got = (model(batch()["input_ids"]).logits for model in (stock, patched))
    # Sums in another order can still tip a rounding, and every later token of that row with it.
    assert (got == want).all(-1).float().mean() >= 0.25 and report.layer_calls == report.fused_layers


def test_scores_round_alike_with_and_without_gradients():
    model = tiny.model().bfloat16()
    logitless.patch(model)
    trained = logitless.token_scores(model, **tiny.batch()).log_probs
    with torch.no_grad():
        assert torch.equal(logitless.token_scores(model.eval(), **tiny.batch()).log_probs, trained)


def test_names_stay_and_unpatch_leaves_nothing():
    stock, patched, _ = tiny.twins()
    assert repr(patched) == repr(stock) and list(patched.state_dict()) == list(stock.state_dict())
    logitless.unpatch(patched)
    assert [set(vars(each)) for each in patched.modules()] == [set(vars(each)) for each in stock.modules()]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_layers_of_its_own(duplicate):
    stock, patched, report = tiny.twins()
    tiny.step(patched, tiny.batch())
    twin = duplicate(patched)
    nn.init.zeros_(patched.model.norm.weight)
    tiny.assert_same_step(stock, twin)
    assert report.layer_calls == LLAMA and logitless.patch(twin).layer_calls["rope"] == 4


def test_kinds_can_be_chosen_and_need_no_fused_head():
    stock, patched = tiny.model(), tiny.model()
    report = logitless.patch(patched)
    assert logitless.patch(patched, head=False, layers=["rope", "geglu"]) is report
    tiny.assert_same_step(stock, patched, fused=False)
    assert report.layer_calls == {"rope": 2}


def test_a_model_whose_head_stays_stock_still_gets_the_layers():
    stock, patched = tiny.model(), tiny.model()
    patched.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(FallbackWarning, match="the head of LlamaForCausalLM stays stock"):
        report = logitless.patch(patched)
    tiny.assert_same_step(stock, patched, fused=False)
    assert report.layer_calls == LLAMA


@pytest.mark.parametrize(("layers", "message"), [("rope", "not 'rope'"), (["mlp"], "'mlp'"), (1, "not 1")])
def test_a_bad_choice_is_named(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        logitless.patch(tiny.model(), layers=layers)


def test_compiled_layers_share_one_graph_of_stock_formulas():
    stock, patched, report = tiny.twins()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in patched.model.layers:
        layer.compile(fullgraph=True, backend=backend, dynamic=False)
        layer.self_attn.layer_idx = 0
    tiny.assert_same_step(stock, patched)
    assert len(graphs) == 1 and report.layer_calls == {"rms_norm": 1}


def test_a_loaded_model_keeps_its_swaps_through_changes_of_mode(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    report = logitless.patch(model)
    for _ in range(2):
        tiny.assert_same_step(tiny.model(), model.eval().train())
    assert report.layer_calls == {"rms_norm": 10, "rope": 4, "swiglu": 4}
