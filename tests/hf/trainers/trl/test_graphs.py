"""TRL's real trainers match their stock runs with a replayed decoder, here on the CPU's stand-in for graphs."""

import pytest

import logitless
from logitless.hf.backbone.graphs import buckets, replay
from tests.hf.backbone import batches  # noqa: F401  It skips this module where nothing is unpadded.
from tests.hf.backbone.graphs.stand_in import CpuPool
from tests.hf.trainers.trl import trl_runs as runs
from tests.hf.trainers.trl.trl_runs import lora


@pytest.mark.parametrize(("kind", "extras"), [("SFT", dict), ("DPO", lora), ("GRPO", dict)])
def test_trains_as_stock(kind, extras, monkeypatch):
    monkeypatch.setattr(buckets, "STEP", 64)
    monkeypatch.setattr(replay, "Pool", CpuPool)
    settings = {"gradient_checkpointing": True, "max_steps": 3}
    want = runs.run(kind, runs.saved_model(num_hidden_layers=1), settings, **extras())
    report = logitless.patch(model := runs.saved_model(num_hidden_layers=1), graphs=True)
    runs.assert_same(runs.run(kind, model, settings, **extras()), want)
    assert report.replayed_calls >= 6, report.eager_calls
