import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from logitless.bench.step.jobs import JOBS
from logitless.cli import main
from logitless.finetune.checks.memory import check_memory
from logitless.finetune.config import config_from
from logitless.finetune.findings import Findings
from logitless.hf.backbone.memory.budget import GIB, MIB


def estimated(name, tmp_path, card=None, training=(), **settings):
    """Check a benchmark job, written as a config."""
    job, findings = JOBS[name], Findings()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**job.config))
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")) if job.lora else model
    training = {"per_device_train_batch_size": len(job.batches[0]), "bf16": job.lora, "use_cpu": True, **dict(training)}
    written = {"model": "unused", "data": "unused", "dtype": "bfloat16", "training": training, **settings}
    written |= ({"lora": {"r": 16}} if job.lora else {}) | ({"quantize": "nf4"} if job.nf4 else {})
    found, lines = check_memory(config_from(written, tmp_path / "c.yaml"), training, model, job.length, card, findings)
    return found, "\n".join(lines), findings.listed()


@pytest.mark.parametrize(
    ("name", "measured_mib"),
    [("qwen0.5b-full", 15831), ("qwen7b-full-ckpt", 58541), ("qwen7b-lora-ckpt", 17968), ("qwen7b-qlora", 8852)],
)
def test_the_estimate_is_near_the_peak_on_an_h100(tmp_path, name, measured_mib):
    found, _, findings = estimated(name, tmp_path, training={"gradient_checkpointing": JOBS[name].checkpointing})
    assert 0.97 <= found.peak / MIB / measured_mib <= 1.1 and found.fits is None and not findings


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
