"""Which plan a call gets from its budget, and which calls get none."""

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch.nn.attention import SDPBackend, sdpa_kernel

import logitless
from logitless.hf.backbone.graphs import buckets, replay
from logitless.hf.backbone.memory import examine, memory, room, step
from logitless.hf.backbone.memory.card import Card
from logitless.hf.backbone.memory.planner import Plan, peak
from logitless.hf.backbone.memory.room import MemoryBudgetError
from logitless.hf.backbone.memory.sizes import CallShape
from logitless.hf.backbone.memory.stack import Stack
from logitless.hf.state import state_of
from tests.hf import tiny
from tests.hf.backbone.batches import padded
from tests.hf.backbone.graphs.stand_in import CpuPool
from tests.hf.backbone.graphs.steps import DEVICE, checkpointed, gradients, lora, rows
from tests.hf.backbone.memory.stand_in import R, force
from tests.hf.backbone.memory.steps import count_passes, dense, twins

WIDE = {"intermediate_size": 512, "num_hidden_layers": 8}


@pytest.fixture
def leave(monkeypatch):
    """Return a function that sets how many bytes are free to plan with."""
    monkeypatch.setattr(room, "SPARE_BYTES", 0)
    monkeypatch.setattr(room, "SPARE_SHARE", 0)
    monkeypatch.setattr(room, "_STEP", 1)
    return lambda free: monkeypatch.setattr(memory.Memory, "room", lambda *_: room.Room(free, 0))


def recomputed_in(report, run):
    before = report.memory.layers_recomputed
    run()
    return report.memory.layers_recomputed - before


def test_with_room_nothing_is_recomputed_even_if_the_model_is_checkpointed():
    stock, patched, report = twins(checkpointed)
    passes = count_passes(patched)
    for _ in range(2):
        tiny.assert_same_step(stock, patched, dense())
    assert passes == [3, 2, 2], "only the first call measures a layer"
    assert "auto: recomputed 17% of the layers' work" in str(report) and "0 of 3 layers recomputed" in str(report)


def test_unpadded_calls_are_not_measured_again():
    _, patched, report = twins(lora)
    assert [recomputed_in(report, lambda: tiny.step(patched, rows(9, 4))) for _ in range(3)] == [2, 0, 0]


def test_a_plan_counts_the_keys_that_a_shared_prompt_repeats(monkeypatch):
    _, patched, report = twins(lora, num_hidden_layers=2)
    calls, shape_of = [], memory.Memory.shape_of
    monkeypatch.setattr(memory.Memory, "shape_of", lambda *given: calls.append(shape_of(*given)) or calls[-1])
    tiny.step(patched, padded(*("abcdefghijkl" + last * 2 for last in "stuvwxyz"), device=DEVICE))
    call, stack = calls[-1], state_of(patched.get_base_model()).memory.stack
    assert (call.tokens, call.gathered) == (report.tokens_computed, 8 * 14) == (12 + 8 * 2, 112)
    shared, alone = (stack.sizes(each).layers[0].kept for each in (call, call._replace(gathered=0)))
    config = patched.config
    assert shared - alone == 7 * 12 * 2 * config.num_key_value_heads * config.head_dim * 4


def test_a_short_first_batch_does_not_vouch_for_a_long_one(leave):
    """Without a fused kernel, attention saves its scores, of which the formulas know nothing."""
    _, patched, report = twins(num_hidden_layers=4)
    leave(8_000_000)
    with sdpa_kernel(SDPBackend.MATH):
        tiny.step(patched, tiny.batch(rows=1, device=DEVICE))
        assert recomputed_in(report, lambda: tiny.step(patched, tiny.batch(rows=1, length=384, device=DEVICE))) >= 2


def test_forwards_that_once_waited_together_are_forgotten(leave):
    _, patched, report = twins(num_hidden_layers=2)
    leave(500_000)
    sum(patched(**dense()).loss for _ in range(12)).backward()
    counts = [recomputed_in(report, lambda: tiny.step(patched, dense())) for _ in range(17)]
    assert counts[0] > counts[-1] == 0


def test_less_room_recomputes_more_and_a_second_forward_gets_its_share(leave):
    unplanned, patched, report = twins(lora, **WIDE)
    inputs, counts = tiny.batch(rows=8, length=32, device=DEVICE), []
    logitless.patch(unplanned)
    _, want = tiny.step(unplanned, inputs)
    leave(9_000_000)
    assert recomputed_in(report, lambda: tiny.step(patched, inputs)) >= 6, "a first forward may not be the only one"
    for free in (40_000_000, 9_000_000, 6_000_000, 3_000_000):
        leave(free)
        counts.append(recomputed_in(report, lambda: tiny.step(patched, inputs)))
        assert tiny.largest_error(gradients(patched), want)[0] < 2e-5
    assert 0 == counts[0] < counts[1] < counts[2] < counts[3] and not report.memory.layers_offloaded
    leave(9_000_000)
    (patched(**inputs).loss + patched(**inputs).loss).backward()
    assert recomputed_in(report, lambda: patched(**inputs)) > counts[1]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_layer_s_measure_is_what_the_next_one_keeps(monkeypatch, attention):
    force(monkeypatch, R, R, R)
    _, patched, _ = twins(attn_implementation=attention)
    tiny.step(patched, dense())
    (sample,) = state_of(patched).memory.stack.samples.values()
    logitless.patch(patched)
    totals = []
    for count in (2, 3):
        patched.config.num_hidden_layers, saved = count, []
        with torch.autograd.graph.saved_tensors_hooks(lambda each, into=saved: into.append(each), lambda each: each):
            patched.model(dense()["input_ids"])
        weights = {each.untyped_storage().data_ptr() for each in patched.parameters()}
        sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
        totals.append(sum(size for address, size in sizes.items() if address not in weights))
    assert sample.kept == totals[1] - totals[0] and sample.mlp == 2 * 48 * 4 * tiny.BATCH * tiny.LENGTH


def test_a_call_that_cannot_fit_is_refused_before_any_layer_and_auto_tries_a_doubtful_one(leave, monkeypatch):
    monkeypatch.setattr(step, "host_room", lambda _: 0)
    _, patched, report = twins(lora, memory="1GiB", **WIDE)
    _, want = tiny.step(patched, dense())
    found = state_of(patched.base_model.model).memory
    call = found.shape_of(24, 12, 4, memory.Given())._replace(has_gradients=False)
    least = peak(found.stack.sizes(call), Plan((R,) * 8, 2))
    passes = count_passes(patched)
    leave(int(0.8 * least))
    with pytest.raises(
        MemoryBudgetError, match=r"a call of 24 tokens needs .* the limit is .* would help: .* of memory"
    ):
        tiny.step(patched, dense())
    assert not any(passes) and report.memory.planned_calls == 1
    logitless.patch(patched, memory="auto")
    assert tiny.largest_error(tiny.step(patched, dense())[1], want)[0] < 2e-5
    leave(least // 4)
    with pytest.raises(torch.OutOfMemoryError, match="would help") as caught:
        tiny.step(patched, dense())
    assert should_reduce_batch_size(caught.value)


def test_logits_are_planned_for_as_far_as_they_are_built_and_refuse_no_call(leave):
    _, patched, report = twins(lora, vocab_size=20_000)
    ids = tiny.batch(rows=4, length=64, device=DEVICE)["input_ids"]
    leave(30_000_000)
    runs = (lambda kept=kept: patched(input_ids=ids, logits_to_keep=kept).logits.sum().backward() for kept in (0, 1))
    assert [recomputed_in(report, each) for each in runs] == [3, 0]


@pytest.mark.parametrize("attention", ["sdpa", "flex_attention", "flash_attention_2", "eager"])
def test_only_the_output_of_torch_s_own_attention_is_kept(attention):
    sizes = Stack(tiny.model(), attention=attention).sizes(CallShape(64, 64, 64, 2, 2, False))
    assert bool(sizes.layers[0].attention) == (attention == "sdpa")


def test_a_call_without_labels_returns_its_cache():
    stock, patched, report = twins(use_cache=True)
    ids = dense()["input_ids"]
    losses = []
    for model in (stock, patched):
        cache = next(each for each in model(ids[:, :5]).values() if not torch.is_tensor(each))
        losses.append(model(ids[:, 5:], past_key_values=cache, labels=ids[:, 5:].contiguous()).loss)
    torch.testing.assert_close(*losses)
    assert sum(report.memory.unplanned_calls.values()) == 2


def test_the_allocator_is_left_alone_until_a_call_of_a_new_size_is_large(leave, monkeypatch):
    _, patched, _ = twins(**WIDE)
    leave(12_000_000)
    tiny.step(patched, rows(4))
    asked = []
    monkeypatch.setattr(state_of(patched).memory.card, "defragment", lambda: asked.append(None) or len(asked) == 2)
    for lengths, count in (((5,), 0), ((90, 90), 1), ((90, 90), 1), ((91, 91), 2), ((92, 92), 2)):
        tiny.step(patched, rows(*lengths))
        assert len(asked) == count


def test_under_sharding_every_length_recomputes_every_layer(monkeypatch):
    monkeypatch.setattr(examine.modules, "is_sharded", lambda module: True)
    stock, patched, report = twins(memory="70GiB")
    for inputs in (rows(3), rows(40, 40)):
        assert recomputed_in(report, lambda inputs=inputs: tiny.assert_same_step(stock, patched, inputs)) == 3
    report = logitless.patch(patched, memory="auto")
    tiny.assert_same_step(stock, patched, dense())
    assert "not planned: 1 x under FSDP" in str(report)


def _on_a_cpu(model, monkeypatch):
    monkeypatch.setattr(examine, "Card", Card)
    model.cpu()


ASIDE = {
    "not on a CUDA device": (_on_a_cpu, {}),
    "evaluation mode": (lambda model, _: model.eval(), {}),
    "DeepSpeed": (lambda model, _: setattr(model.lm_head.weight, "_hp_mapping", None), {}),
    "cannot checkpoint": (lambda model, _: setattr(model, "supports_gradient_checkpointing", False), {}),
    "asks for one": (lambda *_: None, {"use_cache": True}),
    "pass use_cache=False": (lambda *_: None, {"position_ids": torch.arange(12)[None].expand(2, -1)}),
}


@pytest.mark.parametrize("reason", ASIDE)
def test_a_call_that_cannot_be_planned_runs_as_it_would_have_and_says_why(monkeypatch, reason):
    force(monkeypatch, R, R, R)
    stock, patched, report = twins(use_cache=True)
    change, extra = ASIDE[reason]
    for model in (stock, patched):
        change(model, monkeypatch)
    tiny.assert_same_step(
        stock,
        patched,
        {name: each.to(patched.device) if torch.is_tensor(each) else each for name, each in (dense() | extra).items()},
    )
    assert not report.memory.planned_calls and reason in str(report)


def test_another_library_s_offloading_is_left_to_it_and_generation_keeps_its_cache(monkeypatch):
    force(monkeypatch, R, R, R)
    stock, patched, report = twins(use_cache=True)
    with torch.autograd.graph.save_on_cpu():
        tiny.assert_same_step(stock, patched, dense())
    assert "saved-tensor hooks" in str(report)
    assert tiny.assert_same_step(stock, patched, dense())[0].get("past_key_values") is None
    ids = dense()["input_ids"]
    assert torch.equal(*(each.generate(ids, max_new_tokens=3, do_sample=False) for each in (stock, patched)))
    assert report.memory.planned_calls == 1


@pytest.mark.parametrize(("free", "recomputes"), [(2**30, False), (3_500_000, True)])
def test_graphs_are_recorded_under_a_plan_of_their_own(monkeypatch, leave, free, recomputes):
    monkeypatch.setattr(buckets, "STEP", 16)
    if DEVICE == "cpu":
        monkeypatch.setattr(replay, "Pool", CpuPool)
    elif recomputes:
        pytest.skip("a real pool is larger than this budget")
    stock, patched, _ = twins(
        lambda model: lora(checkpointed(model), target_modules=["q_proj"]), intermediate_size=2048
    )
    report = logitless.patch(patched, graphs=True, memory="auto")
    leave(free)
    for seed in range(3):
        before = report.layer_calls.get("rms_norm", 0)
        tiny.assert_same_step(stock, patched, rows(20, 10, seed=seed))
    assert report.replayed_calls == 2, report.eager_calls
    assert (report.layer_calls["rms_norm"] - before > 7) == recomputes
    assert report.memory.layers_run == 9 and ("tokens, 0 of 3 layers" not in report.memory.last_plan) == recomputes


@pytest.mark.skipif(DEVICE != "cpu", reason="a real pool is larger than this budget")
@pytest.mark.parametrize(("replay_seconds", "is_kept"), [(4, True), (7, False)])
def test_graphs_that_recompute_must_beat_the_eager_call_that_need_not(monkeypatch, leave, replay_seconds, is_kept):
    monkeypatch.setattr(buckets, "STEP", 16)
    monkeypatch.setattr(replay, "Pool", CpuPool)
    stock, patched, _ = twins(lambda model: lora(model, target_modules=["q_proj"]), intermediate_size=2048)
    report, seen = logitless.patch(patched, graphs=True, memory="auto"), []
    # The graphs' plan run eagerly, the eager call's own plan twice, and the replays.
    ticks = iter([0, 10, 0, 6, 0, 5, 0, replay_seconds, 0, replay_seconds])
    monkeypatch.setattr(CpuPool, "clock", lambda _: seen.append(report.layer_calls["rms_norm"]) or next(ticks))
    leave(3_500_000)
    for seed in range(3):
        tiny.assert_same_step(stock, patched, rows(20, 10, seed=seed))
    recorded, eager = seen[1] - seen[0], seen[3] - seen[2]
    assert recorded > eager == 7, "each recomputed layer repeats its two norms"
    assert report.replayed_calls == 2 * is_kept and ("a replay is no faster" in str(report)) != is_kept
    assert ("tokens, 0 of 3 layers" in report.memory.last_plan) != is_kept


@pytest.mark.parametrize("part", ["the decoder", "its forward", "a layer's forward"])
def test_a_part_that_is_compiled_after_the_first_step_ends_the_planning(part):
    stock, patched, report = twins(num_hidden_layers=1)
    tiny.step(patched, dense())
    torch.compiler.reset()
    if part == "the decoder":
        patched.model.compile(backend="eager")
    else:
        module = patched.model if part == "its forward" else patched.model.layers[0]
        module.forward = torch.compile(module.forward, backend="eager")
    tiny.assert_same_step(stock, patched, dense())
    assert report.memory.unplanned_calls == {"a part of it is compiled": 1}


def test_a_compiled_call_stays_one_graph_and_is_reported():
    stock, patched, report = twins(num_hidden_layers=1)
    tiny.assert_same_step(stock, patched, dense())
    torch.compiler.reset()
    loss = torch.compile(lambda inputs: patched(**inputs).loss, backend="eager", fullgraph=True)(dense())
    torch.testing.assert_close(loss, stock(**dense()).loss)
    assert report.memory.planned_calls == 1 and "not planned: 1 x the call is compiled" in str(report)


def test_the_graphs_give_their_memory_to_a_call_that_needs_it(monkeypatch, leave):
    monkeypatch.setattr(buckets, "STEP", 16)
    if DEVICE == "cpu":
        monkeypatch.setattr(replay, "Pool", CpuPool)
    stock, patched, _ = twins(num_hidden_layers=1)
    report = logitless.patch(patched, graphs=True, memory="1GiB")
    leave(2**30)
    for seed in range(2):
        tiny.step(patched, rows(9, 4, seed=seed))
    assert report.replayed_calls == 1
    monkeypatch.setattr(memory.Memory, "room", lambda *_: room.Room(2**30, 2**30 if report.graph_bytes else 0))
    monkeypatch.setattr(step, "host_room", lambda _: 0)
    tiny.assert_same_step(
        stock, patched, {"inputs_embeds": torch.randn(2, 12, 32, device=DEVICE), "labels": dense()["labels"]}
    )
    assert not report.graph_bytes and not report.memory.layers_offloaded
