"""The meeting point with TRL: its head called directly, a TRL that has changed, and the order of imports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import logitless
from logitless.hf import FallbackWarning, UnsupportedModelError
from logitless.integrations.trl import connect
from tests.hf import tiny
from tests.hf.models import ROWS, Aligned, gradients, some_ids
from tests.hf.trainers.trl import trl_runs as runs
from tests.hf.trainers.trl.trl_runs import MIXTURE, lora

distillation_trainer, utils = runs.distillation_trainer, runs.utils
sft_trainer = pytest.importorskip("trl.trainer.sft_trainer")
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.mark.parametrize("shifted", [False, True], ids=["labels", "shift_labels"])
@pytest.mark.parametrize("support", [False, True], ids=["whole vocabulary", "support"])
def test_every_field_is_trls(shifted, support):
    stock, patched, report = tiny.twins("mixtral", **MIXTURE, output_router_logits=True)
    for model in (stock, patched):
        utils.add_fused_lm_head(model, temperature=0.7, outputs=OUTPUTS)
    connect(patched)
    inputs = {**tiny.batch(), "fused_lm_head": True, "num_items_in_batch": 40, "router_aux_loss_coef": 0.5}
    if shifted:
        inputs["shift_labels"] = tiny.shifted(inputs.pop("labels"))
    ids = some_ids(inputs["shift_labels" if shifted else "labels"])
    inputs |= {"score_ids": ids, "support_ids": ids if support else None}
    want, got = stock(**inputs), patched(**inputs)
    assert type(got) is type(want) and len(want) == 9 and report.fused_calls == 1
    torch.testing.assert_close(dict(got), dict(want))
    used = [name for name, each in want.items() if each.requires_grad]
    assert used == [name for name, each in got.items() if each.requires_grad]
    assert tiny.largest_error(gradients(patched, got, used), gradients(stock, want, used))[0] < 2e-5


def test_other_calls_pass_through():
    stock, patched, _ = tiny.twins()
    utils.add_fused_lm_head(patched)
    connect(patched)
    tiny.assert_same_step(stock, patched)
    prompt = tiny.batch()["input_ids"]
    assert torch.equal(*(model.generate(prompt, max_new_tokens=3, do_sample=False) for model in (stock, patched)))


def test_compiled():
    stock, patched, report = tiny.twins(num_hidden_layers=1)
    for model in (stock, patched):
        utils.add_fused_lm_head(model, outputs=OUTPUTS)
    connect(patched, uniform_upstream=True)
    torch.compiler.reset()
    patched.compile(backend="aot_eager", fullgraph=True)
    want, got = (model(**tiny.batch(), fused_lm_head=True) for model in (stock, patched))
    assert tiny.largest_error(gradients(patched, got, ["loss"]), gradients(stock, want, ["loss"]))[0] < 2e-5
    with torch.no_grad():
        torch.testing.assert_close(dict(patched(**tiny.batch(), fused_lm_head=True)), dict(want))
    assert report.fused_calls == 2


def test_a_label_out_of_range_is_an_error():
    _, patched, _ = tiny.twins()
    utils.add_fused_lm_head(patched)
    connect(patched)
    ids = tiny.batch()["input_ids"]
    with pytest.raises(ValueError, match="999"):
        patched(ids, labels=torch.full_like(ids, 999), fused_lm_head=True)


def another_head(patcher):
    patcher.setattr(sft_trainer, "add_fused_lm_head", runs.plain_head)


def a_new_option(patcher):
    patcher.setattr(utils, "add_fused_lm_head", lambda model, temperature, cast_lm_head_to_fp32, outputs, top_k: None)


def a_new_divergence_option(patcher):
    theirs = distillation_trainer._chunked_divergence_loss
    patcher.setattr(distillation_trainer, "_chunked_divergence_loss", lambda *args, **rest: theirs(*args, **rest))


def divergence_from_elsewhere(patcher):
    theirs, step = distillation_trainer._chunked_divergence_loss, distillation_trainer.DistillationTrainer._compute_loss

    def compute_loss(*args):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(distillation_trainer, "_chunked_divergence_loss", theirs)
            return step(*args)

    patcher.setattr(distillation_trainer.DistillationTrainer, "_compute_loss", compute_loss)


@pytest.mark.parametrize(
    ("kind", "move", "reason"),
    [
        ("SFT", another_head, "no head from add_fused_lm_head was found"),
        ("SFT", a_new_option, "the options of add_fused_lm_head differ by top_k"),
        ("Distillation", a_new_divergence_option, "the parameters of _chunked_divergence_loss differ by args"),
        ("Distillation", divergence_from_elsewhere, "the trainer did not call _chunked_divergence_loss"),
    ],
)
def test_unknown_internals(monkeypatch, kind, move, reason):
    move(monkeypatch)
    want = runs.run(kind, runs.saved_model())
    with pytest.warns(FallbackWarning, match=f"{reason}.*is tested with TRL 1.20.*TRL's own head runs"):
        got = runs.run(kind, runs.saved_model(), patch="before")
    assert got.fused_calls == {"policy": 0}
    runs.assert_same(got, want)
    with pytest.raises(UnsupportedModelError, match=f"would ignore the adapter.*{reason}"):
        runs.run(kind, runs.saved_model(), patch="before", **lora(target_modules=["lm_head"]))
    strict = runs.saved_model()
    logitless.patch(strict, strict=True)
    with pytest.raises(UnsupportedModelError, match=reason):
        runs.run(kind, strict)


def test_a_trl_from_before_its_own_head_is_given_logits(monkeypatch):
    class OlderTrainer(transformers.Trainer):
        __module__ = "trl.trainer.older"

        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    monkeypatch.delattr(utils, "add_fused_lm_head")
    stock, patched, report = tiny.twins()
    arguments = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    want = OlderTrainer(stock, arguments, train_dataset=ROWS).train().training_loss
    with pytest.warns(FallbackWarning, match=r"the trainers of TRL 1.* read the logits \(upgrade"):
        got = OlderTrainer(patched, arguments, train_dataset=ROWS).train().training_loss
    assert got == pytest.approx(want, rel=1e-5) and (report.fused_calls, report.calls_with_logits) == (0, 2)


def test_a_later_change_to_trainer_still_reaches_trl(monkeypatch):
    model = runs.saved_model()
    logitless.patch(model)
    monkeypatch.setattr("transformers.Trainer.train", lambda self: "replaced")
    assert runs.trainer("SFT", model).train() == "replaced"


def test_trl_may_be_imported_after_the_patch(monkeypatch):
    script = """
import sys
import logitless
from tests.hf import tiny
model = tiny.model()
report = logitless.patch(model)
assert "trl" not in sys.modules and "logitless.integrations" not in sys.modules
from tests.hf.trainers.trl import trl_runs
trl_runs.trainer("SFT", model).train()
print("fused calls:", report.fused_calls)
"""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]), prepend=os.pathsep)
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"fused calls: {2 * runs.STEPS}" in finished.stdout, finished.stderr


def test_the_config_alone_asks_for_the_balancing_loss():
    """Vision-language wrappers return router logits only for the keyword, which TRL's head sets from the config."""

    class ByKeyword(type(tiny.model("mixtral", **MIXTURE))):
        def forward(self, input_ids=None, output_router_logits=False, **kwargs):
            return super().forward(input_ids=input_ids, output_router_logits=output_router_logits, **kwargs)

    stock, patched = (
        tiny.fill(ByKeyword(tiny.config("mixtral", **MIXTURE, output_router_logits=True))) for _ in range(2)
    )
    report = logitless.patch(patched)
    for model in (stock, patched):
        utils.add_fused_lm_head(model)
    connect(patched)
    want, got = (model(**tiny.batch(), fused_lm_head=True) for model in (stock, patched))
    assert want.aux_loss > 0 and report.fused_calls == 1
    torch.testing.assert_close(dict(got), dict(want))


def test_trls_head_in_another_trainer_is_reported():
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, fused_lm_head=True).loss

    _, patched, report = tiny.twins()
    utils.add_fused_lm_head(patched)
    arguments = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, report_to=[], save_strategy="no")
    trainer = Own(patched, arguments, train_dataset=ROWS)
    with pytest.warns(FallbackWarning, match="a training step went around the patch"):
        trainer.train()
    connect(patched)
    trainer.train()
    assert (report.fused_calls, list(report.fallbacks.values())) == (1, [1])


def test_a_model_that_does_not_shift_its_labels_is_left_to_trl():
    model = Aligned(tiny.config())
    logitless.patch(model)
    utils.add_fused_lm_head(model)
    connect(model)
    with pytest.warns(FallbackWarning, match="TRL shifts labels that this model takes as aligned"):
        assert model(**tiny.batch(), fused_lm_head=True).log_probs.shape == (tiny.BATCH, tiny.LENGTH - 1)
