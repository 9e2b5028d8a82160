"""TRL's real trainers match their stock runs and compute fewer tokens, with nothing but the patch added."""

import peft
import pytest

import logitless
from tests.hf.backbone import batches  # noqa: F401  It skips this module where nothing is unpadded.
from tests.hf.trainers.trl import trl_runs as runs


def lora():
    return {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)}


@pytest.mark.parametrize(
    ("kind", "settings", "extras", "most"),
    [
        ("SFT", {}, dict, 0.95),
        ("SFT", {"packing": True, "max_length": 32}, dict, 1.0),
        ("DPO", {}, dict, 0.75),
        ("DPO", {"gradient_checkpointing": True}, lora, 0.75),
        ("GRPO", {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_generations": 4}, dict, 0.75),
    ],
    ids=["SFT", "SFT, packed", "DPO", "DPO, LoRA and checkpointing", "GRPO"],
)
def test_trains_as_stock_on_fewer_tokens(kind, settings, extras, most):
    want = runs.run(kind, runs.saved_model(use_cache=True), settings, **extras())
    model = runs.saved_model(use_cache=True)
    report = logitless.patch(model)
    got = runs.run(kind, model, settings, **extras())
    runs.assert_took_over(got, want)
    runs.assert_same(got, want)
    assert report.padded_calls == {} and report.unpadded_calls > 0
    assert report.tokens_computed < most * report.tokens_given
