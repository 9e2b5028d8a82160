import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from logitless.finetune.checks.embeddings import check_positions
from logitless.finetune.checks.tables import empty_model
from logitless.finetune.checks.weights import check_weights
from logitless.finetune.findings import Findings, Place
from logitless.finetune.model.pretrained import Pretrained
from tests.finetune.tiny import LIBRARY, infill_rows, run_check, run_train, train_tokenizer, write_rows
from tests.hf import tiny

DAMAGE = {
    "compiled": lambda tensors: {f"_orig_mod.{name}": each for name, each in tensors.items()},
    "a layer short": lambda tensors: {name: each for name, each in tensors.items() if "layers.1." not in name},
    "another shape": lambda tensors: tensors | {"model.norm.weight": torch.ones(7)},
}


@pytest.fixture
def codes(configure, tmp_path, capsys):
    def of(**settings):
        config = configure(data=write_rows(tmp_path / "rows.jsonl", infill_rows(4)), **settings)
        return [(each["severity"], each["code"]) for each in run_check(config, capsys)[1]]

    return of


@pytest.mark.parametrize("damage", DAMAGE)
def test_weights_that_do_not_load_are_an_error(codes, tmp_path, model_folder, capsys, damage):
    folder = shutil.copytree(model_folder, tmp_path / "m")
    tensors = DAMAGE[damage](load_file(model_folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    assert codes(model=folder) == [("error", "weights-not-loaded")]
    for flags in ([], ["--skip-check"]):
        status, printed = run_train(tmp_path / "config.yaml", capsys, *flags)
        assert status == 1 and "trains all the same" not in printed and not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe", "gpt_neox", "gpt2", "phi3", "gpt_oss"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_checkpoint_that_transformers_converts_is_whole(tmp_path, family, tied):
    experts = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    tiny.model(family, tie_word_embeddings=tied, **experts).save_pretrained(tmp_path)
    source, findings = Pretrained(str(tmp_path), ""), Findings()
    assert check_weights(empty_model(source), source, Place(""), findings) == findings.listed() == []


@pytest.mark.parametrize("key", ["init_lora_weights", "Init_LoRA_Weights"])
def test_eva_without_its_pass_over_the_data_is_a_warning(codes, key):
    assert codes(lora={key: "EVA"}) == [("warning", "eva-not-run")]


def test_bf16_weights_that_train_are_a_warning(codes):
    assert codes(dtype="bfloat16") == [("warning", "updates-rounded-away")]
    assert codes(dtype="bfloat16", lora={}) == codes(dtype="bfloat16", engine="zero3") == []


def test_another_models_tokenizer_is_a_warning(codes, tmp_path, model_folder, coder_folder):
    train_tokenizer(LIBRARY / "email", 400).save_pretrained(tmp_path / "other")
    assert codes(tokenizer="other") == [("warning", "foreign-tokenizer")] and codes(tokenizer=coder_folder) == []
    tiny.model(vocab_size=4000).save_pretrained(tmp_path / "bare")
    assert codes(model="bare", tokenizer="other") == [("warning", "foreign-tokenizer")]


@pytest.mark.parametrize(
    ("family", "has_table"),
    [
        ("gpt2", True),
        ("opt", True),
        ("ctrl", True),
        ("gptj", True),
        ("xglm", False),
        ("jamba", False),
        ("nemotron_h", False),
        ("zamba", False),
        ("llama", False),
    ],
)
def test_only_a_table_of_positions_limits_the_length(family, has_table):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, max_position_embeddings=96))
    check_positions(model, 97, Place(""), findings := Findings())
    assert bool(findings.listed()) == has_table
