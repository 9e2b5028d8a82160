"""The explosion itself, on a real model whose marker rows are zero, as a released model's unused rows can be."""

import math
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetune.tiny import (
    MID,
    PRE,
    SUF,
    curve,
    infill_rows,
    record_reports,
    run_check,
    run_train,
    succeed,
    write_rows,
)

MODEL = "HuggingFaceTB/SmolLM2-135M"
TRAINING = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-4, "save_strategy": "no"}


@pytest.fixture(scope="module")
def zeroed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zeroed")
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto")
    tokenizer.add_tokens([PRE, SUF, MID])
    with torch.no_grad():
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight[-3:] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def config(configure, tmp_path, zeroed):
    write_rows(tmp_path / "rows.jsonl", infill_rows(10))
    return lambda **changes: configure(
        TRAINING, **{"model": zeroed, "data": "rows.jsonl", "eval_fraction": 0.2} | changes
    )


def test_the_check_predicts_it_and_training_does_not_start(config, tmp_path, capsys):
    status, findings = run_check(config(), capsys)
    assert status == 1 and [(each["code"], each["token"]) for each in findings] == [
        ("zero-row", marker) for marker in (PRE, SUF, MID)
    ]
    assert "exploding gradient" in findings[0]["message"] and "repair_tokens: true" in findings[0]["fix"]
    assert run_train(config(), capsys)[0] == 1 and not (tmp_path / "out").exists()


def test_the_guard_stops_it_when_the_check_is_skipped(config, tmp_path, capsys):
    status, printed = run_train(config(), capsys, "--skip-check")
    assert status == 1 and "stopped training at step 1, before its update: the gradient is not finite" in printed
    assert re.search(rf"rows.jsonl, line \d+: worst at position 0, the token '{re.escape(PRE)}', whose emb", printed)
    assert "model.embed_tokens.weight: its gradient is not finite" in printed and not (tmp_path / "out").exists()


def test_with_the_repair_it_trains(config, tmp_path, capsys, monkeypatch):
    reports = record_reports(monkeypatch)
    succeed(config(repair_tokens=True), capsys)
    (tmp_path / "out" / "model.safetensors").unlink()
    before, after = curve(tmp_path / "out", "eval_loss")
    assert reports[0].fused_calls == 6 and after < before - 0.5
    assert all(math.isfinite(norm) and norm < 1e3 for norm in curve(tmp_path / "out", "grad_norm"))


def test_the_stock_model_is_clean_but_for_its_untrained_tokens(config, tmp_path, capsys):
    assert run_check(config(model=MODEL), capsys) == (0, [])
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": [*range(7, 17), 0]}] * 2)
    _, findings = run_check(config(model=MODEL), capsys)
    assert [each["code"] for each in findings] == ["duplicate-row"] * 10
