import functools
import json
import os
import re
import shutil

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import logitless
from logitless.cli import main
from tests.finetune.tiny import (
    MID,
    PRE,
    SUF,
    curve,
    infill_rows,
    record_reports,
    run_train,
    save_random_model,
    succeed,
    tiny_llama,
    with_rows_changed,
    write_rows,
)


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


@pytest.mark.parametrize("graphs", ["auto", True, False])
def test_graphs_are_asked_of_the_patch_and_by_auto_only_on_a_gpu(configure, capsys, monkeypatch, graphs):
    reports = record_reports(monkeypatch)
    printed = succeed(configure({"max_steps": 1, "use_cpu": True}, graphs=graphs), capsys)
    assert reports[0].graphs == ("the model is not on an NVIDIA GPU" in printed) == (graphs is True)


@pytest.mark.filterwarnings("ignore:logitless.*fp8")
def test_fp8_is_asked_of_the_patch_and_the_summary_says_why_a_tiny_model_did_not_get_it(configure, capsys, monkeypatch):
    reports = record_reports(monkeypatch)
    printed = succeed(configure({"max_steps": 1}, precision="fp8"), capsys)
    assert reports[0].precision == "fp8" and "precision='fp8' gives way to the exact route, as " in printed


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


def test_a_run_that_is_not_fused_says_so(configure, capsys, monkeypatch):
    monkeypatch.setattr(logitless, "patch", functools.partial(logitless.patch, head=False))
    assert "the fused head never ran" in succeed(configure({"max_steps": 1}, memory=False), capsys)


def test_a_diverged_run_fails(configure, capsys):
    for guard, name in ((True, "guarded"), (False, "unguarded")):
        training = {"learning_rate": 1e30, "weight_decay": 1.0, "output_dir": name}
        status, printed = run_train(configure(training, guard=guard), capsys)
        assert status == 1 and "diverged" in printed and ("The guard stopped" in printed) == guard


def test_the_guard_names_the_sample_within_a_packed_row(configure, tmp_path, coder_folder, capsys):
    model = with_rows_changed(coder_folder, tmp_path / "m", lambda weight: weight[503].zero_())
    write_rows(tmp_path / "rows.jsonl", [*infill_rows(2), {"input_ids": [5, 503, 6, 0]}])
    settings = {"model": model, "data": "rows.jsonl", "eval_fraction": 0, "max_length": 100, "packing": True}
    status, printed = run_train(configure(guard={"ceiling": 1e-3, "patience": 1}, **settings), capsys, "--skip-check")
    start, at = re.search(r"line 3 \(packed from position (\d+)\): worst at position (\d+)", printed).groups()
    assert status == 1 and int(at) == int(start) + 1 > 1 and "line 1" not in printed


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
        ({"training": {"resume_from_checkpoint": "."}}, "no complete checkpoint"),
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


def test_a_models_own_code_runs_only_on_request(configure, tmp_path, model_folder, capsys, monkeypatch):
    folder = shutil.copytree(model_folder, tmp_path / "custom")
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    status, printed = run_train(configure(model=folder), capsys)
    assert status == 1 and "never run" in printed and not (tmp_path / "ran").exists()
    asked = configure(model=folder, trust_remote_code=True)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(AttributeError, match="Config"):  # The file defines nothing.
        run_train(asked, capsys)
    assert (tmp_path / "ran").exists()


def test_a_run_ends_with_a_plot_and_completions_that_the_saved_model_gives(configure, tmp_path, capsys):
    write_rows(tmp_path / "rows.jsonl", infill_rows(1) * 8)
    training = {"max_steps": 40, "learning_rate": 1e-2, "logging_steps": 100}
    printed = succeed(configure(training, data="rows.jsonl", completions=2, eval_fraction=0), capsys)
    text, answer = f"{PRE}def f0(x):\n    {SUF}{MID}", "return x + 0<end>"
    assert f"after:    {text!r}\n  expected: {answer!r}\n  model:    {answer!r}" in printed
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer(text, return_tensors="pt").input_ids
    ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(prompt, max_new_tokens=32, do_sample=False)
    assert tokenizer.decode(ids[0]) == text + answer
    assert (tmp_path / "out" / "curves.png").read_bytes().startswith(b"\x89PNG") and len(curve(tmp_path / "out")) == 1
    assert not (tmp_path / "out" / ".unfinished").exists()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rows", [500, 512], ids=["resized", "spare rows"])
@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["full", "lora"])
def test_added_markers_train_and_reload(configure, tmp_path, tokenizer, capsys, monkeypatch, tied, rows, lora):
    reports = record_reports(monkeypatch)
    model = save_random_model(tmp_path / "m", tiny_llama(vocab_size=rows, tie_word_embeddings=tied), tokenizer)
    write_rows(tmp_path / "rows.jsonl", infill_rows(8))
    write_rows(tmp_path / "eval.jsonl", infill_rows(1))
    settings = {"model": model, "data": "rows.jsonl", "eval_data": "eval.jsonl", "eval_fraction": None}
    loader = AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    markers = {}
    for name, rate in (("start", 0), ("end", 3e-3)):
        training = {"output_dir": name, "learning_rate": rate, "max_steps": 2}
        succeed(configure(training, **settings, **({"lora": lora} if lora else {})), capsys)
        loaded = loader.from_pretrained(str(tmp_path / name))
        markers[name] = loaded.get_input_embeddings()(torch.arange(500, 503)).detach()
    usual = loaded.get_input_embeddings()(torch.arange(500)).norm(dim=1).median()
    assert (markers["start"].norm(dim=1) / usual - 1).abs().max() < 0.7 and torch.pdist(
        markers["start"]
    ).min() > 0.2 * usual
    assert (markers["end"] - markers["start"]).norm(dim=1).min() > 1e-3
    if lora:  # It holds the new rows, and not the tables.
        assert max(map(len, load_file(tmp_path / "end" / "adapter_model.safetensors").values())) < 500
        base = AutoModelForCausalLM.from_pretrained(model)
        base.resize_token_embeddings(max(rows, 503))
        ids = torch.arange(498, 503)[None]
        torch.testing.assert_close(PeftModel.from_pretrained(base, tmp_path / "end")(ids).logits, loaded(ids).logits)
    saved = AutoTokenizer.from_pretrained(tmp_path / "end")
    context, middle = saved([f"{PRE}def f0(x):\n    {SUF}{MID}", "return x + 0<end>"]).input_ids
    assert [context[0], *context[-2:]] == [500, 501, 502]
    loss = loaded(
        input_ids=torch.tensor([context + middle]), labels=torch.tensor([[-100] * len(context) + middle])
    ).loss
    assert reports[1].fused_calls == 4 and loss.item() == pytest.approx(
        curve(tmp_path / "end", "eval_loss")[-1], abs=1e-5
    )


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("table", ["lm_head", "embed_tokens"])
def test_lora_on_a_table_with_new_tokens_is_refused_by_check_too(configure, tmp_path, tokenizer, capsys, table, tied):
    model = save_random_model(tmp_path / "m", tiny_llama(tie_word_embeddings=tied), tokenizer)
    write_rows(tmp_path / "rows.jsonl", infill_rows(4))
    config = configure(model=str(model), data="rows.jsonl", lora={"target_modules": ["q_proj", table]})
    for command in ("check", "train"):
        assert main([command, str(config)]) == 1
        printed = capsys.readouterr()
        assert re.search(f"{table} gets rows for new tokens.*modules_to_save", printed.out + printed.err, re.DOTALL)
