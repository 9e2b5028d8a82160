"""The FP8 backward matmuls at sizes that only a GPU can run. There tests/ops runs the real kernels too."""

import pytest
import torch

from logitless.ops.head import passes, routes
from tests.ops import reference
from tests.ops.head.fp8_calls import check, in_fp8
from tests.ops.memory import MIB, peak_bytes
from tests.ops.setups import HOPPER, watched_plans

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(routes, "FP8_LEAST", (0, 0, 0))
    with HOPPER.active():
        yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("spread", [0.1, 6.0])
def test_a_real_shape_is_right_and_repeatable(spread):
    tensors = HOPPER.inputs(3000, 768, 50257, spread=spread)
    tensors[2][::3] = 11  # As in real text, one token is the target of many rows.
    first = check(tensors)
    for _ in range(3):
        assert all(map(torch.equal, first, reference.evaluate(in_fp8, tensors)))


def test_several_chunks_keep_to_the_scratch(monkeypatch):
    monkeypatch.setattr(passes, "FP8_SCRATCH", 320 * MIB)
    tensors = hidden, weight, *_ = HOPPER.inputs(8192, 1024, 65536, ignored=0)
    with watched_plans() as ran:
        check(tensors)
    assert ran[0][1].rows < 8192
    assert peak_bytes(lambda: reference.evaluate(in_fp8, tensors)) - hidden.nbytes - weight.nbytes <= 320 * MIB
