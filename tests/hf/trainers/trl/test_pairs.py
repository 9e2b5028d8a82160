"""TRL's ORPO and CPO trainers, run for real with and without the patch."""

import importlib

import pytest
import torch

import logitless
from logitless.hf import FallbackWarning
from logitless.hf.trainers.trl import pairs
from tests.hf import tiny
from tests.hf.trainers.trl import trl_runs as runs

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")


@pytest.fixture(autouse=True)
def where_the_other_trainers_are(monkeypatch):
    for kind in ("ORPO", "CPO"):
        module = importlib.import_module(f"trl.experimental.{kind.lower()}")
        for name in (f"{kind}Trainer", f"{kind}Config"):
            monkeypatch.setitem(vars(runs.trl), name, getattr(module, name))


@pytest.mark.parametrize(
    ("kind", "settings", "family", "changes"),
    [
        ("ORPO", {}, "llama", {}),
        ("ORPO", {"beta": 2.0}, "mixtral", {**runs.MIXTURE, "output_router_logits": True}),
        ("CPO", {}, "gemma2", {"final_logit_softcapping": 0.5}),
        ("CPO", {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0}, "llama", {}),
        ("CPO", {"loss_type": "ipo", "cpo_alpha": 0.3, "beta": 1.0}, "llama", {}),
    ],
    ids=str,
)
def test_trains_as_stock(kind, settings, family, changes):
    settings = {**settings, "remove_unused_columns": False}
    want, got = (runs.run(kind, tiny.model(family, **changes), settings, patch=patch) for patch in (None, "before"))
    assert got.fused_calls == {"policy": 2 * runs.STEPS + 2}
    for entry in (*want.logs, *got.logs):
        for name in [name for name in entry if "logits/" in name]:
            del entry[name]
    runs.assert_same(got, want)


def trainer_and_batch(kind, **options):
    trainer = runs.trainer(kind, tiny.model(), {"remove_unused_columns": False})
    batch = next(iter(trainer.get_train_dataloader()))
    stock = trainer.concatenated_forward(trainer.model, batch)
    return trainer, batch, stock, logitless.patch(trainer.model, **options)


@pytest.mark.parametrize("kind", ["ORPO", "CPO"])
def test_the_logged_logits_are_the_answers_and_a_prompt_is_computed_once(kind):
    trainer, batch, stock, report = trainer_and_batch(kind)
    got = trainer.concatenated_forward(trainer.model, batch)
    labels = trainer.concatenated_inputs(batch)["concatenated_labels"][:, 1:].chunk(2)
    for found, logits, counted in zip(got[2:4], stock[2:4], labels, strict=True):
        torch.testing.assert_close(found, logits[:, : counted.shape[1]][counted != -100].mean())
    real = batch["chosen_attention_mask"].sum() + batch["rejected_attention_mask"].sum()
    assert 0 < report.tokens_computed <= real - batch["prompt_attention_mask"].sum() + 1


@pytest.mark.parametrize("reason", ["differ by loss_type", "get_batch_logps of its own", "not their own tokens"])
def test_what_is_not_known_is_left_to_trl(reason, monkeypatch):
    trainer, batch, _, report = trainer_and_batch("CPO" if "differ" in reason else "ORPO")
    if "differ" in reason:
        monkeypatch.setitem(pairs.READS, "CPOTrainer", pairs.READS["CPOTrainer"] - {"loss_type"})
    elif "own tokens" in reason:
        batch["chosen_labels"][0, -1] = 7
    else:
        trainer.get_batch_logps = lambda *args, **kwargs: type(trainer).get_batch_logps(*args, **kwargs)
    with pytest.warns(FallbackWarning, match=reason):
        logits = trainer.concatenated_forward(trainer.model, batch)[2]
    assert logits.shape[-1] == tiny.VOCAB and report.fused_calls == 0
