"""The losses over a vocabulary that is split between two real ranks."""

import datetime

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from logitless import liger
from tests.liger import cases


def assert_same(got, want, parts, wholes, cuts):
    upstream = torch.linspace(0.5, 1, want.numel()).view(want.shape)
    torch.testing.assert_close(got, want.float())
    pairs = zip(
        torch.autograd.grad(got, parts, upstream), torch.autograd.grad(want, wholes, upstream), cuts, strict=True
    )
    for found, expected, cut in pairs:
        torch.testing.assert_close(found, expected[cut].float())


def compare(rank, store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    x, exact, group = cases.inputs(), cases.inputs(torch.float64), dist.group.WORLD
    own = slice(rank * cases.VOCAB // 2, (rank + 1) * cases.VOCAB // 2)
    for smoothing in (0.0, 0.2):
        logits = x.logits[..., own]
        got = liger.LigerVocabParallelCrossEntropy(label_smoothing=smoothing)(logits, x.target, group)
        want = F.cross_entropy(exact.logits.mT, x.target, reduction="none", label_smoothing=smoothing)
        assert_same(got, want, [logits], [exact.logits], [(..., own)])
    with pytest.raises(ValueError, match="would give each rank another loss"):
        liger.LigerVocabParallelCrossEntropy(-100, 0.1, label_smoothing_mode="partition")(logits, x.target, group)

    weight, logits = x.weight[own], exact.hidden @ exact.weight.T / 0.7
    got = liger.liger_fused_linear_scaled_cross_entropy_tp(x.hidden, weight, x.target, group, 0.7, return_entropy=True)
    entropy = torch.distributions.Categorical(logits=logits).entropy() * x.mask
    want = torch.stack([F.cross_entropy(logits.mT, x.target, reduction="none"), entropy])
    assert_same(torch.stack(got), want, [x.hidden, weight], [exact.hidden, exact.weight], [..., own])
    dist.destroy_process_group()


def test_two_ranks_give_the_whole_vocabularys_losses_and_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare, (tmp_path / "store",), 2)
