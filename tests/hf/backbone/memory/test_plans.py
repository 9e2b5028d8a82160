"""Every plan gives the stock model's results."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale
from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from logitless.hf import scores
from logitless.hf.backbone.memory import offload
from logitless.hf.layers.experts.loading import quantize_experts
from logitless.hf.state import state_of
from tests.hf import tiny
from tests.hf.backbone.batches import padded
from tests.hf.backbone.graphs.steps import DEVICE, checkpointed, gradients, lora, rows
from tests.hf.backbone.memory.stand_in import A, K, O, R, force
from tests.hf.backbone.memory.steps import AttentionCalls, count_passes, dense, twins
from tests.hf.layers import experts_models
from tests.ops import setups

PLANS = {"keep": ((K, K, K), 0), "mixed": ((O, R, K), 0), "tiled": ((R, A, A), 1), "lean": ((O, O, O), 2)}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("change", [lambda model: model, lora], ids=["full", "lora"])
def test_a_plan_gives_the_stock_step(monkeypatch, plan, change):
    actions, tiling = PLANS[plan]
    force(monkeypatch, *actions, tiling=tiling)
    stock, patched, report = twins(change)
    for inputs in (dense(), rows(12, 5, 9)):
        tiny.assert_same_step(stock, patched, inputs)
    found = report.memory
    assert (found.planned_calls, found.layers_run, report.unpadded_calls) == (2, 6, 1)
    assert (found.layers_recomputed, found.layers_offloaded) == (6 - 2 * actions.count(K), 2 * actions.count(O))
    assert (found.tiled_calls, bool(found.host_bytes)) == (2 * bool(tiling), O in actions)
    assert "26 tokens" in str(report) and ("head in" in str(report)) == (tiling == 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_plan_overrides_the_model_s_checkpointing_and_unpatch_leaves_that_as_it_was(monkeypatch, reentrant):
    force(monkeypatch, R, K, K)
    stock, patched, _ = twins(lambda model: checkpointed(model, reentrant))
    passes = count_passes(patched)
    tiny.assert_same_step(stock, patched, dense())
    assert passes == [2, 1, 1]
    logitless.patch(patched)
    tiny.assert_same_step(stock, patched, dense())
    logitless.unpatch(patched)
    tiny.assert_same_step(stock, patched, dense(), fused=False)
    assert passes == [6, 5, 5]


@pytest.mark.parametrize("inputs", [dense, lambda: rows(12, 9)], ids=["dense", "unpadded"])
def test_kept_attention_is_computed_once_and_is_gone_after_the_backward_pass(monkeypatch, inputs):
    counts = []
    for action in (K, A, R):
        force(monkeypatch, action, action, action)
        stock, patched, _ = twins(num_key_value_heads=4)  # In fp32, a GPU has no fused kernel for grouped heads.
        tiny.assert_same_step(stock, patched, inputs())
        with AttentionCalls() as calls:
            loss = patched(**inputs()).loss
            loss.backward(retain_graph=True)
            loss.backward()
        counts.append(len(calls.outputs))
        assert action is R or all(each() is None for each in calls.outputs)
    assert counts == [3, 3, 9]


@pytest.mark.parametrize("plan", ["mixed", "tiled", "lean"])
def test_stock_dropout_draws_the_same_masks(monkeypatch, plan):
    force(monkeypatch, *PLANS[plan][0], tiling=PLANS[plan][1])
    stock, patched, _ = twins(attention_dropout=0.3, attn_implementation="eager")
    tiny.assert_same_step(stock, patched, dense())


def test_tiles_have_the_masks_of_the_whole_call_under_autocast_with_fp32_adapters(monkeypatch):
    found = []
    for action, tiling in ((K, 0), (R, 1)):
        force(monkeypatch, action, tiling=tiling)
        model = tiny.fill(lora(tiny.model(num_hidden_layers=1), lora_dropout=0.4)).to(DEVICE).train()
        report = logitless.patch(model, memory="auto")
        with setups.GENERAL[0].active(), torch.autocast(DEVICE, torch.float16):
            found.append(tiny.step(model, dense())[1])
        assert report.memory.tiled_calls == tiling and not report.unjoined_calls
    assert tiny.largest_error(*found)[0] < 5e-3


def test_a_tiled_weight_s_hooks_fire_once_and_a_second_derivative_is_stock_s(monkeypatch):
    force(monkeypatch, O, O, R, tiling=1)
    stock, patched, report = twins(attn_implementation="eager")
    fired, weight = [], patched.model.layers[1].mlp.up_proj.weight
    weight.register_hook(lambda _: fired.append("hook"))
    weight.register_post_accumulate_grad_hook(lambda _: fired.append("engine"))
    tiny.assert_same_step(stock, patched, dense())
    assert fired == ["hook", "engine"]
    for model in (stock, patched):
        model.zero_grad()
        loss = model(input_ids=dense()["input_ids"]).logits.square().mean()
        sum(each.square().sum() for each in torch.autograd.grad(loss, model.parameters(), create_graph=True)).backward()
    assert tiny.largest_error(gradients(patched), gradients(stock))[0] < 1e-4
    assert report.memory.tiled_calls == 2


def test_offloading_is_exact_to_the_bit_over_steps_with_two_forwards_and_a_retained_graph(monkeypatch):
    found = []
    for action in (R, O):
        force(monkeypatch, action, action, action)
        _, model, _ = twins(attn_implementation="eager")
        for seed in range(3):
            loss = sum(model(**tiny.batch(seed + more, length=9 + seed, device=DEVICE)).loss for more in (0, 5))
            loss.backward(retain_graph=True)
            loss.backward()
        found.append({name: each for name, each in gradients(model).items() if "layers" in name})
    assert all(torch.equal(found[0][name], found[1][name]) for name in found[0])


def test_a_dropped_forward_and_an_error_leave_nothing_behind(monkeypatch):
    force(monkeypatch, O, O, O)
    stock, patched, report = twins()
    tiny.assert_same_step(stock, patched, dense())
    host, before = state_of(patched).memory.host, report.memory.host_bytes
    settings = [set(vars(layer)) for layer in patched.model.layers]

    def fail(*_):
        raise KeyError("in mid-step")

    gc.disable()
    try:
        patched(**dense())
        for register in (
            patched.model.layers[2].mlp.register_forward_pre_hook,
            patched.model.layers[1].mlp.down_proj.weight.register_hook,
        ):
            with register(fail), pytest.raises(KeyError, match="in mid-step"):
                patched(**dense()).loss.backward()
    finally:
        gc.enable()
    gc.collect()
    for _ in range(3):
        tiny.assert_same_step(stock, patched, dense())
    assert host.in_use == 0 and host.bytes <= 3 * before
    assert [set(vars(layer)) for layer in patched.model.layers] == settings and not patched.is_gradient_checkpointing


def test_only_the_layers_inputs_are_offloaded_and_pageable_memory_serves_if_pinning_fails(monkeypatch):
    force(monkeypatch, O, O, O)
    stock, patched, report = twins()
    patched(**dense())

    def refuse(size):
        raise RuntimeError("CUDA error: out of memory")

    assert report.memory.host_bytes == 3 * tiny.BATCH * tiny.LENGTH * 32 * 4 == 9 * offload.BLOCK
    monkeypatch.setattr(state_of(patched).memory.card, "pinned", refuse)
    with pytest.warns(UserWarning, match="host memory cannot be pinned"):
        tiny.assert_same_step(stock, patched, tiny.batch(length=20, device=DEVICE))


@pytest.mark.skipif("gemma4_text" not in transformers.CONFIG_MAPPING, reason="needs Gemma 4")
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("actions", [(O, R, K, K), (K, K, R, O), (O, O, O, O)])
def test_layers_that_share_keys_and_values(monkeypatch, use_cache, actions):
    force(monkeypatch, *actions)
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16, "sliding_window": 5}
    sizes |= {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8}
    types = ["sliding_attention", "full_attention"] * 2
    stock, patched, report = twins(family="gemma4_text", use_cache=use_cache, layer_types=types, **sizes)
    tiny.assert_same_step(stock, patched, dense(), tolerance=1e-4)
    assert report.memory.layers_recomputed == 4 - actions.count(K)
    patched(**dense())
    gc.collect()
    assert state_of(patched).memory.host.in_use == 0, "a forward without a backward pass is freed"


def test_a_recomputed_layer_keeps_no_copy_of_its_weights_under_autocast(monkeypatch):
    force(monkeypatch, R, R, R)
    _, patched, _ = twins(family="gpt_neox", head_dim=8)
    copies, alive, linear = [], [], torch.ops.aten.addmm.default

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is linear:
                copies.append(weakref.ref(args[2].untyped_storage()))
            return op(*args, **(kwargs or {}))

    patched.gpt_neox.final_layer_norm.register_forward_hook(lambda *_: alive.extend(each() for each in copies))
    with torch.autocast(DEVICE, torch.bfloat16), Copies():
        patched(**dense())
    assert len(alive) >= 12 and all(each is None for each in alive)


def test_a_router_s_loss_keeps_its_gradient(monkeypatch):
    force(monkeypatch, O, R, K, tiling=1)
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    stock, patched, report = twins(family="mixtral", **options)
    tiny.assert_same_step(stock, patched, dense())
    assert report.memory.layers_recomputed == 2


def test_scores_are_planned(monkeypatch):
    force(monkeypatch, O, R, K)
    stock, patched, report = twins()
    scores = logitless.token_scores(patched, **dense())
    (-scores.log_probs.sum() / scores.mask.sum()).backward()
    assert tiny.largest_error(gradients(patched), tiny.step(stock, dense())[1])[0] < 2e-5
    assert report.memory.layers_offloaded == 1


def test_a_copy_and_a_pickle_have_the_budget_and_name_no_private_module(monkeypatch):
    force(monkeypatch, O, R, K)
    stock, patched, _ = twins(memory="1GiB")
    tiny.step(patched, dense())
    stored = pickle.dumps(patched)
    assert b"backbone" not in stored
    for other in (copy.deepcopy(patched), pickle.loads(stored)):
        tiny.assert_same_step(stock, other, dense())
        assert (state_of(other).report.memory.budget, state_of(other).report.memory.planned_calls) == (2**30, 1)


@experts_models.needs_stacked_experts
def test_a_layer_with_4_bit_experts_is_measured():
    """Their stacks have no storage to ask for."""
    pytest.importorskip("bitsandbytes")
    quantize_experts(model := experts_models.model("qwen3_moe").to(DEVICE).train())
    want = model(**dense()).loss
    report = logitless.patch(model, memory="auto")
    (loss := model(**dense()).loss).backward()
    torch.testing.assert_close(loss, want)
    assert report.memory.layers_recomputed


def steered(model):
    mlp = model.get_decoder().layers[1].mlp
    with mlp.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] * 3,), kwargs), with_kwargs=True):
        return model(**dense()).loss


def hooked_afterwards(model):
    loss = model(**dense()).loss
    model.get_decoder().layers[1].mlp.register_forward_pre_hook(lambda _, args: args[0] * 3)
    return loss


def evaluated_afterwards(model):
    torch.manual_seed(0)
    loss = model(**dense()).loss
    model.eval()
    return loss


def steered_in_a_later_call_and_a_new_module(model):
    model(**dense()).loss.backward()
    mlp = model.get_decoder().layers[1].mlp
    mlp.act_fn = torch.nn.Tanh()
    with mlp.act_fn.register_forward_pre_hook(lambda _, args: args[0] * 3):
        return model(**dense()).loss


@pytest.mark.parametrize(
    "forward", [steered, hooked_afterwards, evaluated_afterwards, steered_in_a_later_call_and_a_new_module]
)
def test_a_recomputation_has_the_hooks_and_the_mode_of_its_forward(monkeypatch, forward):
    force(monkeypatch, R, R, R)
    stock, patched, report = twins(attention_dropout=0.5 * (forward is evaluated_afterwards))
    for model in (stock, patched):
        forward(model).backward()
    assert tiny.largest_error(gradients(patched), gradients(stock))[0] < 2e-5
    assert report.memory.layers_recomputed == report.memory.layers_run > 0
    assert [each.training for each in patched.modules()] == [each.training for each in stock.modules()]
    tiny.assert_same_step(stock, patched, dense())


def with_scaled_adapters(model):
    with rescale_adapter_scale(model, 0.25):
        return model(**dense()).loss


def with_other_weights(model):
    weights = {name: each * 1.5 for name, each in model.named_parameters() if "layers" in name}
    return torch.func.functional_call(model, weights, (), dense()).loss


def with_another_attribute(model):
    with mock.patch.object(model.get_decoder().layers[1].self_attn, "scaling", 0.05):
        return model(**dense()).loss


@pytest.mark.parametrize("forward", [with_scaled_adapters, with_other_weights, with_another_attribute])
def test_a_recomputation_has_the_weights_and_the_attributes_of_its_forward(monkeypatch, forward):
    force(monkeypatch, R, R, R)
    stock, patched, report = twins(lora)
    for model in (stock, patched):
        model(**dense()).loss.backward()
        model.zero_grad()
        forward(model).backward()
    assert tiny.largest_error(gradients(patched), gradients(stock))[0] < 2e-5
    assert report.memory.layers_recomputed == 6
    tiny.assert_same_step(stock, patched, dense())


def test_scores_keep_to_the_scratch_of_the_plan(monkeypatch):
    force(monkeypatch, O, O, O, tiling=2)
    stock, patched, _ = twins()
    with mock.patch.object(scores, "score", wraps=scores.score) as score:
        found = logitless.token_scores(patched, **dense())
    (-found.log_probs.sum() / found.mask.sum()).backward()
    stock(**dense()).loss.backward()
    assert score.call_args.kwargs["scratch_bytes"] == 2**20
    assert tiny.largest_error(gradients(patched), gradients(stock))[0] < 2e-5


def test_weights_that_lasted_for_one_forward_go_with_its_backward_pass(monkeypatch):
    force(monkeypatch, R, R, R)
    _, patched, report = twins()
    patched(**dense()).loss.backward()
    weights = {name: each * 1.5 for name, each in patched.named_parameters() if "layers" in name}
    alive = list(map(weakref.ref, weights.values()))
    torch.func.functional_call(patched, weights, (), dense()).loss.backward()
    del weights
    gc.collect()
    assert report.memory.layers_recomputed == 6 and all(each() is None for each in alive)


def test_a_layer_that_is_no_longer_recomputed_lets_go_of_a_replaced_buffer(monkeypatch):
    force(monkeypatch, R, R, R)
    _, patched, report = twins()
    patched.get_decoder().layers[2].mlp.register_buffer("table", torch.ones(3))
    patched(**dense()).loss.backward()
    alive = weakref.ref(patched.get_decoder().layers[2].mlp.table)
    patched.get_decoder().layers[2].mlp.table = torch.zeros(3)
    force(monkeypatch, R, K, K)
    patched(**dense()).loss.backward()
    gc.collect()
    assert report.memory.layers_recomputed == 4 and alive() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("change", [lambda model: model, lora], ids=["full", "lora"])
def test_a_layer_with_a_scripted_module_is_recomputed_and_stays_padded(monkeypatch, change):
    def scripted(model):
        for layer in model.get_decoder().layers:
            layer.mlp.act_fn = torch.jit.script(torch.nn.Sequential(torch.nn.Tanh()))
        return change(model)

    force(monkeypatch, R, R, R)
    stock, patched, report = twins(scripted)
    tiny.assert_same_step(stock, patched, padded(device=DEVICE))
    assert report.memory.layers_recomputed == 3 and report.fused_calls == 1
    assert ["TorchScript" in reason for reason in report.padded_calls] == [True]


@pytest.mark.parametrize("when", ["before the backward pass", "between steps"])
def test_a_recomputation_has_its_forward_s_adapters_if_their_list_is_edited_in_place(monkeypatch, when):
    def with_two(model):
        (model := lora(model)).add_adapter("second", model.peft_config["default"])
        return model

    force(monkeypatch, R, R, R)
    stock, patched, report = twins(with_two)
    for model in (stock, patched):
        model.base_model.set_adapter(names := ["default", "second"])  # peft keeps this very list.
        if when == "between steps":
            model(**dense()).loss.backward()
            model.zero_grad()
            names.pop()
        loss = model(**dense()).loss
        names[0] = "second"
        loss.backward()
    assert gradients(patched).keys() == gradients(stock).keys()
    assert tiny.largest_error(gradients(patched), gradients(stock))[0] < 2e-5
    assert report.memory.layers_recomputed == (6 if when == "between steps" else 3)
