"""A kill is played by an exception that nothing catches, raised in each write in turn. tests/engines uses SIGKILL."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from logitless.finetune.guard.callback import Run
from tests.finetune.tiny import (
    curve,
    infill_rows,
    run_train,
    save_random_model,
    succeed,
    tiny_llama,
    with_rows_changed,
    write_rows,
)

TRAINING = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1, "per_device_train_batch_size": 2}

FIRST_RELEASE = Path(__file__).parents[2] / "releases" / "7027d85" / "runs"
LORA = {"r": 4, "lora_alpha": 8}
pytestmark = pytest.mark.usefixtures("no_plot")


class Killed(BaseException):
    pass


@pytest.fixture
def config(configure, tmp_path, tokenizer):
    model = save_random_model(tmp_path / "m", tiny_llama(attention_dropout=0.1), tokenizer)
    write_rows(tmp_path / "rows.jsonl", infill_rows(7))
    return lambda training=(), **changes: configure(
        TRAINING | dict(training), **{"model": model, "data": "rows.jsonl"} | changes
    )


@pytest.mark.parametrize("lora", [{}, {"lora": {"lora_dropout": 0.1}}], ids=["full", "lora"])
def test_a_run_killed_at_any_write_resumes_to_the_same_weights(config, tmp_path, capsys, monkeypatch, lora):
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    succeed(config({"output_dir": "whole"}, **lora), capsys)
    whole = load_file(tmp_path / "whole" / name)
    moments = [
        (Run, "inspect", 3),
        (torch, "save", 2),
        (torch, "save", 7),
        (transformers.TrainerState, "save_to_json", 2),
        (os, "replace", 2),
        (shutil, "rmtree", 2),
        (os, "replace", 6),
        (os, "replace", 11),
    ]
    for owner, function, count in moments[:: 3 if lora else 1]:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        calls, original = [], getattr(owner, function)

        def dying(*arguments, calls=calls, original=original, count=count, **options):
            if function == "inspect" or str(tmp_path / "out") in str(arguments[-1]):  # noqa: B023
                calls.append(1)
                if len(calls) == count:
                    raise Killed
            return original(*arguments, **options)

        with monkeypatch.context() as patched, pytest.raises(Killed):
            patched.setattr(owner, function, dying)
            run_train(config(**lora), capsys)
        succeed(config(**lora), capsys, "--resume")
        resumed = load_file(tmp_path / "out" / name)
        assert resumed.keys() == whole.keys() and all(resumed[key].equal(whole[key]) for key in whole), (
            function,
            count,
        )


def test_resuming_with_other_data_is_refused(config, tmp_path, capsys):
    succeed(config(), capsys)
    write_rows(tmp_path / "rows.jsonl", infill_rows(8))
    status, printed = run_train(config({"max_steps": 8}), capsys, "--resume")
    assert status == 1 and "another checksum of the samples" in printed
    assert "step 8/8" in succeed(config({"max_steps": 8, "ignore_data_skip": True}), capsys, "--resume")


def test_resume_does_not_replace_a_finished_model(config, capsys):
    succeed(config({"save_strategy": "no"}), capsys)
    status, printed = run_train(config(), capsys, "--resume")
    assert status == 1 and "no complete checkpoint" in printed


def refusal(config, capsys):
    status, printed = run_train(config, capsys, "--resume")
    assert status == 1, printed
    return printed.split("error:", 1)[1]


@pytest.mark.parametrize("lora", [{}, {"lora": LORA}], ids=["full", "lora"])
def test_a_changed_run_is_refused_by_name(config, tmp_path, capsys, lora):
    succeed(config({"max_steps": 2}, **lora), capsys)
    before = (tmp_path / "out" / "trainer_state.json").read_text()
    other = with_rows_changed(tmp_path / "m", tmp_path / "m2", lambda weight: weight.mul_(2))
    of_the_whole = [
        ({"learning_rate": 1e-5}, {}, "learning_rate (0.003, now 1e-05)"),
        ({"weight_decay": 0.5, "lr_scheduler_type": "cosine"}, {}, "weight_decay (0.0, now 0.5), lr_scheduler_type"),
        ({"optim": "sgd"}, {}, "optim ("),
        ({"train_sampling_strategy": "sequential"}, {}, "ignore_data_skip"),
        ({}, {"lora": LORA}, "lora (False, now True)"),
        ({"max_steps": 1}, {}, "is at step 2, and this run ends at step 1"),
        ({"max_steps": 2, "max_grad_norm": 0.1}, {}, "no step is left to take with another max_grad_norm"),
    ]
    of_an_adapter = [
        ({}, {"lora": LORA | {"lora_alpha": 64}}, "lora: lora_alpha (8, now 64)"),
        ({}, {"lora": LORA | {"r": 8}}, "lora: r (4, now 8)"),
        ({}, {"lora": LORA | {"target_modules": ["k_proj", "o_proj"]}}, "lora: target_modules"),
        ({}, {}, "lora (True, now False)"),
    ]
    for training, settings, message in [
        *(of_an_adapter if lora else of_the_whole),
        ({}, lora | {"model": other}, "model ("),
    ]:
        if "train_sampling_strategy" not in training or hasattr(
            transformers.TrainingArguments, "train_sampling_strategy"
        ):
            assert message in refusal(config(training, **settings), capsys)
    assert (tmp_path / "out" / "trainer_state.json").read_text() == before
    moved = shutil.move(tmp_path / "m", tmp_path / "moved")
    assert "step 6/6" in succeed(config(model=moved, **lora), capsys, "--resume")


def test_a_change_that_can_take_effect_does_and_is_named(config, tmp_path, capsys):
    succeed(config({"max_steps": 2}), capsys)
    changes = {"max_steps": 4, "max_grad_norm": 0.5, "save_steps": 3, "save_total_limit": 9}
    printed = succeed(config(changes), capsys, "--resume")
    assert "Changed since the checkpoint: max_steps (2, now 4), max_grad_norm (1.0, now 0.5)" in printed
    assert curve(tmp_path / "out", "learning_rate")[2:] == pytest.approx([3e-3 / 2, 3e-3 / 4])
    assert (tmp_path / "out" / "checkpoint-3").is_dir()


def test_a_checkpoint_that_lacks_a_part_is_refused(config, tmp_path, capsys):
    succeed(config({"max_steps": 2}), capsys)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "model.safetensors", "trainer_state.json"):
        file = tmp_path / "out" / "checkpoint-2" / name
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        assert f"{file} is damaged or cut short" in refusal(config(), capsys)
        file.unlink()
        assert ("no optimizer state" if name == "optimizer.pt" else f"{file} is missing") in refusal(config(), capsys)
        file.write_bytes(whole)
    succeed(config({"max_steps": 2, "save_only_model": True}), capsys, "--overwrite")
    assert "save_only_model" in refusal(config({"save_only_model": True}), capsys)


@pytest.mark.parametrize(
    "length", [{"max_steps": 4}, {"max_steps": -1, "num_train_epochs": 1.2}], ids=["steps", "epochs"]
)
def test_resuming_at_the_last_step_takes_no_other(config, tmp_path, capsys, length):
    constant, file = config(length | {"lr_scheduler_type": "constant"}), tmp_path / "out" / "model.safetensors"
    succeed(constant, capsys)
    whole = file.read_bytes()
    file.unlink()
    for _ in range(2):
        printed = succeed(constant, capsys, "--resume")
        assert "step 5" not in printed and " before, " in printed and file.read_bytes() == whole


def test_an_overwrite_that_was_killed_does_not_resume_as_the_old_run(config, capsys, monkeypatch):
    succeed(config({"max_steps": 2}), capsys)
    new = config({"max_steps": 2, "learning_rate": 5e-3})

    def die(run):
        raise Killed

    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr(Run, "inspect", die)
        run_train(new, capsys, "--overwrite")
    assert "learning_rate (0.003, now 0.005)" in refusal(new, capsys)


def test_losses_on_other_evaluation_data_are_not_compared(config, tmp_path, capsys):
    settings = {"eval_data": "eval.jsonl", "eval_fraction": None}
    write_rows(tmp_path / "eval.jsonl", infill_rows(9)[7:])
    succeed(config({"max_steps": 2}, **settings), capsys)
    write_rows(tmp_path / "eval.jsonl", infill_rows(12)[9:])
    printed = succeed(config({"max_steps": 4}, **settings), capsys, "--resume")
    assert "The evaluation data has changed" in printed and " before, " not in printed
    assert " before, " not in succeed(config(**settings), capsys, "--resume")


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it cannot read the stored tokenizer")
def test_a_first_release_checkpoint_names_what_changed_too(tmp_path, capsys):
    runs = shutil.copytree(FIRST_RELEASE, tmp_path / "runs")
    config = runs / "lora.yaml"
    written = config.read_text()
    for old, new, message in [
        ("0.01", "0.02", "learning_rate (0.01, now 0.02)"),
        ("r: 2", "r: 4", "lora: r (2, now 4)"),
    ]:
        config.write_text(written.replace(old, new))
        assert message in refusal(config, capsys)
    config.write_text(written)
    seal = runs / "lora" / "checkpoint-2" / "complete.json"
    seal.write_text(json.dumps(json.loads(seal.read_text()) | {"checksum of the samples": 1}))
    assert "An earlier release wrote it" in (message := refusal(config, capsys)) and "ignore_data_skip: true" in message
    config.write_text(written + "  ignore_data_skip: true\n")
    assert "step 4/4" in succeed(config, capsys, "--resume")
