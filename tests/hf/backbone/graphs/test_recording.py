"""Replayed steps against the stock model's, in the ways that training loops use them."""

import dataclasses
import functools
import gc

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import logitless
from logitless.bench.step.contenders import parse_contender
from logitless.bench.step.jobs import JOBS
from logitless.bench.step.models import build_model
from logitless.finetune.guard.batches import Recorder
from logitless.hf.backbone.graphs import recording
from logitless.hf.layers.swap import SWAP
from logitless.hf.snapshot import Memo
from tests.hf import tiny
from tests.hf.backbone.graphs.steps import DEVICE, Twins, checkpointed, gradients, lora, rows

MODELS = {
    "full": {},
    "tied, with biases": {"family": "qwen2", "tie_word_embeddings": True},
    "lora": {"change": lora},
    "checkpointed": {"change": checkpointed, "layers": 2},
    "checkpointed lora": {"change": lambda model: lora(checkpointed(model))},
    "reentrant lora": {"change": lambda model: lora(checkpointed(model, reentrant=True))},
    "dora": {"change": functools.partial(lora, use_dora=True)},
}


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_training_with_accumulation_and_clipping_tracks_the_stock_model(options):
    twins = Twins(**options)

    def step(model, seed):
        for micro, lengths in enumerate([(9, 4), (3, 11), (12, 13)]):  # Two in one bucket.
            model(**rows(*lengths, seed=3 * seed + micro), num_items_in_batch=torch.tensor(40 + seed)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    for seed in range(2):
        twins.assert_same_gradients(functools.partial(step, seed=seed))
    assert twins.report.replayed_calls == 6 and twins.report.recorded_sizes == [16, 32], twins.report.eager_calls


def test_only_the_head_is_trained():
    twins = Twins(lambda model: model.model.requires_grad_(False) and None)
    twins.assert_replays()
    twins.assert_replays(rows(3, 8, seed=1))


def test_layers_may_be_probed_during_the_rehearsal():
    twins = Twins(lora)
    for module in twins.patched.modules():
        if SWAP in vars(module):
            vars(module)[SWAP].memo = Memo()
    twins.assert_replays()


def test_an_unused_parameter_gets_no_gradient():
    twins = Twins(lambda model: model.model.register_parameter("spare", torch.nn.Parameter(torch.ones(3))))
    twins.assert_replays()
    assert twins.patched.model.spare.grad is None


def test_what_one_call_returns_outlasts_the_next():
    twins, kept = Twins(), []
    twins.patched.lm_head.register_forward_pre_hook(lambda module, args: kept.append(args[0]))
    loss = twins.patched(**rows(9, 4)).loss
    kept += [loss, *torch.autograd.grad(loss, list(twins.patched.parameters()))]
    copies = [each.clone() for each in kept]
    twins.assert_replays(rows(9, 4, seed=1))
    assert twins.report.replayed_calls == 2 and all(map(torch.equal, kept, copies))


def test_a_second_forward_before_the_backward_is_eager():
    twins = Twins()
    twins.assert_replays()

    def two_at_once(model):
        first, second = (model(**rows(9, 4, seed=seed)).loss for seed in (1, 2))
        with torch.no_grad():
            model(**rows(5, 4)), model(**rows(5, 4))
        (first + 2 * second).backward()

    twins.assert_same_gradients(two_at_once)
    assert twins.report.eager_calls["an earlier forward still waits for its backward pass"] == 2
    twins.patched(**rows(9, 4))  # Nothing keeps this one.
    twins.assert_replays()


def test_a_retained_graph_gives_its_gradients_again_after_other_steps():
    twins = Twins(checkpointed)

    def twice(model):
        loss = model(**rows(9, 4)).loss
        loss.backward(retain_graph=True)
        other = model(**rows(12, 13, seed=1)).loss
        (3 * loss).backward()
        other.backward()

    twins.assert_same_gradients(twice)
    assert twins.report.replayed_calls == 2


def test_what_a_backward_cannot_get_right_is_an_error():
    twins = Twins()
    weight = twins.patched.model.norm.weight
    for change, options, message in [
        (lambda: None, {"create_graph": True}, "create_graph"),
        (lambda: weight.detach().mul_(2), {}, "inplace"),
        (lambda: setattr(weight, "data", weight.data.clone()), {}, "were moved"),
    ]:
        hidden = []
        with twins.patched.lm_head.register_forward_pre_hook(lambda module, args, to=hidden: to.append(args[0])):
            twins.patched(**rows(9, 4))
        change()
        with pytest.raises(RuntimeError, match=message):
            torch.autograd.grad(hidden.pop().sum(), weight, **options)


def test_recording_leaves_gradients_hooks_and_the_generator_alone():
    twins, calls = Twins(lambda model: lora(checkpointed(model), lora_dropout=0.5)), []
    parameters, before = list(twins.patched.parameters()), gradients(twins.patched)
    next(each for each in parameters if each.requires_grad).register_hook(calls.append)
    losses = []
    for _ in range(2):  # The first records.
        torch.manual_seed(0)
        losses.append(torch.stack([twins.patched(**rows(9, 4)).loss.detach(), torch.rand((), device=DEVICE)]))
    assert twins.report.replayed_calls == 2 and torch.equal(*losses), twins.report.eager_calls
    assert not calls and tiny.largest_error(gradients(twins.patched), before)[0] == 0
    assert list(map(id, twins.patched.parameters())) == list(map(id, parameters))
    twins.patched(**rows(9, 4)).loss.backward()
    assert len(calls) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_differs_between_steps_and_agrees_under_recomputation(reentrant):
    def two_steps(change):
        twins = Twins(lambda model: lora(change(model), lora_dropout=0.5, target_modules=["v_proj"]), layers=2)
        torch.manual_seed(0)
        found = []
        for _ in range(2):
            twins.patched.zero_grad()
            loss = twins.patched(**rows(9, 4)).loss
            between = torch.rand(4, device=DEVICE)
            loss.backward()
            found.append(gradients(twins.patched) | {"drawn": torch.cat([between, torch.rand(4, device=DEVICE)])})
        assert twins.report.replayed_calls == 2, twins.report.eager_calls
        return found

    kept, recomputed = two_steps(lambda model: model), two_steps(functools.partial(checkpointed, reentrant=reentrant))
    assert all(tiny.largest_error(*pair)[0] < 2e-5 for pair in zip(recomputed, kept, strict=True))
    assert tiny.largest_error(*({k: v for k, v in each.items() if k != "drawn"} for each in kept))[0] > 0.3


def test_evaluation_between_steps_has_the_current_mode_and_weights():
    twins = Twins(functools.partial(lora, lora_dropout=0.5))
    for guard in (torch.no_grad, torch.inference_mode, torch.no_grad):
        twins.patched.train()(**rows(9, 4)).loss.backward()
        torch.optim.SGD(twins.patched.parameters(), lr=0.1).step()
        twins.stock.load_state_dict(twins.patched.state_dict())
        with guard():
            torch.testing.assert_close(*(model.eval()(**rows(7, 6)).loss for model in twins.both))
    assert twins.report.replayed_calls == 5 and twins.report.recorded_sizes == [16, 16], twins.report.eager_calls


def test_a_cast_weight_follows_the_optimizer():
    twins = Twins(lora)
    logitless.patch(twins.stock)
    with torch.autocast(DEVICE, torch.bfloat16):  # Its cache lasts as long as this block.
        losses = [twins.patched(**rows(9, 4)).loss.item() for _ in range(2)]
    for model in twins.both:
        for each in filter(lambda each: each.requires_grad, model.parameters()):
            each.data.copy_(each.data.roll(1))
    with torch.autocast(DEVICE, torch.bfloat16):
        want, got = (model(**rows(9, 4)).loss.item() for model in twins.both)
    assert twins.report.replayed_calls == 2 and abs(got - want) < abs(got - losses[1]) / 5


@pytest.mark.parametrize("change", [lora, lambda model: lora(checkpointed(model))], ids=["kept", "recomputed"])
def test_the_counts_are_those_of_eager_steps(change):
    twins = Twins(change)
    eager = logitless.patch(twins.stock)
    tiny.step(twins.stock, rows(5, 3))
    for model in twins.both:
        for lengths in ((9, 4), (3, 8), (12, 13)):
            tiny.step(model, rows(*lengths))
    names = "layer_calls", "joined_calls", "unjoined_calls", "layer_fallbacks", "fused_calls", "tokens_computed"
    assert twins.report.replayed_calls == 3 and eager.layer_calls
    assert [getattr(twins.report, name) for name in names] == [getattr(eager, name) for name in names]


def test_token_scores_are_replayed_too():
    twins = Twins()
    want = twins.stock(**rows(9, 4)).loss
    scores = logitless.token_scores(twins.patched, **rows(9, 4))
    torch.testing.assert_close(-scores.log_probs.sum() / scores.mask.sum(), want)
    assert twins.report.replayed_calls == 1


@pytest.mark.parametrize("change", [checkpointed, lora], ids=["full", "frozen embedding"])
def test_the_guard_sees_each_replayed_batch_as_it_sees_an_eager_one(change):
    twins = Twins(change)
    logitless.patch(twins.stock)
    recorders = list(map(Recorder, twins.both))
    for model in twins.both:
        for seed in range(2):
            tiny.step(model, rows(9, 4, seed=seed))
    want, got = (each.suspects() for each in recorders)
    assert twins.report.replayed_calls == 2 and len(got) == 4
    assert [(each.ids, each.position) for each in got] == [(each.ids, each.position) for each in want]
    assert [each.size for each in got] == pytest.approx([each.size for each in want], rel=1e-4)


def test_a_replay_that_differs_is_never_used(monkeypatch):
    backward = recording.Recording.backward
    monkeypatch.setattr(recording.Recording, "backward", lambda *args: [1.2 * each for each in backward(*args)])
    Twins().assert_eager("a replay differs from the eager pass")


def test_ddp_reduces_once_for_accumulated_batches(tmp_path, monkeypatch):
    def reduce(state, bucket):
        reductions.append(bucket.buffer().numel())
        return allreduce_hook(None, bucket)

    def accumulate(model):
        for seed in range(2):
            with ddp.no_sync() if seed == 0 else torch.enable_grad():
                (ddp if model is twins.patched else model)(**rows(9, 4, seed=seed)).loss.backward()

    twins, reductions = Twins(lambda model: lora(checkpointed(model))), []
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ddp = torch.nn.parallel.DistributedDataParallel(twins.patched, gradient_as_bucket_view=True)
        ddp.register_comm_hook(None, reduce)
        for _ in range(3):
            twins.assert_same_gradients(accumulate)
    finally:
        # As the group's last owner, DDP would join gloo's thread with the GIL held, which that needs to free the hook.
        ddp = None
        gc.collect()
        torch.distributed.destroy_process_group()
    assert len(reductions) == 3 and twins.report.replayed_calls == 6, twins.report.eager_calls


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_four_bit_weights_with_nested_scales(dropout):
    pytest.importorskip("bitsandbytes")
    job = dataclasses.replace(JOBS["qwen7b-qlora-short"].shrunken(), dropout=dropout)
    model = build_model(job, parse_contender("logitless"), torch.device(DEVICE))
    report, losses = logitless.patch(model, graphs=True), []
    scales = model.get_decoder().layers[0].mlp.up_proj.base_layer.weight.quant_state.state2
    for step in range(4):
        scales.absmax = scales.absmax * 50 if step == 2 else scales.absmax
        with torch.autocast(DEVICE, torch.bfloat16):
            losses.append(model(**rows(9, 4)).loss)
        losses[-1].backward()
        assert report.replayed_calls == min(step, 1), report.eager_calls
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-3, atol=0)
