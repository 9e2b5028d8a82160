import json
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

from logitless.bench.results import Report, Result, Row, save
from logitless.bench.step.jobs import JOBS
from logitless.cli import main
from logitless.finetune.checks.memory import check_memory
from logitless.finetune.config import config_from
from logitless.finetune.findings import Findings
from logitless.finetune.model.lora import with_empty_lora
from logitless.hf import report
from logitless.hf.backbone.memory.budget import GIB, MIB
from logitless.hf.backbone.memory.sizes import CallShape
from logitless.hf.backbone.memory.stack import Stack
from tests.finetune.tiny import succeed, write_rows

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts/check_estimates.py"))


def estimated(name, tmp_path, card=None, training=(), change=lambda model: None, **settings):
    """Check a benchmark job, written as a config."""
    job, findings = JOBS[name], Findings()
    with torch.device("meta"):
        change(model := AutoModelForCausalLM.from_config(AutoConfig.for_model(**job.config)))
    training = {"per_device_train_batch_size": len(job.batches[0]), "bf16": job.lora, "use_cpu": True, **dict(training)}
    written = {"model": "unused", "data": "unused", "dtype": "bfloat16", "training": training, **settings}
    written |= {"lora": {"r": 16, "target_modules": "all-linear"}} if job.lora else {}
    config = config_from(written | ({"quantize": "nf4"} if job.nf4 else {}), tmp_path / "c.yaml")
    SCRIPT["write_samples"](job, tmp_path)
    found, lines = check_memory(config, training, with_empty_lora(model, config), tmp_path, card, findings)
    return found, "\n".join(lines), findings.listed()


@pytest.mark.parametrize(
    ("name", "budget", "measured_mib", "tokens"),
    [
        ("qwen0.5b-full", None, 15832, 16384),
        ("qwen7b-full-ckpt", None, 58544, 8192),
        ("qwen7b-lora-ckpt", "24GiB", 23169, 8192),
        ("qwen7b-qlora", None, 8922, 8192),
        ("qwen7b-lora-padded", None, 17488, 6543),
        ("qwen7b-lora-pairs", None, 17259, 5542),
        ("qwen7b-lora-groups", None, 16794, 3546),
    ],
)
def test_the_estimate_is_near_the_peak_on_an_h200(name, budget, measured_mib, tokens):
    found = SCRIPT["estimate"](JOBS[name], SCRIPT["config_of"](JOBS[name], budget))
    assert 0.97 <= found.peak / MIB / measured_mib <= 1.1 and found.tokens == tokens


def test_the_script_fails_on_an_estimate_out_of_bounds(tmp_path, monkeypatch, capsys):
    rows = [Row("logitless", peak_mib=1.0), Row("stock", peak_mib=2.0), Row("logitless:graphs=True", peak_mib=3.0)]
    save(Report("GPU", {}, [Result("step", "Tiny", "tiny", "bf16", rows)]), tmp_path / "step.json")
    monkeypatch.setattr("sys.argv", ["check_estimates.py", str(tmp_path / "step.json")])
    assert SCRIPT["main"]() == 1 and capsys.readouterr().out.count("`tiny`") == 1


def test_the_lines_say_how_many_tokens_are_computed_or_why_all_are(tmp_path):
    found, text, findings = estimated("qwen7b-lora-padded", tmp_path)
    assert "for 8 x 2,048 tokens, of which at most 6,543 are computed:" in text and found.fits is None and not findings
    whole, text, _ = estimated("qwen7b-lora-padded", tmp_path, unpad=False)
    assert (whole.rows, whole.length, whole.tokens) == (found.rows, found.length, 8 * 2048) and whole.peak > found.peak
    assert "for 8 x 2,048 tokens:" in text and "at full length: `unpad` is off." in text


def test_a_weighted_source_may_fill_a_batch_with_its_longest_row(tmp_path):
    found = estimated("qwen7b-lora-groups", tmp_path, data=[{"path": "unused", "weight": 3}])[0]
    assert found.tokens == 1536 + 8 * (2048 - 1536)


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_the_count_is_that_of_the_largest_call_in_training(configure, tmp_path, capsys, monkeypatch, no_plot, task):
    if task == "dpo":
        pytest.importorskip("trl")
    prompts = [{"prompt": f"{'import json; ' * 4}{letter}"} for letter in "abcd"]
    keys = {"completion": "x"} if task == "sft" else {"chosen": "x", "rejected": "y"}
    rows = [row | {key: f"{word}; " * count for key, word in keys.items()} for count, row in enumerate(prompts, 1)]
    settings = {"task": task, "eval_fraction": 0, "dtype": "bfloat16", "lora": {"r": 2}}
    config = configure({"max_steps": 1}, data=write_rows(tmp_path / "rows.jsonl", rows), **settings)
    assert main(["check", str(config), "--json"]) == 0
    found, calls = json.loads(capsys.readouterr().out)["memory"], set()
    monkeypatch.setattr(report.Report, "count_tokens", lambda _, *counts: calls.add(counts))
    succeed(config, capsys)
    assert calls == {(found["rows"] * found["length"], found["tokens"])}


def test_shared_prompts_count_the_keys_that_attention_gathers():
    with torch.device("meta"):
        stack = Stack(AutoModelForCausalLM.from_config(AutoConfig.for_model(**JOBS["tiny"].config)))
    alone, shared = (stack.sizes(CallShape(64, 128, 64, 2, 2, False, gathered=keys)).layers[0] for keys in (0, 100))
    assert shared.kept - alone.kept == (100 - 64) * 2 * 32 * 2  # Keys and values of two heads of 16, in bf16.


@pytest.mark.skipif(not hasattr(TrainingArguments, "activation_checkpointing"), reason="an older transformers")
@pytest.mark.parametrize(("options", "layers"), [(None, 2), ({"every_n_layers": 2}, 1), ('{"every_n_layers": 2}', 1)])
def test_checkpointing_counts_under_its_newer_name_and_for_the_layers_that_it_takes(tmp_path, options, layers):
    training = {"activation_checkpointing": True, "gradient_checkpointing_kwargs": options}
    assert estimated("tiny", tmp_path, training=training)[0].layers_recomputed == layers


def test_checkpointing_options_that_make_no_sense_get_no_estimate(tmp_path):
    training = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"every_n_layers": 0}}
    assert (
        "not estimated, as the checkpointing options {'every_n_layers': 0}"
        in estimated("tiny", tmp_path, None, training)[1]
    )


def test_a_head_that_builds_its_logits_gets_no_estimate(tmp_path):
    found, text, _ = estimated("tiny", tmp_path, change=lambda model: setattr(model, "loss_function", lambda **_: 0))
    assert found is None and "the head is not fused" in text


def test_a_smaller_card_gets_a_leaner_plan_and_one_that_is_too_small_a_warning(tmp_path):
    large, small, tiny = (estimated("qwen7b-lora-ckpt", tmp_path, gib * GIB) for gib in (80, 24, 12))
    assert large[0].layers_recomputed == 0 < small[0].layers_recomputed < 28 and small[0].peak < 23 * GIB
    assert "It fits a card of 24.0 GiB" in small[1] and not small[2]
    (finding,) = tiny[2]
    assert "does not fit" in tiny[1] and finding.severity == "warning" and "quantize: nf4" in finding.fix


def test_131072_tokens_of_an_8b_fit_a_24_gib_card_by_offloading(tmp_path):
    found, text, _ = estimated("llama8b-qlora-128k", tmp_path, 24 * GIB)
    assert found.fits and found.host == found.layers_offloaded * GIB > 0 and "of host memory" in text


def test_the_config_s_own_budget_and_checkpointing_are_what_is_judged(tmp_path):
    assert estimated("qwen7b-lora-ckpt", tmp_path, 80 * GIB, memory="24GiB")[0].layers_recomputed > 0
    (finding,) = estimated("qwen7b-lora-ckpt", tmp_path, 24 * GIB, {"gradient_checkpointing": False})[2]
    assert "memory: auto" in finding.fix
    assert estimated("qwen7b-lora-ckpt", tmp_path, engine="fsdp")[:2] == (
        None,
        "GPU memory is not estimated, as the run is sharded",
    )


def test_a_failed_verdict_names_the_limit_and_a_compiled_run_gets_none(tmp_path):
    _, text, (finding,) = estimated("qwen7b-qlora", tmp_path, 80 * GIB, memory="2GiB")
    assert "does not fit `memory: 2.0 GiB`" in text and "more than `memory: 2.0 GiB`" in finding.message
    assert estimated("qwen7b-qlora", tmp_path, 768 * MIB)[0].fits is False
    assert "no memory plan" in estimated("qwen7b-qlora", tmp_path, 24 * GIB, {"torch_compile": True})[1]


def test_the_command_takes_a_card(configure, capsys):
    assert main(["check", str(configure(packing=True)), "--json", "--card", "8 GiB"]) == 0
    found = json.loads(capsys.readouterr().out)["memory"]
    assert (found["rows"], found["length"], found["card"], found["fits"]) == (4, 48, 8 * GIB, True)
