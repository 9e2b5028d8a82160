"""A head split by vocabulary over three real ranks."""

import datetime

import torch
import torch.distributed as dist
import torch.multiprocessing

from logitless.kernels import hardware
from logitless.ops.head.dispatch import project
from logitless.ops.head.labels import Targets
from logitless.ops.head.log_probs import score
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head, Shard
from tests.ops import reference
from tests.ops.head.scores import DIFFERENTIABLE, OUTPUTS, chosen_ids, combined, plain
from tests.ops.setups import DEVICE, ONE_EACH, TORCH

EDGES = (0, 70, 140, 150)


def compare(setup, rank, width, ignored):
    """With a width of 140 the last rank holds no column."""
    hidden, weight, target, bias = setup.inputs(bias=True, ignored=ignored)
    target, rows = target.clamp(max=width - 1), slice(EDGES[rank], EDGES[rank + 1])
    local = [hidden, setup.leaf(weight[rows]), setup.leaf(bias[rows])]
    head = Head(*local, scale=0.9, width=width, shard=Shard(dist.group.WORLD, rows.start, 150))
    exact = [reference.exact(x) for x in (hidden, weight, bias)]
    whole = exact[0], exact[1][:width], target, exact[2][:width]

    def assert_same(got, want):
        expected = torch.autograd.grad(want, exact, retain_graph=True)
        found = torch.autograd.grad(got, local)
        for at, (a, b) in enumerate(zip(found, expected, strict=True)):
            # Against the whole gradient's size: a shard with no target has next to none.
            difference = (a - (b[rows] if at else b)).norm()
            assert difference <= reference.GRADIENT_ERROR[setup.dtype] * b.norm(), (str(setup), width, at)

    options = {"label_smoothing": 0.1, "z_loss": 0.01, "class_weight": torch.linspace(1, 2, width, device=DEVICE)}
    loss = project(head, Targets(target), LossOptions(**options)).value
    want = reference.linear_cross_entropy(*whole, logit_scale=0.9, **options)
    assert reference.error(loss, want) <= reference.LOSS_ERROR[setup.dtype]
    assert_same(loss, want)

    ids, used = chosen_ids(target, 4, seed=1).clamp(max=width - 1), (*DIFFERENTIABLE, "score_log_probs")
    got, want = (
        vars(score(head, Targets(target), OUTPUTS, score_ids=ids)[0]),
        plain(*whole, score_ids=ids, logit_scale=0.9),
    )
    assert all(reference.error(got[name], want[name]) <= reference.LOSS_ERROR[setup.dtype] for name in want)
    assert_same(combined(got, used), combined(want, used))


def rank_main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=300), len(EDGES) - 1, rank)
    for setup in (*ONE_EACH, TORCH[3]):
        if setup.route != "hopper" or DEVICE.type == "cpu" or hardware.is_hopper(DEVICE):
            with setup.active():
                for width, ignored in ((150, 0.25), (140, 0), (150, 1)):
                    compare(setup, rank, width, ignored)
    dist.barrier()
    (store.parent / f"{rank}.done").touch()


def test_three_ranks_give_the_whole_heads_results(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=3)
    assert len(list(tmp_path.glob("*.done"))) == 3
