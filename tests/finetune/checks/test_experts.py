"""A mixture of experts from `check` through QLoRA to a merged checkpoint."""

import importlib.util
import json

import pytest
from transformers import AutoModelForCausalLM, GptOssConfig, Mamba2Config, Qwen3MoeConfig

from tests.finetune.after.commands import command, refusal
from tests.finetune.tiny import (
    curve,
    infill_rows,
    record_reports,
    run_check,
    save_random_model,
    succeed,
    write_rows,
)
from tests.hf.layers.experts_models import TARGETS, experts_of, needs_stacked_experts

pytestmark = [needs_stacked_experts, pytest.mark.usefixtures("no_plot")]
SHAPE = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def moe(tmp_path_factory, tokenizer):
    experts = {"moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2, "initializer_range": 0.1}
    return save_random_model(
        tmp_path_factory.mktemp("moe"), Qwen3MoeConfig(**SHAPE, **experts, num_attention_heads=4), tokenizer
    )


def findings(config, capsys):
    return {each["code"]: each for each in run_check(config, capsys)[1]}


def test_a_target_that_matches_nothing_is_an_error(configure, moe, capsys):
    lora = {"target_modules": ["q_proj"], "target_parameters": [TARGETS[0], "experts.dwon_proj"]}
    printed = refusal(capsys, "check", configure(model=moe, lora=lora))
    assert "'experts.dwon_proj', which matches nothing" in printed and "experts.down_proj" in printed


def test_4_bit_experts_cannot_be_trained_whole(configure, moe, capsys):
    config = configure(model=moe, quantize="nf4", lora={"target_modules": ["q_proj"], "modules_to_save": ["mlp"]})
    assert "which `quantize` freezes in 4 bits" in refusal(capsys, "check", config)


def test_an_adapter_that_misses_the_experts_is_reported(configure, tokenizer, tmp_path, capsys):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    model = save_random_model(
        tmp_path / "oss", GptOssConfig(**SHAPE, **heads, intermediate_size=8, num_local_experts=4), tokenizer
    )
    missing = findings(configure(model=model, lora={"target_modules": ["q_proj", "up_proj"]}), capsys)
    assert "[experts.down_proj, experts.gate_up_proj]" in missing["experts-not-trained"]["fix"]
    for lora in ({"target_modules": ["q_proj"]}, {"target_modules": "all-linear", "target_parameters": TARGETS}):
        assert "experts-not-trained" not in findings(configure(model=model, lora=lora), capsys)


@pytest.mark.skipif(importlib.util.find_spec("mamba_ssm") is not None, reason="the kernels are installed")
def test_the_library_for_recurrent_layers_is_named(configure, tokenizer, tmp_path, capsys):
    model = save_random_model(tmp_path / "mamba", Mamba2Config(**SHAPE, num_heads=8, head_dim=8), tokenizer)
    assert "pip install mamba-ssm" in findings(configure(model=model), capsys)["slow-fallback"]["fix"]


def test_qlora_on_experts_trains_evaluates_and_merges(configure, moe, tmp_path, capsys, monkeypatch):
    pytest.importorskip("bitsandbytes")
    held, out, reports = (
        write_rows(tmp_path / "held.jsonl", infill_rows(4)),
        tmp_path / "out",
        record_reports(monkeypatch),
    )
    lora = {"r": 4, "target_modules": ["q_proj"], "target_parameters": TARGETS}
    config = configure(model=moe, eval_data=held, eval_fraction=None, quantize="nf4", lora=lora)
    assert "not-quantized" not in findings(config, capsys)
    succeed(config, capsys)
    assert "1 experts (1 with LoRA)" in reports[0].layers

    def loss(model, *flags):
        return json.loads(command(capsys, "eval", model, held, "--json", *flags).out)["loss"]

    command(capsys, "merge", out, merged := tmp_path / "merged")
    assert [loss(out), loss(merged)] == pytest.approx([curve(out, "eval_loss")[-1]] * 2, rel=1e-5)
    before, after = (experts_of(AutoModelForCausalLM.from_pretrained(each)).down_proj for each in (moe, merged))
    assert 0.05 < (after - before).norm() / before.norm() < 0.5
