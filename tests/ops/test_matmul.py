"""Devices without a 16-bit matmul into fp32, or without float64."""

import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from logitless.kernels import hardware
from logitless.liger import LigerFusedLinearCrossEntropyLoss
from logitless.ops import matmul
from tests.ops import reference
from tests.ops.memory import peak_bytes
from tests.ops.setups import DEVICE, TORCH


class Watch(TorchDispatchMode):
    """Records each matmul's multiply-adds and each result's dtype."""

    def __init__(self):
        super().__init__()
        self.matmuls, self.dtypes = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.matmuls.append(args[1].numel() * args[2].shape[1])
        result = func(*args, **(kwargs or {}))
        self.dtypes.add(getattr(result, "dtype", None))
        return result


def operands(sizes, dtype, device):
    (rows, inner, columns), options = sizes, {"device": device, "dtype": torch.bfloat16}
    out = torch.ones(rows, columns, device=device, dtype=dtype)
    return out, torch.randn(rows, inner, **options), torch.randn(inner, columns, **options)


@pytest.mark.parametrize("sizes", [*itertools.permutations((1024, 896, 151936))], ids=str)
def test_a_real_heads_chunk_takes_a_few_large_matmuls(sizes):
    with Watch() as watch:
        matmul.multiply(*operands(sizes, torch.float32, "meta"))
    assert len(watch.matmuls) <= 16 and sum(watch.matmuls) == math.prod(sizes)


@pytest.mark.parametrize("sizes", [*itertools.permutations((37, 601, 2051)), (700, 701, 702), (5, 0, 7)], ids=str)
@pytest.mark.parametrize(("dtype", "add"), [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)])
def test_slabs_round_once_and_take_what_the_plan_counts(sizes, dtype, add):
    torch.manual_seed(0)
    out, left, right = operands(sizes, dtype, DEVICE)
    matmul._multiply_in_slabs(out, left, right, add, 0.5)
    assert reference.error(out, add + 0.5 * left.double() @ right.double()) <= (2e-3 if out.itemsize == 2 else 1e-6)
    if all(sizes):
        assert peak_bytes(lambda: matmul._multiply_in_slabs(out, left, right, add, 0.5)) <= matmul.slab_bytes(*sizes)


def test_apples_gpus_are_given_no_float64(monkeypatch):
    hidden, weight, target, _ = TORCH[1].inputs()
    liger = LigerFusedLinearCrossEntropyLoss(torch.linspace(1, 2, 150, device=DEVICE), lse_square_scale=0.1)

    def loss(hidden, weight):
        ids = target.clamp(min=0)[:, None].repeat(1, 3)
        scores = logitless.linear_log_probs(hidden, weight, target, score_ids=ids)
        return scores.score_log_probs.sum() + liger(weight, hidden, target)

    with TORCH[1].active():
        want, widest = reference.evaluate(loss, [hidden, weight]), hardware.widest_float(torch.device("mps"))
        monkeypatch.setattr(hardware, "widest_float", lambda _: widest)
        with Watch() as watch:
            got = reference.evaluate(loss, [hidden, weight])
    assert torch.float64 not in watch.dtypes
    reference.assert_matches(got, want, torch.float32)
