import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import logitless
from tests.finetune.tiny import curve, record_reports, run_train, save_random_model, tiny_llama, write_rows


def succeed(config, capsys, *flags):
    status, printed = run_train(config, capsys, *flags)
    assert status == 0, printed
    return printed


def test_patched_and_stock_curves_agree_over_30_steps(configure, tmp_path, capsys, monkeypatch):
    reports = record_reports(monkeypatch)
    training = {"max_steps": 30, "gradient_accumulation_steps": 2}
    printed = succeed(configure(training | {"output_dir": "fused"}), capsys)
    succeed(configure(training | {"output_dir": "stock"}, patch=False), capsys)
    (report,) = reports
    assert report.fused_calls > 60 and str(report) in printed
    assert len(curve(tmp_path / "fused")) == 30
    for key in ("loss", "grad_norm", "eval_loss"):
        assert curve(tmp_path / "fused", key) == pytest.approx(curve(tmp_path / "stock", key), abs=1e-3)
    before, after = curve(tmp_path / "fused", "eval_loss")
    assert after < before - 0.3
    assert f"Evaluation loss: {before:.4f} before, {after:.4f} after" in printed
    assert re.search(r"^Training .* 30/30", printed, re.MULTILINE)


@pytest.mark.parametrize(
    ("loader", "settings"),
    [
        (AutoModelForCausalLM, {}),
        (AutoPeftModelForCausalLM, {"lora": {"r": 4}, "training": {"gradient_checkpointing": True}}),
    ],
    ids=["full", "lora"],
)
def test_stock_libraries_load_the_result_and_get_its_loss(configure, tmp_path, capsys, monkeypatch, loader, settings):
    reports = record_reports(monkeypatch)
    chat = [{"role": "user", "content": "name?"}, {"role": "assistant", "content": "return self"}]
    rows = [{"messages": chat}, {"prompt": "def f(", "completion": "self): return self"}, {"text": "return self"}]
    write_rows(tmp_path / "rows.jsonl", rows * 4)
    write_rows(tmp_path / "eval.jsonl", rows[2:])
    succeed(configure(data="rows.jsonl", eval_data="eval.jsonl", eval_fraction=None, **settings), capsys)
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")("return self<end>", return_tensors="pt").input_ids
    output = loader.from_pretrained(str(tmp_path / "out"))(input_ids=ids, labels=ids)
    before, after = curve(tmp_path / "out", "eval_loss")
    assert reports[0].fused_calls == 6 and after < before - 1e-3
    assert output.logits.shape[-1] == 512 and output.loss.item() == pytest.approx(after, abs=1e-5)


def test_dtype_sets_the_weights(configure, tmp_path, capsys, monkeypatch):
    reports = record_reports(monkeypatch)
    succeed(configure({"max_steps": 1}, dtype="bfloat16", eval_fraction=0), capsys)
    assert reports[0].fused_calls == 1
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto").dtype == torch.bfloat16


def test_an_earlier_model_is_replaced_only_on_request(configure, tmp_path, capsys):
    out = tmp_path / "out"
    succeed(configure(lora={}), capsys)
    (out / "notes.txt").write_text("mine")
    status, printed = run_train(configure(), capsys)
    assert status == 1 and "already holds a model" in printed and "--overwrite" in printed
    assert run_train(configure(data=write_rows(tmp_path / "bad.jsonl", [{}])), capsys, "--overwrite")[0] == 1
    assert run_train(configure({"optim": "galore_adamw"}), capsys, "--overwrite")[0] == 1
    assert (out / "adapter_model.safetensors").exists() and (out / "checkpoint-4").exists()
    succeed(configure({"max_steps": 2}), capsys, "--overwrite")
    assert not list(out.glob("adapter*")) and not (out / "checkpoint-4").exists()
    assert (out / "model.safetensors").exists() and (out / "notes.txt").read_text() == "mine"


def test_the_starting_model_is_never_overwritten(configure, tmp_path, model_folder, capsys):
    shutil.copytree(model_folder, tmp_path / "out")
    status, printed = run_train(configure(model="out"), capsys, "--overwrite")
    assert status == 1 and "this run starts from" in printed
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_run_resumes_from_its_last_complete_checkpoint(configure, tmp_path, capsys):
    succeed(configure({"save_steps": 2}), capsys)
    whole = curve(tmp_path / "out")
    (tmp_path / "out" / "checkpoint-4" / "trainer_state.json").unlink()
    printed = succeed(configure({"save_steps": 2, "resume_from_checkpoint": True}), capsys)
    assert f"Resuming from {tmp_path / 'out' / 'checkpoint-2'}" in printed
    assert curve(tmp_path / "out") == pytest.approx(whole, abs=1e-6)


def test_a_run_that_is_not_fused_says_so(configure, capsys, monkeypatch):
    monkeypatch.setattr(logitless, "patch", functools.partial(logitless.patch, head=False))
    assert "the fused head never ran" in succeed(configure({"max_steps": 1}), capsys)


def test_a_diverged_run_fails(configure, capsys):
    status, printed = run_train(configure({"learning_rate": 1e30, "weight_decay": 1.0}), capsys)
    assert status == 1 and "diverged" in printed


def test_names_are_printed_as_text(configure, tmp_path, capsys):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("word " * 100)
    (tmp_path / "texts" / "[red]:smile:\x1b[2J").write_bytes(b"\0")
    printed = succeed(configure(data="texts"), capsys)
    assert r"[red]:smile:\x1b[2J" in printed and "\x1b[2J" not in printed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "./nowhere"}, "nowhere is not a folder"),
        ({"model": "."}, "cannot load model '.'"),
        ({"lora": {"target_modules": ["query"]}}, "query"),
        ({"training": {"output_dir": "config.yaml/out"}}, "not a writable folder"),
        ({"training": {"resume_from_checkpoint": True}}, "no complete checkpoint"),
        ({"training": {"eval_strategy": "steps"}, "eval_fraction": 0}, "no data for it"),
    ],
)
def test_a_mistake_stops_the_run_before_it_writes(configure, tmp_path, capsys, settings, message):
    status, printed = run_train(configure(**settings), capsys)
    assert status == 1 and message in printed.split("error:", 1)[1]
    assert os.listdir(tmp_path) == ["config.yaml"]


@pytest.mark.parametrize(
    ("training", "message"),
    [({"report_to": "notepad"}, "notepad"), ({"fsdp": "full_shard"}, "fsdp|no available devices")],
)
def test_a_setting_that_cannot_take_effect_is_refused(configure, capsys, training, message):
    status, printed = run_train(configure(training), capsys)
    assert status == 1 and re.search(message, printed.split("error:", 1)[1].lower())


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        (tiny_llama(vocab_size=100), "only 100 embeddings"),
        (GPT2Config(vocab_size=512, n_positions=16, n_embd=8, n_layer=1, n_head=1), "only 16 positions"),
    ],
    ids=["ids", "positions"],
)
def test_data_that_does_not_fit_the_model_is_refused(configure, tmp_path, tokenizer, capsys, architecture, message):
    status, printed = run_train(configure(model=save_random_model(tmp_path / "m", architecture, tokenizer)), capsys)
    assert status == 1 and message in printed


def test_a_models_own_code_is_not_run(configure, tmp_path, model_folder, capsys):
    folder = shutil.copytree(model_folder, tmp_path / "custom")
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    status, printed = run_train(configure(model=folder), capsys)
    assert status == 1 and "never run" in printed and not (tmp_path / "ran").exists()


def test_two_processes_train_as_one_with_twice_the_batch(configure, tmp_path, capsys):
    succeed(configure({"output_dir": "one"}, patch=False), capsys)
    config = configure({"output_dir": "two", "per_device_train_batch_size": 2})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    done = subprocess.run(
        [sys.executable, *launch, "-m", "logitless", "train", str(config), "--overwrite"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "2 processes" in done.stdout and done.stdout.count("Saved to") == 1
    assert "Not patched" not in done.stdout and "never ran" not in done.stdout
    for key in ("loss", "grad_norm"):
        assert curve(tmp_path / "two", key) == pytest.approx(curve(tmp_path / "one", key), abs=1e-3)
