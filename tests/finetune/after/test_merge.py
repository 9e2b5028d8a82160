import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig, Qwen3MoeConfig

from tests.finetune.after.commands import IDS, command, logits, random_adapter, refusal, trained
from tests.finetune.tiny import curve, infill_rows, save_random_model, tiny_llama, write_rows
from tests.releases.stored import RELEASE, same_libraries

load = AutoModelForCausalLM.from_pretrained


def assert_merges(capsys, run, model, out, *flags, ids=IDS):
    printed = command(capsys, "merge", run, out, *flags).out
    merged, loading = load(out, output_loading_info=True)
    assert not loading["missing_keys"] and not (out / "adapter_config.json").exists()
    torch.testing.assert_close(logits(merged, ids), logits(model, ids), atol=2e-5, rtol=1e-4)
    return merged, printed


def edit_tensors(file, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})


@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [
        ({"use_dora": True}, True),
        ({"trainable_token_indices": [21, 22]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_model_keeps_every_part(base, tmp_path, capsys, lora, stays_tied):
    model = random_adapter(load(base), tmp_path / "run", **lora)
    merged, _ = assert_merges(capsys, tmp_path / "run", model, tmp_path / "out")
    assert (
        (merged.lm_head.weight is merged.model.embed_tokens.weight) == merged.config.tie_word_embeddings == stays_tied
    )


@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}])
def test_new_tokens_keep_their_rows(base, tmp_path, capsys, lora):
    held = write_rows(tmp_path / "held.jsonl", infill_rows(10)[8:])
    run = trained(tmp_path, base, infill_rows(8), steps=2, lora=lora, eval_data=held, eval_fraction=None, patch=True)
    ids = torch.arange(490, 503)[None]
    assert_merges(capsys, run, AutoPeftModelForCausalLM.from_pretrained(run), tmp_path / "merged", ids=ids)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "merged")) == 503
    loss = json.loads(command(capsys, "eval", tmp_path / "merged", held, "--json").out)["loss"]
    assert loss == pytest.approx(curve(run, "eval_loss")[-1], rel=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_new_tokens_beside_whole_tables_as_the_first_release_saved_them(base, tmp_path, capsys):
    grown = load(base)
    grown.resize_token_embeddings(503)
    model = random_adapter(grown, tmp_path / "run", trainable_token_indices=[500, 501, 502])
    assert_merges(capsys, tmp_path / "run", model, tmp_path / "out", ids=torch.arange(490, 503)[None])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_new_rows_that_were_not_saved_are_not_made_up(base, tmp_path, capsys):
    grown = load(base)
    grown.resize_token_embeddings(503)
    model = random_adapter(grown, tmp_path / "run", modules_to_save=["embed_tokens"])
    model.save_pretrained(tmp_path / "run", save_embedding_layers=False)
    assert "does not hold all of their rows" in refusal(capsys, "generate", tmp_path / "run", "a")


def test_a_token_that_never_had_a_row_gets_none(base, tmp_path, capsys):
    model, tokenizer = random_adapter(load(base), tmp_path / "run"), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(tmp_path / "run")
    assert_merges(capsys, tmp_path / "run", model, tmp_path / "out")


def test_lora_bias_is_scaled_and_the_base_s_other_parts_come_along(tokenizer, tmp_path, capsys):
    base = save_random_model(tmp_path / "base", tiny_llama(attention_bias=True), tokenizer)
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | {"mtp.weight": torch.ones(3)})
    (base / "LICENSE").write_text("terms")
    assert_merges(
        capsys, tmp_path / "run", random_adapter(load(base), tmp_path / "run", lora_bias=True), tmp_path / "out"
    )
    assert load_file(tmp_path / "out" / "model.safetensors")["mtp.weight"].equal(torch.ones(3))
    assert (tmp_path / "out" / "LICENSE").read_text() == "terms"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_bias_on_a_layer_without_one_is_not_dropped(base, tmp_path, capsys):
    random_adapter(load(base), tmp_path / "run", lora_bias=True)
    assert "has no bias" in refusal(capsys, "merge", tmp_path / "run", tmp_path / "out")
    assert command(capsys, "generate", tmp_path / "run", "a", "--max-new-tokens", 2).out != "\n"


def test_replicated_layers_are_refused_before_the_base_loads(base, tmp_path, capsys, monkeypatch):
    random_adapter(load(base), tmp_path / "run", layer_replication=[[0, 2], [1, 2]])
    assert command(capsys, "generate", tmp_path / "run", "a", "--max-new-tokens", 2).out != "\n"
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    assert "under its layer_replication" in refusal(capsys, "merge", tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_adapters_on_experts(tokenizer, tmp_path, capsys):
    shape = {"hidden_size": 32, "moe_intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    architecture = Qwen3MoeConfig(vocab_size=512, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **shape)
    base = load(save_random_model(tmp_path / "base", architecture, tokenizer))
    stacked = [name.removeprefix("model.layers.0.") for name, weight in base.named_parameters() if weight.dim() == 3]
    lora = {"target_modules": [], "target_parameters": stacked} if stacked else {"target_modules": ["up_proj"]}
    before = logits(base)
    model = random_adapter(base, tmp_path / "run", **lora)
    assert (logits(model) - before).abs().max() > 0.01
    assert_merges(capsys, tmp_path / "run", model, tmp_path / "out")
    command(capsys, "merge", tmp_path / "run", tmp_path / "narrow", "--dtype", "bfloat16")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda tensors: tensors | {"base_model.model.gone.lora_A.weight": torch.ones(1)}, "no module takes 1 tensor"),
        (lambda tensors: dict(list(tensors.items())[1:]), "it lacks 1 tensor"),
        (lambda tensors: {name: tensor[:1] for name, tensor in tensors.items()}, "size mismatch"),
        (lambda tensors: {name: tensor * torch.nan for name, tensor in tensors.items()}, "is not finite"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, tmp_path, capsys, change, expected):
    random_adapter(load(base), tmp_path / "run")
    edit_tensors(tmp_path / "run" / "adapter_model.safetensors", change)
    assert expected in refusal(capsys, "merge", tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_qlora_s_small_update_survives(tokenizer, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    dense = save_random_model(tmp_path / "dense", tiny_llama(hidden_size=64), tokenizer)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    load(dense, quantization_config=nf4, dtype=torch.bfloat16, device_map="cpu").save_pretrained(tmp_path / "nf4")
    tokenizer.save_pretrained(tmp_path / "nf4")
    torch.manual_seed(0)
    base = load(tmp_path / "nf4", device_map="cpu", dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()
    before, optimizer = logits(model), torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(3):
        model(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "run")
    # NF4's finest step is 0.08 of a block's largest weight, which is about 0.05.
    assert model.base_model.model.model.layers[0].self_attn.q_proj.get_delta_weight("default").abs().max() < 0.004

    assert "dequantised" in command(capsys, "merge", tmp_path / "run", tmp_path / "out").out
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
    assert {each.dtype for each in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.bfloat16}
    after = logits(model)
    assert (logits(load(tmp_path / "out", dtype=torch.float32)) - after).norm() < 0.05 * (after - before).norm()


@pytest.mark.parametrize(
    ("size", "asked", "dtype", "said"),
    [
        (0.05, "auto", torch.bfloat16, ""),
        (0.05, "float32", torch.float32, ""),
        (0.05, "float16", torch.float16, ""),
        (1e-5, "auto", torch.float32, "Saving in float32"),
        (1e-5, "bfloat16", torch.bfloat16, "Warning: bfloat16 rounds away"),
    ],
)
def test_the_dtype_is_the_source_s_unless_that_loses_the_update(base, tmp_path, capsys, size, asked, dtype, said):
    load(base, dtype=torch.bfloat16).save_pretrained(shutil.copytree(base, tmp_path / "narrow"))
    random_adapter(load(tmp_path / "narrow"), tmp_path / "run", size)
    printed = command(capsys, "merge", tmp_path / "run", tmp_path / "out", "--dtype", asked).out
    assert {each.dtype for each in load_file(tmp_path / "out" / "model.safetensors").values()} == {dtype}
    assert load(tmp_path / "out", dtype="auto").dtype == dtype
    assert said in printed and ("round" in printed.replace(str(tmp_path), "")) == bool(said)


@pytest.mark.parametrize("has_stops", [True, False])
def test_the_result_stops_at_the_end_of_a_turn(chat_run, tmp_path, capsys, has_stops):
    run = shutil.copytree(chat_run, tmp_path / "run")
    if not has_stops:  # As peft and earlier releases save an adapter.
        (run / "generation_config.json").unlink()
        settings = json.loads((run / "tokenizer_config.json").read_text())
        del settings["logitless"]
        (run / "tokenizer_config.json").write_text(json.dumps(settings))
    command(capsys, "merge", run, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    stops = GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<end>", "</turn>"] and "mood" in tokenizer.chat_template


def test_no_model_is_replaced_and_other_files_stay(chat_run, base, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    command(capsys, "merge", chat_run, tmp_path)
    for folder in (tmp_path, chat_run, base):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        assert "never replaces" in refusal(capsys, "merge", chat_run, folder)
        assert before == {path: path.read_bytes() for path in folder.iterdir()}
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert "not a writable folder" in refusal(capsys, "merge", chat_run, tmp_path / "notes.txt")
    assert "nothing to merge" in refusal(capsys, "merge", base, tmp_path / "other")


def test_a_base_that_has_moved_or_changed_is_named(chat_run, base, tmp_path, capsys):
    run, moved = shutil.copytree(chat_run, tmp_path / "run"), tmp_path / "moved"
    (run / "adapter_config.json").write_text((run / "adapter_config.json").read_text().replace(str(base), str(moved)))
    assert "is not a folder. Name the model" in refusal(capsys, "merge", run, tmp_path / "out")
    edit_tensors(shutil.copytree(base, moved) / "model.safetensors", lambda old: {key: 2 * old[key] for key in old})
    assert "has changed since" in refusal(capsys, "merge", run, tmp_path / "out")
    assert_merges(capsys, run, AutoPeftModelForCausalLM.from_pretrained(chat_run), tmp_path / "out", "--base", base)


@same_libraries
def test_the_first_release_s_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "runs", tmp_path / "runs"))
    for number, run in enumerate(["lora-finished", "lora/checkpoint-2"]):
        assert_merges(capsys, run, AutoPeftModelForCausalLM.from_pretrained(run), Path(f"merged{number}"))
    assert "name " + str(Path("lora/checkpoint-2").absolute()) in refusal(capsys, "merge", "lora", "merged")
    for run in ("lora-finished", "full-finished"):
        assert "token accuracy" in command(capsys, "eval", run, "rows.jsonl").out
        assert command(capsys, "generate", run, "3 squared is", "--max-new-tokens", 3).out != "\n"
