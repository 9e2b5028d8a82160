import pytest

from logitless.ops.layers.lora import add_lora
from tests.ops.layers.cases import check, normal


@pytest.mark.parametrize("rank", [1, 16, 40])
def test_add_lora(setup, rank):
    tensors = [normal(3, 11, 130), normal(3, 11, rank, seed=1), normal(rank, 130, seed=2, size=rank**-0.5)]
    ours, eager = (
        lambda base, *factors: add_lora(lambda: base, *factors, 0.3),
        lambda base, down, up: base + down @ up * 0.3,
    )
    check(setup, ours, eager, *map(setup.leaf, tensors))
