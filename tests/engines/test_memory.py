"""Training under a memory budget, with ranks whose lengths give them different plans."""

import functools
from dataclasses import dataclass

import pytest
import torch.distributed as dist

import logitless
from logitless.ops.layers import tiled_mlp
from tests.engines import launch, rank
from tests.engines.cases import Case
from tests.engines.loops import DDP, FSDP1, FSDP2
from tests.engines.zero import ZeRO
from tests.hf import tiny
from tests.hf.backbone.memory import stand_in
from tests.hf.backbone.memory.stand_in import O


@dataclass(frozen=True)
class Budgeted(Case):
    """The first rank's long rows take the leanest plan, with tiles. The other's short ones would fit as they are."""

    def adapt(self, model):
        stand_in.install(patcher := pytest.MonkeyPatch())  # In a rank's own process.
        if dist.get_rank() == 0:
            stand_in.force(patcher, O, O, tiling=1)
        rank.PATCHES["patched"] = lambda model: logitless.patch(model, memory="1GiB")
        return super().adapt(model)

    def batch(self, seed, *, empty=False):
        return tiny.batch(seed, length=9 if dist.get_rank() else 37)


@pytest.mark.parametrize(
    "loop",
    [DDP("DDP"), FSDP1("FSDP1, flat parameters", use_orig_params=False), FSDP2("FSDP2, head alone", head="alone")],
    ids=lambda loop: loop.name,
)
def test_trains_as_stock(request, tmp_path, loop):
    launch.label(request, loop.name, "a memory budget, uneven ranks", loop.device)
    want, got = launch.run([(loop, Budgeted("memory"), variant) for variant in ("stock", "patched")], tmp_path)
    launch.assert_same_training(got, want, loop.precision)
    launch.assert_fused(got, "torch")
    counts = [
        [each["memory"][name] for name in ("layers_recomputed", "layers_offloaded", "tiled_calls")] for each in got
    ]
    # With room to spare, a rank under DDP recomputes only the one layer that its first call measures.
    assert counts == [[4, 4, 2], [1 if isinstance(loop, DDP) else 4, 0, 0]]


@dataclass(frozen=True)
class Tiled(Budgeted):
    """The ranks' lengths ask for different numbers of tiles."""

    def adapt(self, model):
        tiled_mlp.TILE_TOKENS = 32
        rank.PATCHES["patched"] = _tile
        return model


def _tile(model):
    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(tiled_mlp.tiled_mlp, layer.mlp.forward)
    return logitless.patch(model, layers=["rms_norm"])


def test_ranks_agree_on_their_tiles_under_zero_3(tmp_path):
    want, got = launch.run([(ZeRO("ZeRO-3"), Tiled("tiles"), variant) for variant in ("stock", "patched")], tmp_path)
    launch.assert_same_training(got, want, "fp32")
