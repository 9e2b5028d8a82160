"""What must run eagerly, and the bounds on recordings."""

import copy
import functools
import gc
import pickle
import random
import weakref

import numpy as np
import peft
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import logitless
from logitless.hf import probing
from logitless.hf.backbone import prepare
from logitless.hf.backbone.graphs import frozen, recording, replay
from logitless.hf.backbone.graphs.pool import Pool
from logitless.hf.context import local
from logitless.hf.state import state_of
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import DEVICE, Twins, checkpointed, lora, rows
from tests.hf.models import subclass


def mlp(model):
    return model.get_decoder().layers[0].mlp


def around_layer(function):
    """A change that has one decoder layer's output go through `function(module, output)`."""

    def change(model):
        forward = type(layer := model.model.layers[0]).forward
        subclass(layer, lambda self, *args, **kwargs: function(self, forward(self, *args, **kwargs)))

    return change


def two_adapters(model):
    model = lora(model, target_modules=["up_proj"])
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    return model


def replace_weight(model):
    a = mlp(model).up_proj.lora_A["default"]
    a.weight = torch.nn.Parameter(a.weight.detach() * 2)


def move_weight(model):
    weight = mlp(model).up_proj.base_layer.weight
    weight.data = weight.data * 2


def replace_buffer(model):
    model.get_decoder().rotary_emb.inv_freq = model.get_decoder().rotary_emb.inv_freq / 4


CHANGES = {
    "another adapter": lambda model: model.set_adapter("other"),
    "a scaling": lambda model: mlp(model).up_proj.scaling.update(default=0.5),
    "a replaced parameter": replace_weight,
    "a moved parameter": move_weight,
    "a replaced buffer": replace_buffer,
    "an unfrozen weight": lambda model: model.get_decoder().norm.requires_grad_(),
    "an epsilon": lambda model: setattr(model.get_decoder().norm, "variance_epsilon", 0.5),
    "the config": lambda model: setattr(model.config, "_attn_implementation", "eager"),
    "checkpointing": checkpointed,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_is_recorded_again(change):
    twins = Twins(two_adapters)
    twins.assert_replays()
    for model in twins.both:
        change(model)
    twins.assert_settles()
    assert twins.report.recorded_sizes == [16]


def test_the_second_call_is_replayed_though_the_first_had_nothing_to_unpad():
    model = tiny.model("llama", num_hidden_layers=1).to(DEVICE).train()
    report = logitless.patch(model, graphs=True)
    for _ in range(3):
        tiny.step(model, rows(5, 5))
    assert report.replayed_calls == 2 and list(report.eager_calls) == ["it is the first call of its kind"]


def test_replaced_code_is_recorded_again(monkeypatch):
    twins = Twins()
    twins.assert_replays()
    forward = type(mlp(twins.stock)).forward
    monkeypatch.setattr(type(mlp(twins.stock)), "forward", lambda self, x: 2 * forward(self, x))
    twins.assert_settles()


def test_a_reference_pass_without_adapters_keeps_the_graphs():
    twins = Twins(lora)
    for _ in range(4):
        with torch.no_grad(), twins.stock.disable_adapter(), twins.patched.disable_adapter():
            torch.testing.assert_close(*(model(**rows(7, 6)).loss for model in twins.both))
        tiny.assert_same_step(*twins.both, rows(9, 4))
    twins.assert_replays()
    with torch.no_grad():
        torch.testing.assert_close(*(model(**rows(7, 6)).loss for model in twins.both))


def test_a_model_that_keeps_changing_is_recorded_ever_more_rarely():
    twins = Twins(lora)
    for step in range(20):
        for model in twins.both:
            mlp(model).up_proj.scaling["default"] = 1 + step / 10
        tiny.assert_same_step(*twins.both, rows(9, 4))
    assert twins.report.replayed_calls == 4


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_that_is_added_later_runs_on_every_call(kind):
    twins, calls = Twins(), []
    twins.assert_replays()
    with getattr(mlp(twins.patched), f"register_{kind}")(lambda *_: calls.append(1)):
        twins.assert_settles("watches model.layers.0.mlp")
    assert len(calls) == 6
    twins.assert_settles()


def test_a_hook_on_the_embedding_is_given_the_whole_batch():
    twins, shapes = Twins(), []
    twins.assert_replays()
    with twins.patched.get_input_embeddings().register_forward_hook(lambda _, args, y: shapes.append(y.shape[:2])):
        twins.assert_eager("watches the embedding")
    twins.assert_replays()
    assert shapes == [(2, 9)]


def test_checkpointing_may_be_switched_off_and_on_between_steps():
    twins = Twins(lambda model: lora(checkpointed(model)))
    for _ in range(2):
        twins.assert_replays()
        twins.patched.gradient_checkpointing_disable()
        checkpointed(twins.patched)
    checkpointed(twins.patched, reentrant=True)
    twins.assert_settles()


def test_sharded_weights():
    Twins(lambda model: setattr(mlp(model), "_is_fsdp_managed_module", True)).assert_eager("its weights are sharded")


def test_offloaded_weights():
    def offload(model):
        model.model.register_parameter("offloaded", torch.nn.Parameter(torch.ones(3, device="meta"), False))

    twins = Twins()
    offload(twins.patched)
    twins.assert_eager("offloaded")


def count_calls(module, output):
    vars(module)["calls"] = vars(module).get("calls", 0) + 1
    return output


OUTSIDE = torch.ones((), requires_grad=True, device=DEVICE)
TOTAL = torch.zeros((), device=DEVICE)
LAYERS = {
    "reads from the device": lambda module, y: y if y.abs().max().item() < 1e6 else y / 2,
    "reads from the device, in aten.index": lambda module, y: y + 0 * len(y[y > 0]),
    "draws random numbers on the host": lambda module, y: y + 0 * random.random(),
    "a layer draws random numbers": lambda module, y: y + 0 * np.random.uniform(),
    "changes a tensor that outlasts its call": lambda module, y: (TOTAL.to(y.device).add_(1), y)[1],
    "needs a gradient": lambda module, y: y * OUTSIDE.to(y.device),
    "changes the model's own attributes": count_calls,
}


@pytest.mark.parametrize("reason", LAYERS)
def test_a_layer_that_a_graph_cannot_repeat(reason):
    # The probe for unpadding refuses a layer that stores anything, and would hide the checks that are meant here.
    twins = Twins(around_layer(lambda module, y: y if local.is_probing else LAYERS[reason](module, y)))
    twins.assert_eager(reason)
    tiny.assert_same_step(*twins.both, rows(9, 4))
    assert not twins.report.replayed_calls and not twins.report.graph_bytes


def test_a_parameter_that_a_layer_reaches_past_its_module():
    def change(model):
        weight = model.model.norm.weight
        around_layer(lambda module, y: y if local.is_probing else y * weight)(model)

    twins = Twins(change)
    for _ in range(2):
        twins.assert_eager("other than through its module")


def test_a_reentrant_checkpoint_around_the_model_recomputes_its_own_masks():
    twins = Twins(lambda model: lora(model, lora_dropout=0.5))
    scale, losses = torch.ones((), device=DEVICE, requires_grad=True), []

    def loss(scale):
        losses.append(scale * twins.patched(**rows(9, 4)).loss)
        return losses[-1]

    for _ in range(3):
        checkpoint(loss, scale, use_reentrant=True).backward()
        torch.testing.assert_close(*losses[-2:])
    assert not twins.report.replayed_calls and "an outer checkpoint" in str(twins.report)


def test_a_forward_that_comes_during_a_backward_is_eager(monkeypatch):
    """As one from another thread may."""
    twins, run = Twins(), recording.Recording._replay
    twins.assert_replays()

    def interrupted(self, direction):
        if direction:
            probing.in_new_thread(lambda: twins.patched(**rows(3, 8, seed=1)))
        run(self, direction)

    monkeypatch.setattr(recording.Recording, "_replay", interrupted)
    twins.assert_replays()
    assert "still waits for its backward" in str(twins.report)


def test_a_failed_recording_leaves_the_model_and_other_models_usable(monkeypatch):
    """Without the rehearsal, the read from the device breaks the capture itself."""
    other, twins = Twins(), Twins(around_layer(LAYERS["reads from the device"]))
    other.assert_replays()
    parameters = list(map(id, twins.patched.parameters()))
    monkeypatch.setattr(recording.Rehearsal, "__torch_dispatch__", lambda _, op, t, a=(), k=None: op(*a, **k or {}))
    twins.assert_eager("recording failed")
    twins.assert_eager("recording failed")
    assert list(map(id, twins.patched.parameters())) == parameters
    assert torch.rand(64, device=DEVICE).std() > 0
    other.assert_replays()
    other.assert_replays(rows(12, 13))


def test_running_out_of_memory_leaves_smaller_sizes_their_graphs(monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    twins = Twins()
    with monkeypatch.context() as patcher:
        patcher.setattr(replay.Pool, "capture", fail)
        twins.assert_eager("from 32 tokens on, recording ran out of memory", rows(12, 13))
    twins.assert_replays()
    twins.assert_eager("from 32 tokens on", rows(20, 20))


def test_calls_that_a_graph_cannot_serve():
    twins = Twins()
    twins.assert_replays()
    embeds = {"inputs_embeds": torch.randn(2, 9, 32, device=DEVICE), "labels": rows(9, 9)["labels"]}
    twins.assert_eager("passes no input_ids", embeds)
    twins.assert_eager("output_hidden_states", rows(9, 4) | {"output_hidden_states": True})
    twins.assert_eager("cache", rows(9, 4) | {"use_cache": True})
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each)
    for context in (FlopCounterMode(display=False), hooks):
        with context:
            twins.assert_eager("a dispatch mode, saved-tensor hooks")


def test_a_model_that_cannot_be_unpadded(monkeypatch):
    def mix(module, y):
        return y + y.roll(1, 1) / 100

    twins = Twins(around_layer(mix))
    twins.assert_eager("would differ from the stock model's")
    monkeypatch.delattr(frozen, "require_replayable")  # The model is not examined again.
    twins.assert_eager("would differ from the stock model's")


def test_other_settings_of_torch_have_their_own_graphs():
    model, device = tiny.model(), torch.device(DEVICE)
    modes = {frozen.mode_of(model, device)}
    for context in (torch.autocast(DEVICE), torch.no_grad(), torch.nn.attention.sdpa_kernel([])):
        with context:
            modes.add(frozen.mode_of(model, device))
    assert len(modes) == 4


def test_the_size_that_was_used_longest_ago_is_dropped(monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 2)
    monkeypatch.setattr(replay, "PAYBACK", 3)
    twins = Twins()
    for length in (9, 20, 9, 40):
        twins.assert_replays(rows(length, 4))
    assert twins.report.recorded_sizes == [16, 48]
    twins.assert_eager("2 other sizes are recorded", rows(20, 4))
    gc.collect(), torch.cuda.empty_cache()
    twins.assert_replays(rows(9, 4, seed=1))


def test_a_size_at_which_the_gpu_is_the_bottleneck_is_not_kept(monkeypatch):
    twins = Twins()
    twins.assert_replays()
    with monkeypatch.context() as patcher:
        patcher.setattr(replay.Pool, "clock", lambda pool, ticks=iter(range(9)): next(ticks))  # noqa: B008
        twins.assert_eager("from 32 tokens on, the GPU is the bottleneck", rows(20, 4))
    twins.assert_eager("the GPU is the bottleneck", rows(40, 4))
    twins.assert_replays()
    assert twins.report.recorded_sizes == [16]


def test_a_call_that_steps_aside_reads_its_batch_once_and_frees_what_the_trial_left(monkeypatch):
    twins, reads, pools, alive, read_batch = Twins(), [], weakref.WeakSet(), [], prepare.read_batch
    ticks = iter(range(9))
    monkeypatch.setattr(replay.Pool, "clock", lambda pool: pools.add(pool) or next(ticks))
    monkeypatch.setattr(replay.Pool, "free_cache", lambda: alive.append(len(pools)))
    monkeypatch.setattr(prepare, "read_batch", lambda *arguments: reads.append(1) or read_batch(*arguments))
    gc.disable()
    try:
        for _ in range(3):
            twins.assert_eager("the GPU is the bottleneck", rows(20, 4))
    finally:
        gc.enable()
    assert len(reads) == 3 and twins.report.unpadded_calls == 4 and alive == [0]


def test_the_cache_is_emptied_only_before_the_head_outgrows_its_scratch(monkeypatch):
    twins, freed = Twins(), []
    twins.assert_replays(rows(7, 4))
    twins.assert_replays(rows(7, 4))
    for longest in (6, 7, 9, 8, 9, 10):
        monkeypatch.setattr(replay.Pool, "free_cache", functools.partial(freed.append, longest))
        twins.assert_replays(rows(longest, 4))
    assert freed == [9, 10] and twins.report.recorded_sizes == [16]


def test_one_slow_replay_does_not_rule_a_size_out(monkeypatch):
    twins, ticks = Twins(), iter([0, 10, 10, 30, 30, 31])
    monkeypatch.setattr(replay.Pool, "clock", lambda pool: next(ticks))
    twins.assert_replays()


def test_memory_is_bounded_and_given_up_to_larger_calls(monkeypatch):
    twins = Twins()
    with monkeypatch.context() as patcher:
        patcher.setattr(replay.Pool, "limit", lambda pool, to_come: 100)
        twins.assert_eager("too much of the GPU's memory", rows(20, 4))
    twins.assert_replays()
    monkeypatch.setattr(replay.Pool, "spare", lambda pool: 6 * pool.bytes)
    twins.assert_eager("too much of the GPU's memory", rows(20, 4))
    assert twins.report.graph_bytes
    twins.assert_eager("too much of the GPU's memory", rows(40, 4))
    assert not twins.report.graph_bytes
    twins.assert_eager("larger calls need the memory")


@pytest.mark.parametrize("undo", [logitless.unpatch, logitless.patch])
def test_the_pool_goes_with_the_option_although_a_loss_is_kept(undo):
    twins = Twins()
    kept = twins.assert_replays()
    pool = weakref.ref(state_of(twins.patched).graphs.pool)
    undo(twins.patched)
    gc.collect()
    assert pool() is None and kept.loss.grad_fn and "graphs" not in str(twins.report)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_records_for_itself(clone):
    twins = Twins()
    twins.assert_replays()
    twins.patched = clone(twins.patched)
    twins.report = state_of(twins.patched).report
    twins.assert_eager("the first call")
    twins.assert_replays()


def test_without_a_gpu_the_report_says_so(monkeypatch):
    monkeypatch.setattr(replay, "Pool", Pool)
    model = tiny.model()
    report = logitless.patch(model, graphs=True)
    assert "graphs   on" in str(report)
    tiny.assert_same_step(tiny.model(), model)
    assert "replayed 0 of 1 calls" in str(report) and report.eager_calls == {"the model is not on an NVIDIA GPU": 1}


def test_bad_options():
    with pytest.raises(TypeError, match="graphs must be True or False, not 'yes'"):
        logitless.patch(tiny.model(), graphs="yes")
    for name in ("head", "unpad"):
        with pytest.raises(ValueError, match="needs both head and unpad"):
            logitless.patch(tiny.model(), graphs=True, **{name: False})


def test_plain_q_k_and_v_are_joined_only_for_graphs():
    twins = Twins(family="qwen2")
    twins.assert_replays()
    assert twins.report.fused_layers["linear"] == 3 and twins.report.joined_calls["linear"] == 2 * 3
    assert "linear" not in logitless.patch(twins.patched).fused_layers
    assert not any("forward" in vars(each) for each in twins.patched.model.layers[0].self_attn.children())
