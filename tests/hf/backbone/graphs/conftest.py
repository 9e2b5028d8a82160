import pytest
import torch

from logitless.hf.backbone.graphs import buckets, replay
from tests.hf.backbone.graphs.stand_in import CpuPool


@pytest.fixture(autouse=True)
def small_buckets_on_any_device(monkeypatch):
    monkeypatch.setattr(buckets, "STEP", 16)
    if not torch.cuda.is_available():
        monkeypatch.setattr(replay, "Pool", CpuPool)
