"""A kill is played by an exception that nothing catches, raised in each write in turn. tests/engines uses SIGKILL."""

import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from logitless.finetune.guard.callback import Run
from tests.finetune.tiny import infill_rows, run_train, save_random_model, succeed, tiny_llama, write_rows

TRAINING = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1, "per_device_train_batch_size": 2}


class Killed(BaseException):
    pass


@pytest.fixture
def config(configure, tmp_path, tokenizer):
    model = save_random_model(tmp_path / "m", tiny_llama(attention_dropout=0.1), tokenizer)
    write_rows(tmp_path / "rows.jsonl", infill_rows(7))
    return lambda training=(), **changes: configure(
        TRAINING | dict(training), model=model, data="rows.jsonl", **changes
    )


@pytest.mark.parametrize("lora", [{}, {"lora": {"lora_dropout": 0.1}}], ids=["full", "lora"])
def test_a_run_killed_at_any_write_resumes_to_the_same_weights(config, tmp_path, capsys, monkeypatch, lora):
    monkeypatch.setattr("logitless.finetune.train.plot_curves", lambda *_: "")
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
