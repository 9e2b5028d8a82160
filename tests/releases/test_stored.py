"""What users stored with a release still opens, and programs that follow its manual still run. See make.py."""

import dataclasses
import inspect
import json
import os
import pkgutil
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file

import logitless
from logitless import cli
from logitless.finetune.config import read_config
from tests.releases.interface import arguments_of, flags_of
from tests.releases.stored import MANUAL, RELEASE, same_libraries

PICKLES = ("plain", "lora", "liger", "options")
FINDING_KEYS = "severity code file line unit token message fix count lost_tokens other_places"


def unpickle(name):
    return torch.load(RELEASE / "pickles" / f"{name}.pt", weights_only=False)


def assert_stock_step(stored):
    model = stored["model"]
    model.zero_grad()
    output = model(input_ids=stored["ids"], labels=stored["ids"])
    output.loss.backward()
    torch.testing.assert_close(output.loss, stored["loss"])
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    torch.testing.assert_close(gradients, stored["gradients"], atol=1e-6, rtol=1e-4)
    return output


def assert_contains(now, then, where):
    """Later releases may add keys at any depth."""
    if not isinstance(then, dict):
        assert now == then, where
        return
    for key, value in then.items():
        assert key in now, f"{where}: {key}"
        assert_contains(now[key], value, f"{where}: {key}")


@same_libraries
@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_model_fuses_as_it_did(name):
    stored = unpickle(name)
    report, then = stored["report"], stored["fields"]
    for field in MANUAL["names"]["logitless:Report"]["fields"]:
        if field != "stock_layers":  # It now also names the layers of a kind that was not chosen.
            assert getattr(report, field) == then[field], field
    assert_stock_step(stored)
    assert report.fused_calls == 2 and not report.fallbacks and not report.layer_fallbacks
    assert report.layer_calls == {kind: 2 * count for kind, count in then["layer_calls"].items()} != {}
    assert report.joined_calls == {kind: 2 * count for kind, count in then["joined_calls"].items()} != {}
    assert "2 fused" in str(report)


@same_libraries
@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_model_is_patched_again_and_unpatched(name):
    stored = unpickle(name)
    report = logitless.patch(stored["model"])
    assert_stock_step(stored)
    assert report is stored["report"] and report.fused_calls == 2 and "rope" in report.layer_calls
    logitless.unpatch(stored["model"])
    torch.testing.assert_close(assert_stock_step(stored).logits, stored["logits"])


@same_libraries
@pytest.mark.parametrize("name", PICKLES)
def test_unpatching_a_pickled_model_leaves_nothing_of_ours(name, tmp_path):
    stored = unpickle(name)
    logitless.unpatch(stored["model"])
    assert_stock_step(stored)
    torch.save(stored["model"], tmp_path / "stock.pt")
    assert b"logitless." not in (tmp_path / "stock.pt").read_bytes()


@same_libraries
def test_a_pickled_model_keeps_liger_s_logits_in_evaluation():
    stored = unpickle("liger")
    output = stored["model"].eval()(input_ids=stored["ids"], labels=stored["ids"])
    torch.testing.assert_close(output.logits, stored["logits"])


@same_libraries
def test_a_pickled_model_stays_strict():
    stored = unpickle("options")
    stored["model"].lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(logitless.UnsupportedModelError):
        assert_stock_step(stored)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "runs", tmp_path / "runs"))
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")):
        yield


@same_libraries
@pytest.mark.parametrize(("name", "weights"), [("full", "model.safetensors"), ("lora", "adapter_model.safetensors")])
def test_an_interrupted_run_resumes_to_the_uninterrupted_one_s_weights(runs, capsys, name, weights):
    Path(name, ".unfinished").mkdir(exist_ok=True)  # The run left it empty, and git stores no empty folder.
    assert cli.main(["train", f"{name}.yaml", "--resume"]) == 0
    assert "checkpoint-2" in capsys.readouterr().out
    expected = load_file(f"{name}-finished/{weights}")
    torch.testing.assert_close(load_file(f"{name}/{weights}"), expected, atol=1e-5, rtol=0)


@same_libraries
def test_a_finished_run_is_replaced_only_when_asked(runs):
    shutil.rmtree("lora")
    shutil.copytree("full-finished", "lora")
    assert cli.main(["train", "lora.yaml"]) == 1
    assert Path("lora/model.safetensors").read_bytes() == Path("full-finished/model.safetensors").read_bytes()
    assert cli.main(["train", "lora.yaml", "--overwrite"]) == 0
    assert [path.name for path in Path("lora").glob("*.safetensors")] == ["adapter_model.safetensors"]


@same_libraries
def test_an_adapter_loads_and_fuses(runs):
    model, ids = peft.AutoPeftModelForCausalLM.from_pretrained("lora-finished"), torch.arange(20, 40)[None]
    expected = model(input_ids=ids, labels=ids).loss
    with model.disable_adapter():
        assert model(input_ids=ids, labels=ids).loss != expected
    report = logitless.patch(model, strict=True)
    torch.testing.assert_close(model(input_ids=ids, labels=ids).loss, expected)
    assert report.fused_calls == 1


@same_libraries
def test_the_check_s_json_keeps_its_keys(runs, capsys):
    with open("rows.jsonl", "a") as rows:
        rows.write("{broken\n")
    assert cli.main(["check", "full.yaml", "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed.keys() >= {"ok", "findings", "notes", "data", "samples"}
    finding = next(each for each in printed["findings"] if each["code"] == "broken-row")
    assert finding.keys() >= set(FINDING_KEYS.split())


@pytest.mark.parametrize("name", MANUAL["examples"])
def test_an_example_config_means_the_same(name, tmp_path):
    then, folder = MANUAL["examples"][name], tmp_path / "examples" / "engines"
    folder.mkdir(parents=True)
    for path in filter(None, (then["data"], then["eval_data"])):
        (folder / path).resolve().mkdir(parents=True)
    config = read_config(Path(shutil.copy(RELEASE / "examples" / name, folder)))
    assert_contains(dataclasses.asdict(config), then, name)


@pytest.mark.parametrize("name", MANUAL["names"])
def test_a_name_keeps_its_arguments_and_fields(name):
    found, then = pkgutil.resolve_name(name), MANUAL["names"][name]
    for field in then.get("fields", ()):
        assert hasattr(found, field) or field in inspect.signature(found).parameters, field
    if "arguments" in then:
        assert_contains(now := arguments_of(found), then["arguments"], name)
        added = [inspect.signature(found).parameters[key] for key in now.keys() - then["arguments"].keys()]
        assert all(each.default is not each.empty or each.kind == each.VAR_KEYWORD for each in added)


@pytest.mark.parametrize("command", MANUAL["flags"])
def test_a_command_keeps_its_flags(command):
    now = flags_of(cli.build_parser())[command]
    for flag, choices in MANUAL["flags"][command].items():
        assert set(choices) <= set(now[flag]) or not now[flag], flag
