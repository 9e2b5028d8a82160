import copy
import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, GPT2Config

from logitless.cli import main
from logitless.finetune import check_samples
from logitless.finetune.checks import tables
from logitless.finetune.checks.untrained import find_untrained
from logitless.finetune.model.pretrained import Pretrained
from tests.finetune.tiny import (
    LIBRARY,
    MID,
    PRE,
    SUF,
    infill_rows,
    run_check,
    run_train,
    save_random_model,
    succeed,
    tiny_llama,
    with_rows_changed,
    write_rows,
)

CLEAN = [*infill_rows(4), {"text": "x = 1"}, {"instruction": "yes?", "output": "yes"}, {"input_ids": [5, 6, 0]}]


@pytest.fixture
def check(configure, coder_folder, tmp_path, capsys):
    def run(rows=CLEAN, flags=(), **settings):
        write_rows(tmp_path / "rows.jsonl", rows)
        status, findings = run_check(
            configure(**{"model": coder_folder, "data": "rows.jsonl"} | settings), capsys, *flags
        )
        assert status == any(finding["severity"] == "error" for finding in findings)
        assert all(finding["file"] and finding["fix"] for finding in findings)
        return findings

    return run


def named(findings):
    return [(each["severity"], each["code"], each["line"], each["token"]) for each in findings]


@pytest.mark.parametrize("settings", [{}, {"lora": {}}, {"data": LIBRARY / "json"}, {"packing": True}])
def test_a_clean_set_gives_no_finding(check, model_folder, settings):
    assert check(**settings) == check(**settings, model=model_folder) == []


@pytest.mark.parametrize("scale", [1e-4, 1e-8, 0, torch.nan])
def test_a_marker_row_near_zero(check, coder_folder, tmp_path, scale):
    model = with_rows_changed(coder_folder, tmp_path / "m", lambda weight: weight[500].mul_(scale))
    findings = check([{"text": "x = 1"}, *CLEAN], model=model)
    assert named(findings) == [("error", "zero-row", 2, PRE)] and "repair_tokens" in findings[0]["fix"]
    assert check(model=model, repair_tokens=True) == check([{"text": "x = 1"}] * 2, model=model) == []


def test_a_zero_row_that_only_ends_samples_is_harmless(check, coder_folder, tmp_path):
    assert check(model=with_rows_changed(coder_folder, tmp_path / "m", lambda weight: weight[0].zero_())) == []


@pytest.mark.parametrize(
    ("lora", "severity"),
    [
        (None, "warning"),
        ({}, "error"),
        ({"trainable_token_indices": [500, 501, 502]}, "warning"),
        ({"trainable_token_indices": [7]}, "error"),
        ({"modules_to_save": ["embed_tokens"]}, "warning"),
    ],
)
def test_rows_from_a_default_resize_and_whether_lora_freezes_them(check, tmp_path, coder, lora, severity):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_llama(vocab_size=500))
    model.resize_token_embeddings(len(coder))
    model.save_pretrained(tmp_path / "m")
    coder.save_pretrained(tmp_path / "m")
    findings = check(model="m", **({} if lora is None else {"lora": lora}))
    assert named(findings) == [(severity, "duplicate-row", 1, marker) for marker in (PRE, SUF, MID)]
    assert all(("It is frozen" in each["message"]) == (severity == "error") for each in findings)


def test_an_untrained_row_in_an_untied_frozen_head(check, coder_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(coder_folder)
    model.lm_head.weight.data[2] = model.lm_head.weight.data[511]
    model.save_pretrained(tmp_path / "m")
    findings = check(model="m", tokenizer=coder_folder, lora={})
    assert named(findings) == [("error", "duplicate-row", 6, "</turn>")] and "lm_head" in findings[0]["message"]


@pytest.mark.parametrize(
    "row_of",
    [
        lambda text, _: {"text": text},
        lambda text, _: {"prompt": text, "completion": "c"},
        lambda text, _: {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "c"}]},
        lambda text, tokenizer: {"input_ids": tokenizer.encode(text + "<end>")},
    ],
    ids=["text", "completion", "chat", "tokens"],
)
def test_another_familys_markers(check, coder, row_of):
    findings = check([*CLEAN, row_of("<fim_prefix>a<fim_suffix>b<fim_middle>", coder)], max_length=99)
    assert named(findings) == [("error", "foreign-marker", 8, "<fim_prefix>")]
    assert "codeqwen1.5" in findings[0]["message"] and f"<fim_middle> as {MID}" in findings[0]["fix"]


def test_markers_that_split(check, model_folder):
    rows = [{"text": f"{PRE}a{SUF}b{MID}c"}]
    findings = check(rows, model=model_folder, eval_fraction=0)
    assert named(findings) == [("error", "split-marker", 1, PRE)] and "family: qwen2.5-coder" in findings[0]["fix"]
    assert check(rows, model=model_folder, eval_fraction=0, fim={"family": "qwen2.5-coder"}) == []


def test_tokens_added_without_a_resize(check, configure, tmp_path, coder, capsys):
    model = save_random_model(tmp_path / "m", tiny_llama(vocab_size=500), coder)
    findings = check(model=model)
    assert sorted(named(findings)) == sorted(("error", "id-out-of-range", 1, marker) for marker in (PRE, SUF, MID))
    assert "srcIndex" in findings[0]["message"] and "without a resize" in findings[0]["fix"]
    assert run_train(configure(model=model, data="rows.jsonl"), capsys, "--skip-check")[0] == 1
    assert "gives new rows" in succeed(configure(model=model, data="rows.jsonl", repair_tokens=True, lora={}), capsys)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [5, 6, 0], "labels": [-1, 6, 0]}, ("error", "label-minus-one", 8, "-1")),
        ({"input_ids": [5, 6, 0], "labels": [5, 512, 0]}, ("error", "label-out-of-range", 8, "512")),
        ({"input_ids": [5, 6, 0], "labels": [5, -7, 0]}, ("error", "label-out-of-range", 8, "-7")),
        ({"input_ids": [5, 6, 0], "labels": [6, 0, -100]}, ("error", "labels-shifted", 8, None)),
        ({"input_ids": [512, 6, 0]}, ("error", "id-out-of-range", 8, "512")),
        ({"input_ids": [5, -100, 0]}, ("error", "id-out-of-range", 8, "-100")),
        ({"input_ids": [5, 2**40, 0]}, ("error", "id-out-of-range", 8, str(2**40))),
        ({"input_ids": [5, 6, 0], "labels": [5, 6, -100]}, ("warning", "no-end-token", 8, "<end>")),
        ({"input_ids": [5, 6, 0], "labels": [-100] * 3}, ("warning", "no-target", 8, None)),
        ({"input_ids": [500, 6, 501, 7]}, ("warning", "cut-from-the-right", 8, MID)),
        ({"prefix": "word " * 99, "middle": "a", "suffix": ""}, ("warning", "truncated", 8, None)),
    ],
)
def test_a_faulty_row(check, row, expected):
    assert named(check([*CLEAN, row])) == [expected]


def test_marker_text_in_a_source_file(check, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "a.py").write_text(f"html = '<PRE>'\n\nmarker = '{MID}'\n")
    findings = check(data="src", eval_fraction=0)
    assert named(findings) == [("warning", "marker-in-content", 3, MID)] and findings[0]["file"].endswith("a.py")


OVERLAP, ACCUMULATE = {"overlap_comm": True}, {"gradient_accumulation_steps": "2"}


@pytest.mark.parametrize(
    ("mark", "zero", "training", "affected", "fixed"),
    [
        ("refills a gradient bucket", OVERLAP, {}, ["0.8.0", "0.13.2+abc", "0.14.2"], "0.14.3"),
        ("infinite norm", {}, {}, ["0.13.2", "0.16.5"], "0.16.6"),
        ("two gradient buffers", OVERLAP, {}, ["0.17.2", "0.17.5", "0.18.4"], "0.18.5"),
        ("buffers too early", OVERLAP | {"contiguous_gradients": False}, {}, ["0.18.9"], "0.19.0"),
        ("only the last micro-batch", {}, ACCUMULATE, ["0.17.6", "0.18.2"], "0.18.3"),
        ("CPU offload", {"offload_optimizer": {"device": "cpu"}}, ACCUMULATE, ["0.15.2", "0.18.9"], "0.19.0"),
        ("race between streams", OVERLAP, {"torch_compile": True}, ["0.19.2"], "0.19.3"),
    ],
)
def test_deepspeeds_known_faults(check, tmp_path, mark, zero, training, affected, fixed):
    def lines(version, stage=2, zero=zero, training=training):
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage, **zero}}, indent=1))
        findings = check(
            training=training | {"deepspeed": "ds.json", "bf16": True}, flags=["--deepspeed-version", version]
        )
        return [each["line"] for each in findings if mark in each["message"]]

    assert all(len(found := lines(version)) == 1 and found[0] for version in affected)
    assert lines(fixed) == lines(affected[0], stage=3) == []
    assert not (zero or training) or lines(affected[0], zero={}, training={}) == []


def test_the_report_shows_what_is_trained_and_prints_text_as_text(
    configure, coder_folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("FORCE_COLOR", "1")
    write_rows(tmp_path / "rows.jsonl", [{"prefix": "[red]\x1b[2J", "middle": "[/b]", "suffix": ""}, {"[b]\x1b[2J": 1}])
    assert main(["check", str(configure(model=coder_folder, data="rows.jsonl", eval_fraction=0))]) == 1
    printed = capsys.readouterr().out
    assert (
        rf"{PRE}[red]\x1b[2J{SUF}{MID}" in printed and "\x1b[1;32m[[[/b]<end>]]" in printed and "\x1b[2J" not in printed
    )
    assert "rows.jsonl, line 2" in printed and "Check: 1 error, 0 warnings" in printed


def test_a_bad_config_is_json_too(configure, capsys):
    assert main(["check", str(configure({"lr_scheduler_type": "cosin"})), "--json"]) == 1
    assert "cosin" in json.loads(capsys.readouterr().out)["error"]


def test_only_the_embeddings_are_fetched_from_the_hub(check, coder_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Pretrained, "is_local", False)
    source = with_rows_changed(coder_folder, tmp_path / "whole", lambda weight: weight[501].zero_())
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(tmp_path / "m", max_shard_size=20_000)
    for shard in (tmp_path / "m").glob("*.safetensors"):
        with safe_open(shard, "pt") as weights:
            if not {"model.embed_tokens.weight", "lm_head.weight"} & set(weights.keys()):
                shard.unlink()
    assert named(check(model="m", tokenizer=source)) == [("error", "zero-row", 1, SUF)]


@pytest.mark.parametrize("zipped", [True, False])
def test_an_old_checkpoint_with_other_prefixes(check, tmp_path, coder_folder, zipped):
    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=512, n_embd=32, n_layer=1, n_head=1))
    model.transformer.wte.weight.data[502] = 0
    model.config.save_pretrained(tmp_path / "m")
    torch.save(
        model.transformer.state_dict(), tmp_path / "m" / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    assert named(check(model="m", tokenizer=coder_folder)) == [("error", "zero-row", 1, MID)]


DAMAGED = {
    "cut-index": ("model.safetensors.index.json", b'{"weight_'),
    "empty-index": ("model.safetensors.index.json", b"{}"),
    "empty-safetensors": ("model.safetensors", b""),
    "empty-bin": ("pytorch_model.bin", b""),
    "cut-bin": ("pytorch_model.bin", b"PK\x03\x04"),
    "lfs-pointer": ("pytorch_model.bin", b"version https://git-lfs.github.com/spec/v1\n"),
}


@pytest.mark.parametrize("flags", [(), ("--skip-check",)])
@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_checkpoint_is_refused_without_a_traceback(configure, tmp_path, model_folder, capsys, damage, flags):
    folder = shutil.copytree(model_folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    name, content = DAMAGED[damage]
    (folder / name).write_bytes(content)
    write_rows(tmp_path / "rows.jsonl", [{"text": "x = 1"}, {"text": "y = 2"}])
    status, printed = run_train(configure(model="m", data="rows.jsonl"), capsys, *flags)
    assert status == 1 and re.search(r"cannot load model 'm' from \S+: \S", printed)


def test_lone_pairs_of_twins_are_found_in_a_large_table():
    torch.manual_seed(0)
    weight = torch.randn(20_000, 64) + 1
    weight[-100:] = weight[:100] + 0.03 * torch.randn(100, 64)
    found = find_untrained(tables.Table("table", len(weight), lambda start, stop: weight[start:stop]))
    assert sorted(found.twins) == [*range(100), *range(19_900, 20_000)] and not found.near_zero


def tokenised(tokenizer, prefix="a"):
    context, middle = tokenizer([f"{PRE}{prefix}{SUF}b{MID}", "return c<end>"]).input_ids
    return {"input_ids": context + middle, "labels": [-100] * len(context) + middle}


def test_own_samples_and_truncation_from_the_right(coder, coder_folder):
    samples = [tokenised(coder), *[tokenised(coder, "word " * 20)] * 3]
    assert check_samples(samples, coder, coder_folder).findings == []
    report = check_samples(iter(samples), coder, coder_folder, max_length=32)
    (finding,) = report.findings
    assert (finding.code, finding.place.line, finding.count, report.ok) == ("cut-from-the-right", 1, 3, True)
    assert "[[return c<end>]]" in str(report)


def test_own_collator_that_masks_the_end_token(coder, coder_folder):
    padding = copy.deepcopy(coder)
    padding.pad_token = padding.eos_token
    rows = [{"input_ids": tokenised(coder, text)["input_ids"]} for text in ("a", "a b c")]
    loader = torch.utils.data.DataLoader(rows, 2, collate_fn=DataCollatorForLanguageModeling(padding, mlm=False))
    assert [(each.code, each.count) for each in check_samples(loader, padding, coder_folder).findings] == [
        ("no-end-token", 2)
    ]


@pytest.mark.parametrize(("indices", "ok"), [(None, False), ([500, 501, 502], True)])
def test_own_model_with_lora_after_adding_tokens(coder, indices, ok):
    model = AutoModelForCausalLM.from_config(tiny_llama(vocab_size=500, tie_word_embeddings=True))
    model.resize_token_embeddings(len(coder))
    report = check_samples(
        [tokenised(coder)], coder, get_peft_model(model, LoraConfig(trainable_token_indices=indices))
    )
    assert report.ok == ok and [each.token for each in report.findings] == [PRE, SUF, MID]


def test_own_samples_that_are_not_tokenised(coder, coder_folder):
    with pytest.raises(TypeError, match=r"'input_ids', but one has \['text'\]"):
        check_samples([{"text": "a"}], coder, coder_folder)
