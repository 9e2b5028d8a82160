import inspect
import sys
from types import SimpleNamespace

import pytest
import transformers

import logitless
from logitless.hf.state import state_of
from logitless.integrations import llama_factory, trainer
from logitless.integrations.switches import check_options, switch_on
from tests.hf import tiny
from tests.hf.models import with_lora
from tests.liger.conftest import no_lasting_switch  # noqa: F401


def test_a_missing_trainer_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llamafactory", None)
    monkeypatch.setattr(sys, "argv", ["launcher", "train", "config.yaml"])
    with pytest.raises(SystemExit, match="LLaMA-Factory is not installed"):
        llama_factory.main()


@pytest.mark.parametrize(
    ("stage", "asft", "named"), [("sft", False, None), ("dpo", False, "dpo"), ("sft", True, "ASFT")]
)
def test_llama_factory_gets_every_kind_of_layer_and_the_stage_as_a_reason(stage, asft, named):
    adapt = llama_factory._patching(lambda model, model_args, finetuning_args: with_lora(model))
    tuning = SimpleNamespace(stage=stage, use_asft_loss=asft)
    report = state_of(adapt(tiny.model(), SimpleNamespace(enable_liger_kernel=True), tuning).get_base_model()).report
    assert report.fused_layers == {"rms_norm": 5, "rope": 2, "swiglu": 2, "lora": 14} and report.fused == (not named)
    assert not named or report.head == f"LLaMA-Factory's {named} stage computes its loss from the logits"


OPTIONS = {"unpad": False, "precision": "fp8", "layers": ["rope"], "strict": True}


def test_llama_factory_takes_the_options_of_patch_from_its_config(monkeypatch):
    monkeypatch.setattr(llama_factory, "_options", {})
    read = llama_factory._taking_options(lambda config: config)
    assert read({"stage": "sft", "logitless": OPTIONS}) == {"stage": "sft"}
    adapt = llama_factory._patching(lambda model, model_args, finetuning_args: model)
    report = state_of(
        adapt(tiny.model(), SimpleNamespace(enable_liger_kernel=True), SimpleNamespace(stage="sft"))
    ).report
    assert (report.unpad, report.precision, report.strict, report.fused_layers) == (False, "fp8", True, {"rope": 2})
    assert read(["--stage", "sft"]) == ["--stage", "sft"] and not llama_factory._options


def test_llama_factorys_options_have_the_last_word_over_trainers_flag_for_liger(monkeypatch, tmp_path):
    for module in (llama_factory, trainer):
        monkeypatch.setattr(module, "_options", {})
    trainer.replace_liger()  # As `install` does.
    llama_factory._taking_options(lambda config: config)({"logitless": {"layers": ["rope"]}})
    arguments = transformers.TrainingArguments(tmp_path, use_liger_kernel=True, use_cpu=True, report_to="none")
    assert state_of(transformers.Trainer(tiny.model(), arguments).model).report.fused_layers == {"rope": 2}


def test_every_option_of_patch_passes_through_the_switches():
    options = {name: each.default for name, each in inspect.signature(logitless.patch).parameters.items()}
    del options["model"]
    model = tiny.model()
    switch_on(model, {}, options=check_options(options | {"graphs": True, "memory": "2GiB"}))
    switch_on(model, {})  # As Trainer does when training starts.
    found = state_of(model).options
    assert (found.graphs, found.memory, found.guards) == (True, 2 * 2**30, True)


@pytest.mark.parametrize("rms_norm", [False, True])
def test_gated_norms_are_noted_as_stock_only_without_rms_norm(rms_norm):
    notes = switch_on(tiny.model(), {"rms_norm_gated": True, "rms_norm": rms_norm}).notes
    assert notes == ([] if rms_norm else ["rms_norm_gated stays stock, as it follows rms_norm"])


@pytest.mark.parametrize(("options", "message"), [({"grafs": True}, "no option grafs: True"), (True, "not True")])
def test_a_bad_option_is_named(options, message):
    with pytest.raises(TypeError, match=message):
        check_options(options)
