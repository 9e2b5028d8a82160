import pytest

from logitless.hf.backbone.graphs import buckets, replay
from tests.hf.backbone.graphs.stand_in import CpuPool
from tests.hf.backbone.graphs.steps import DEVICE


@pytest.fixture(autouse=True)
def small_buckets_on_any_device(monkeypatch):
    monkeypatch.setattr(buckets, "STEP", 16)
    if DEVICE == "cpu":
        monkeypatch.setattr(replay, "Pool", CpuPool)
