import pytest
import torch

from logitless.hf.backbone.graphs import buckets, replay
from tests.hf.backbone.graphs.stand_in import CpuPool, as_on_a_gpu
from tests.ops import setups


@pytest.fixture(autouse=True)
def small_buckets_on_any_device(monkeypatch):
    monkeypatch.setattr(buckets, "STEP", 16)
    if not torch.cuda.is_available():
        monkeypatch.setattr(replay, "Pool", CpuPool)


@pytest.fixture
def kernels(monkeypatch):
    """The layers launch Triton kernels, and graphs hold those."""
    with setups.GENERAL[0].active():
        from triton.runtime.interpreter import GridExecutor

        monkeypatch.setattr(GridExecutor, "__call__", as_on_a_gpu(GridExecutor.__call__))
        yield
