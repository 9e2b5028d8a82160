"""OpenRLHF's own `Actor` and losses on a CPU, without Ray or DeepSpeed's engine, against the same before `install`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from logitless.hf.head.outputs import LogitsSkippedError
from logitless.hf.state import patched_within, state_of
from logitless.integrations import openrlhf
from tests.hf import tiny
from tests.trainers import runs

ENVIRONMENT = {**runs.ENVIRONMENT, "PYTHONPATH": str(runs.HERE / "without_cuda"), "TORCHDYNAMO_DISABLE": "1"}
PROMPT, ANSWERS = 24, torch.tensor([5, 9, 2, 7])
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def models():
    runs.print_versions("openrlhf", "peft")
    with pytest.MonkeyPatch.context() as change:
        change.setenv("DS_ACCELERATOR", "cpu")
        change.syspath_prepend(ENVIRONMENT["PYTHONPATH"])
        from openrlhf import models

        stock = type(
            "StockActor", (models.Actor,), {name: vars(models.Actor)[name] for name in ("__init__", "forward")}
        )
        openrlhf.install()
        with torch.compiler.set_stance("force_eager"):  # Its entropy is compiled, which takes a minute.
            yield SimpleNamespace(**vars(models), StockActor=stock)


def twins(models, folder, family="llama", changes=None, **settings):
    tiny.model(family, **changes or {}).save_pretrained(folder)
    settings |= {"attn_implementation": "sdpa", "param_dtype": "bf16", "temperature": 0.7}
    actors = models.StockActor(str(folder), **settings), models.Actor(str(folder), use_liger_kernel=True, **settings)
    assert patched_within(actors[0]) is None
    return *(tiny.fill(each.float()).train() for each in actors), state_of(patched_within(actors[1])).report


def group_of_answers():
    """One prompt and four answers, padded on both sides. The mask of the actions spans only the answers."""
    ids = tiny.batch(rows=4, length=2 + PROMPT + 9)["input_ids"]
    ids[:, : 2 + PROMPT], places = ids[0, : 2 + PROMPT].clone(), torch.arange(ids.shape[1])
    attention_mask = (places >= 2) & (places < 2 + PROMPT + ANSWERS[:, None])
    return ids * attention_mask, attention_mask[:, -9:], attention_mask.long()


def gradients(actor, loss):
    trained = {name: each for name, each in actor.named_parameters() if each.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "gemma2", "changes": {"final_logit_softcapping": 0.5}},
        {"family": "mixtral", "changes": MIXTURE, "experts_implementation": "eager"},
        {"lora_rank": 4, "target_modules": ["q_proj", "up_proj", "lm_head"]},
    ],
    ids=["plain", "soft-cap", "experts", "LoRA on the head"],
)
def test_a_policy_step(models, tmp_path, packed, settings):
    *actors, report = twins(models, tmp_path, packing_samples=packed, **settings)
    (ids, action_mask, attention_mask), found = group_of_answers(), []
    advantages = torch.linspace(-1, 1, action_mask.numel()).view(action_mask.shape)
    for actor in actors:
        log_probs, output = actor(ids, action_mask, attention_mask, return_output=True, return_entropy=True)
        entropy = output.entropy[:, -9:] * action_mask
        loss = models.PolicyLoss()(log_probs, log_probs.detach() - 0.1, advantages, action_mask)[0]
        loss = loss - 0.01 * entropy.sum() + output.get("aux_loss", 0)
        found.append(((log_probs, entropy, loss), gradients(actor, loss)))
    print(report)
    torch.testing.assert_close(found[1][0], found[0][0])
    assert tiny.largest_error(found[1][1], found[0][1])[0] < runs.FP32[1]
    assert (report.fused_calls, report.fallbacks, report.tokens_computed) == (1, {}, PROMPT + ANSWERS.sum())
    with pytest.raises(LogitsSkippedError):
        output.logits.argmax(-1)


@pytest.mark.parametrize("packed", [False, True])
def test_every_tokens_log_prob_as_sft_and_dpo_ask_for_them(models, tmp_path, packed):
    *actors, report = twins(models, tmp_path, packing_samples=packed)
    ids, _, mask = group_of_answers()
    want, got = (each(ids, attention_mask=mask, return_logprobs=True) for each in actors)
    torch.testing.assert_close(got, want * mask[:, 1:] * mask[:, :-1])
    logits = [each(ids, attention_mask=mask, return_output=True).logits for each in actors]
    torch.testing.assert_close(*logits)
    assert report.fused_calls == 1


def test_ring_attention_turns_unpadding_off(models, tmp_path, monkeypatch):
    """A ring of one rank, whose attention is the model's own."""
    stock, actor, report = twins(models, tmp_path, packing_samples=True)
    for name in ("unpad_and_slice_tensor", "gather_and_pad_tensor"):
        function = getattr(models.actor, name)
        monkeypatch.setattr(models.actor, name, lambda *a, f=function: f(*(None if x is RING else x for x in a)))
    torch.testing.assert_close(*(each(*group_of_answers(), ring_attn_group=RING) for each in (actor, stock)))
    assert report.fused_calls == 1 and not report.unpad


RING = object()


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], env=os.environ | ENVIRONMENT, capture_output=True, text=True)


def test_a_worker_that_is_sent_the_strategy_patches_its_actor(models, tmp_path):
    from openrlhf.utils.deepspeed import DeepspeedStrategy
    from ray import cloudpickle

    tiny.model().save_pretrained(tmp_path)
    openrlhf.install(unpad=False)
    (tmp_path / "sent").write_bytes(
        cloudpickle.dumps(DeepspeedStrategy(args=SimpleNamespace(ds=SimpleNamespace(param_dtype="bf16"), train=None)))
    )
    openrlhf.install()
    worker = (
        "import pickle, sys; from openrlhf.models import Actor; pickle.load(open(sys.argv[1] + '/sent', 'rb')); "
        "Actor(sys.argv[1], attn_implementation='sdpa')"
    )
    done = python("-c", worker, str(tmp_path))
    assert "  head     fused" in done.stderr and "  unpad    off" in done.stderr, done.stderr[-3000:]


def test_the_launcher_hands_the_arguments_to_openrlhf():
    done = python("-m", "logitless.integrations.openrlhf", "--local_rank=0", "train_sft", "--help")
    assert done.returncode == 0 and "--ds.use_liger_kernel" in done.stdout, done.stderr[-3000:]
