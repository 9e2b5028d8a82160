"""The manual's chain with the defaults: QLoRA on two sources, DPO, merge, eval and generate."""

import json
import math
import shutil
from pathlib import Path

import pytest
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from logitless.finetune.after.saved import Loading, Saved
from tests.finetune.after.commands import IDS, command, logits
from tests.finetune.tiny import curve, record_reports, save_random_model, succeed, tiny_llama

pytestmark = pytest.mark.gpu
trl = pytest.importorskip("trl")
pytest.importorskip("bitsandbytes")


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Return a copy of examples/tools, beside a small model in bf16."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **_: None)
    examples, bpe = (
        shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "examples"),
        ByteLevelBPETokenizer(),
    )
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train(list(map(str, examples.rglob("*.jsonl"))), 1024, special_tokens=specials, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=specials[0])
    tokenizer.chat_template = (examples / "tools" / "template.jinja").read_text()
    shape = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    save_random_model(tmp_path / "base", tiny_llama(**shape, dtype="bfloat16"), tokenizer)
    return examples / "tools"


def stock_losses(model, tokenizer, pairs, folder, **settings):
    rows = Dataset.from_list([json.loads(line) for line in pairs.read_text().splitlines()])
    args = trl.DPOConfig(str(folder), gradient_checkpointing=False, logging_steps=1, report_to="none", **settings)
    trainer = trl.DPOTrainer(model, args=args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def test_from_qlora_through_dpo_to_a_merged_model(tools, tmp_path, capsys, monkeypatch):
    out, reports = tmp_path / "out" / "tools", record_reports(monkeypatch)
    runs = (("qlora", ["--set", f"model={tmp_path / 'base'}"]), ("dpo", []))
    for name, flags in runs:
        text, report = succeed(tools / f"{name}.yaml", capsys, *flags), reports[-1]
        with capsys.disabled():
            print(text)
        assert "4-bit and bfloat16 weights, bf16 autocast, on cuda" in text and "tokens/s" in text
        assert report.fused_calls and not report.fallbacks and report.tokens_computed < report.tokens_given
        assert report.graphs and report.recording_seconds and report.memory.planned_calls  # A timing decides on replay.
        assert min(curve(out / name)) < curve(out / name)[0] - 0.04
    assert curve(out / "dpo")[0] == pytest.approx(math.log(2), abs=0.02)

    command(capsys, "merge", out / "dpo", out / "merged")
    merged, adapter = (logits(Saved(Loading(str(out / name))).load(), IDS.cuda()) for name in ("merged", "dpo"))
    assert (merged - adapter).norm() < 0.02 * adapter.norm()
    results = [
        json.loads(command(capsys, "eval", out / name, tools / "pairs.jsonl", "--json").out)
        for name in ("merged", "dpo")
    ]
    assert results[0]["loss"] == pytest.approx(results[1]["loss"], rel=0.01) and results[0]["pairs"] == 12
    request = ["Time in Oslo?", "--tools", tools / "tools.json", "--max-new-tokens", 16]
    assert command(capsys, "generate", out / "merged", *request).out


def test_a_full_dpo_run_follows_stock_trl_and_resumes(tools, tmp_path, capsys):
    base, out = tmp_path / "base", tmp_path / "out" / "tools" / "dpo"
    settings = {"max_steps": 12, "per_device_train_batch_size": 2, "learning_rate": 1e-5, "save_steps": 6}
    settings["train_sampling_strategy"] = "sequential"
    sets = [
        f"model={base}",
        "data=../pairs.jsonl",
        "eval_fraction=0",
        *(f"training.{key}={value}" for key, value in settings.items()),
    ]
    flags = [part for each in sets for part in ("--set", each)]
    succeed(tools / "dpo.yaml", capsys, *flags)
    losses = curve(out)
    stock = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    want = stock_losses(
        stock, AutoTokenizer.from_pretrained(base), tools.parent / "pairs.jsonl", tmp_path / "stock", **settings
    )
    assert losses == pytest.approx(want, abs=0.005) and losses[-1] < 0.6
    shutil.rmtree(out / "checkpoint-12")
    assert "Resuming" in succeed(tools / "dpo.yaml", capsys, *flags, "--resume")
    assert curve(out) == pytest.approx(losses, abs=0.02)
