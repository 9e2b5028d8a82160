"""The example configs, each on a tiny model of its family, with only the sizes changed."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from logitless.finetune.after.saved import Loading, Saved
from tests.finetune.after.commands import command, logits
from tests.finetune.chats import vocabulary_for
from tests.finetune.tiny import LIBRARY, curve, record_reports, save_random_model, succeed

pytestmark = pytest.mark.usefixtures("no_plot")
SHAPE = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.fixture
def examples(tmp_path):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("trl")
    return shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "examples")


def tiny(folder, family, **changes):
    architecture = transformers.AutoConfig.for_model(family, **SHAPE | changes)
    return save_random_model(folder / "base", architecture, vocabulary_for("qwen3").tokenizer)


def sets(*assignments):
    return [part for each in (*assignments, "training.use_cpu=true", "completions=0") for part in ("--set", each)]


@pytest.mark.parametrize(
    ("name", "family", "changes", "shown"),
    [
        ("qlora-8b", "qwen3", [], "4-bit and"),
        ("moe", "qwen3_moe", [], "4-bit and"),
        ("long-context", "qwen3", [f"data={LIBRARY / 'json'}", "max_length=1024"], "packed into"),
        ("dpo", "llama", [], "chosen wins"),
    ],
)
def test_an_example_trains(examples, tmp_path, capsys, monkeypatch, name, family, changes, shown):
    if name == "moe" and transformers.__version__ < "5":
        pytest.skip("its experts are linear layers")
    base, reports = tiny(tmp_path, family, **EXPERTS if name == "moe" else {}), record_reports(monkeypatch)
    flags = sets(f"model={base}", "training.max_steps=2", "training.output_dir=out", *changes)
    assert "Check: no findings" in command(capsys, "check", examples / f"{name}.yaml", *flags).out
    assert shown in succeed(examples / f"{name}.yaml", capsys, *flags)
    adapter = load_file(examples / "out" / "adapter_model.safetensors")
    assert all(tensor.any() for tensor in adapter.values()) and any("experts" in key for key in adapter) == (
        name == "moe"
    )
    assert reports[0].fused_calls and not reports[0].fallbacks


def test_the_manuals_chain_from_qlora_to_a_merged_model(examples, tmp_path, capsys):
    tools, out = examples / "tools", tmp_path / "out" / "tools"
    succeed(
        tools / "qlora.yaml",
        capsys,
        *sets(f"model={tiny(tmp_path, 'llama')}", "training.max_steps=2", "max_length=512"),
    )
    assert "4-bit and" in succeed(tools / "dpo.yaml", capsys, *sets("training.max_steps=2", "max_length=512"))
    assert curve(out / "dpo")[0] == pytest.approx(math.log(2), abs=1e-5)
    command(capsys, "merge", out / "dpo", out / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(out / "merged")
    torch.testing.assert_close(logits(merged), logits(Saved(Loading(str(out / "dpo"))).load()), atol=1e-5, rtol=0)
    assert json.loads(command(capsys, "eval", out / "merged", tools / "pairs.jsonl", "--json").out)["pairs"] == 12
    flags = ["--tools", tools / "tools.json", "--max-new-tokens", 4]
    answers = [command(capsys, "generate", out / each, "Time in Oslo?", *flags).out for each in ("dpo", "merged")]
    assert answers[0] == answers[1] != ""
