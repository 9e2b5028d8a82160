import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from logitless.finetune.config import read_config
from logitless.finetune.overrides import read_overridden
from tests.finetune.after.commands import command, logits, refusal, trained
from tests.finetune.tiny import curve, infill_rows, save_random_model, succeed, tiny_llama, write_rows

pytestmark = pytest.mark.usefixtures("no_plot")
IDS = torch.tensor([[500, 30, 501, 31, 502, 32]])  # With the markers that the first run adds.


def first_run(folder, tokenizer, tied=False, lora=(), **settings):
    base = save_random_model(folder / "base", tiny_llama(vocab_size=500, tie_word_embeddings=tied), tokenizer)
    held = {"eval_data": write_rows(folder / "held.jsonl", infill_rows(3)), "eval_fraction": None}
    return trained(folder, base, infill_rows(8), steps=3, lora={"r": 2, **dict(lora)}, **held, **settings)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory, tokenizer):
    return first_run(tmp_path_factory.mktemp("earlier"), tokenizer)


def going_on(configure, earlier, training=(), **changes):
    data = {"data": earlier.parent / "rows.jsonl", "eval_data": earlier.parent / "held.jsonl", "eval_fraction": None}
    return configure({"max_steps": 2, **dict(training)}, model=earlier, **data | changes)


@pytest.mark.parametrize(
    "options", [{"tied": True, "quantize": "nf4"}, {}, {"lora": {"modules_to_save": ["embed_tokens", "lm_head"]}}]
)
def test_a_run_starts_where_the_adapter_ended(configure, tmp_path, tokenizer, capsys, options):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    (tmp_path / "first").mkdir()
    earlier, out = first_run(tmp_path / "first", tokenizer, **options), tmp_path / "out"
    config = going_on(configure, earlier)
    assert "0 errors" in command(capsys, "check", config).out
    assert ("4-bit" in succeed(config, capsys)) == ("quantize" in options)
    start, end = curve(out, "eval_loss")
    assert start == pytest.approx(curve(earlier, "eval_loss")[-1], abs=1e-5) and end < start
    before, after = (load_file(each / "adapter_model.safetensors") for each in (earlier, out))
    assert before.keys() == after.keys() and not any(before[key].equal(after[key]) for key in before)
    assert f"Loss {end:.4f}" in command(capsys, "eval", out, earlier.parent / "held.jsonl").out


def test_what_cannot_go_on_is_refused_by_name(configure, earlier, tmp_path, capsys):
    def refused(*arguments, **changes):
        return refusal(capsys, "train", going_on(configure, earlier, *arguments, **changes), "--overwrite")

    assert "Remove `lora`" in refused(lora={"r": 8})
    assert "holds the model that this run starts from" in refused({"output_dir": earlier})
    assert "cannot take on" in refused(fim={"family": "starcoder2"})
    assert "base is for an adapter" in refusal(capsys, "train", configure(base="other"))


def test_a_moved_base_is_named_and_a_changed_one_refused(configure, tmp_path, tokenizer, capsys):
    (tmp_path / "first").mkdir()
    earlier = first_run(tmp_path / "first", tokenizer)
    shutil.move(earlier.parent / "base", tmp_path / "moved")
    assert "Name it as `base`" in refusal(capsys, "check", going_on(configure, earlier))
    save_random_model(earlier.parent / "base", tiny_llama(vocab_size=500, rms_norm_eps=0.1), tokenizer)
    assert "has changed since" in refusal(capsys, "check", going_on(configure, earlier))
    assert "[other-base]" in command(capsys, "check", going_on(configure, earlier, base="first/base")).out
    assert "other-base" not in succeed(going_on(configure, earlier, base="moved"), capsys)
    assert curve(tmp_path / "out", "eval_loss")[0] == pytest.approx(curve(earlier, "eval_loss")[-1], abs=1e-5)


def test_the_templates_variables_come_with_the_adapter(configure, tmp_path, tokenizer):
    (tmp_path / "first").mkdir()
    earlier = first_run(tmp_path / "first", tokenizer, chat_template_kwargs={"mood": "glad"})
    assert read_config(going_on(configure, earlier)).chat_template_kwargs == {"mood": "glad"}
    assert read_config(going_on(configure, earlier, chat_template_kwargs={})).chat_template_kwargs == {}


@pytest.mark.parametrize("shape", [{"hidden_size": 64}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_the_check_names_a_base_that_does_not_fit(configure, earlier, tmp_path, tokenizer, capsys, shape):
    other = save_random_model(tmp_path / "other", tiny_llama(vocab_size=500, **shape), tokenizer)
    assert "does not fit" in refusal(capsys, "check", going_on(configure, earlier, base=other))


def test_null_declines_what_the_adapter_hands_on(configure, earlier, tmp_path):
    copy = shutil.copytree(earlier, tmp_path / "copy")
    (copy / "tokenizer_config.json").write_text(json.dumps({"logitless": {"quantize": "nf4"}}))
    config = configure(model=copy)
    assert [read_overridden(config, each).quantize for each in ([], ["quantize=null"])] == ["nf4", None]


def test_a_run_does_not_resume_from_another_start(configure, earlier, tmp_path, capsys):
    succeed(going_on(configure, earlier, {"output_dir": "second"}), capsys)
    config = going_on(configure, earlier, {"save_steps": 1})
    succeed(config, capsys)
    want = logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), IDS)
    shutil.rmtree(tmp_path / "out/checkpoint-2")
    assert "another adapter to start from" in refusal(capsys, "train", config, "--resume", "--set", "model=second")
    succeed(config, capsys, "--resume")
    assert logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), IDS).equal(want)
