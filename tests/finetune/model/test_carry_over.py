import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from logitless.finetune import train
from logitless.finetune.model.carry_over import complete_weights
from logitless.finetune.model.pretrained import Pretrained
from tests.finetune.tiny import infill_rows, save_random_model, succeed, tiny_llama, write_rows

TEXT = {"vocab_size": 500, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_types": ["full_attention"]}
TOWERS = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
}
pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.fixture
def source(tmp_path, model_folder):
    folder = shutil.copytree(model_folder, tmp_path / "m")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    extra = {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(load_file(model_folder / "model.safetensors") | extra, tmp_path / "wide.safetensors")
    narrow = {name: each.bfloat16() for name, each in load_file(tmp_path / "wide.safetensors").items()}
    save_file(narrow | extra, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "LICENSE").write_text("Be kind.")
    # transformers loads this, and refuses to save it.
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.6, "top_p": 0.9}')
    return folder


def test_the_saved_model_has_all_that_its_source_had(configure, source, tmp_path, capsys):
    succeed(configure(model=source), capsys)
    out = tmp_path / "out"
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    assert {name: each.dtype for name, each in after.items()} == {name: each.dtype for name, each in before.items()}
    assert [name for name in before if before[name].equal(after[name])] == ["mtp.fc.weight"]
    assert (out / "LICENSE").read_text() == "Be kind." and AutoConfig.from_pretrained(out).dtype == torch.bfloat16
    for folder in (out, out / "checkpoint-4"):
        assert AutoConfig.from_pretrained(folder).use_cache
        assert GenerationConfig.from_pretrained(folder).temperature == 0.6


@pytest.mark.parametrize(("rate", "settings"), [(1e-5, {}), (3e-3, {"dtype": "float32"})], ids=["too fine", "asked"])
def test_the_weights_stay_in_fp32_where_that_matters(configure, source, tmp_path, capsys, rate, settings):
    printed = succeed(configure({"learning_rate": rate}, model=source, **settings), capsys)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto").dtype == torch.float32
    assert ("bfloat16 would round away" in printed) == (not settings)


@pytest.mark.parametrize("lora", [{}, {"lora": {}}], ids=["full", "lora"])
def test_a_source_that_is_gone_by_the_end_does_not_cost_the_run(configure, source, tmp_path, capsys, monkeypatch, lora):
    fit = train.fit
    monkeypatch.setattr(train, "fit", lambda *arguments: fit(*arguments) or source.rename(tmp_path / "moved"))
    printed = succeed(configure({"max_steps": 1, "save_strategy": "no"}, model=source, **lora), capsys)
    assert "Warning" in printed and load_file(next((tmp_path / "out").glob("*model.safetensors")))


@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_model_keeps_its_tower(configure, tmp_path, model_folder, capsys, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    architecture = AutoConfig.for_model(family, text_config=TEXT, vision_config=TOWERS[family])
    source = AutoModelForImageTextToText.from_config(architecture)
    source.save_pretrained(tmp_path / "m")
    (tmp_path / "m" / "preprocessor_config.json").write_text("{}")
    rows = write_rows(tmp_path / "rows.jsonl", infill_rows(4))
    succeed(configure({"max_steps": 1}, model="m", tokenizer=model_folder, data=rows), capsys)
    saved, loading = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values()) and saved.config.architectures == [type(source).__name__]
    assert len(saved.get_input_embeddings().weight) == 503 and (tmp_path / "out" / "preprocessor_config.json").exists()
    before, after = source.state_dict(), saved.state_dict()
    same = {name for name in before if before[name].equal(after[name])}
    assert {name for name in before if "vis" in name} <= same and not [
        name for name in same if "language_model.layers.0.mlp" in name
    ]


def test_a_sharded_model_gets_the_tensors_in_its_index(source, tmp_path):
    out = tmp_path / "out"
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).save_pretrained(out, max_shard_size=80_000)
    complete_weights(Pretrained(str(source), ""), out, ["mtp.fc.weight"], restore_dtype=True)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    tensors = {name: load_file(out / file)[name] for name, file in index["weight_map"].items()}
    torch.testing.assert_close(tensors, load_file(source / "model.safetensors"), atol=0, rtol=0)
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in tensors.values())


def test_a_tensor_that_was_loaded_under_another_name_is_not_carried_over(configure, tmp_path, tokenizer, capsys):
    folder = save_random_model(tmp_path / "m", tiny_llama(tie_word_embeddings=True), tokenizer)
    bare = {name.removeprefix("model."): each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(
        bare | {"lm_head.weight": bare["embed_tokens.weight"].clone()}, folder / "model.safetensors", {"format": "pt"}
    )
    succeed(configure({"max_steps": 1}, model=folder), capsys)
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == {f"model.{name}" for name in bare}
