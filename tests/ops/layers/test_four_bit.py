"""The decoded weight is bitsandbytes' own."""

import pytest
import torch

from logitless.kernels.layers.types import Blocks
from logitless.ops.layers.four_bit import FourBit
from tests.ops import setups
from tests.ops.layers.cases import normal


@pytest.fixture(params=setups.GENERAL, ids=str)
def setup(request):
    with request.param.active() as active:
        yield active


@pytest.mark.parametrize(
    ("kind", "nested", "size", "storage"),
    [
        ("nf4", True, 64, torch.uint8),
        ("nf4", False, 32, torch.bfloat16),
        ("fp4", True, 128, torch.float32),
        ("fp4", False, 1024, torch.uint8),
    ],
    ids=str,
)
def test_bits(setup, kind, nested, size, storage):
    """Blocks straddle the rows and the last one is short. Rows range over many sizes, and some are zeros."""
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = normal(137, 264) * torch.logspace(-3, 1, 137)[:, None]
    weight[40:50] = 0
    codes, state = functional.quantize_4bit(
        weight.to(setups.DEVICE, setup.dtype),
        blocksize=size,
        compress_statistics=nested,
        quant_type=kind,
        quant_storage=storage,
    )
    blocks = Blocks(codes, state.code, state.absmax, size)
    if nested:
        blocks = blocks._replace(nested=(state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize))
    got = FourBit(blocks, state.shape, None, state.dtype).decode(setup.dtype)
    assert torch.equal(got, functional.dequantize_4bit(codes, state))
    assert (got.cpu() - weight).norm() < 0.3 * weight.norm()
