import sys
from types import SimpleNamespace

import pytest

from logitless.hf.state import state_of
from logitless.integrations import llama_factory
from tests.hf import tiny
from tests.hf.models import with_lora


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
