"""Unpadded training under each engine, with ranks that compute different numbers of tokens or step aside."""

from dataclasses import dataclass

import pytest
import torch

from tests.engines import launch
from tests.engines.cases import Case
from tests.engines.loops import DDP, FSDP1, FSDP2
from tests.engines.zero import ZeRO
from tests.hf.backbone.batches import SHARED_COMPUTED, padded


@dataclass(frozen=True)
class Ragged(Case):
    reentrant: bool = False

    def adapt(self, model):
        model.gradient_checkpointing_enable({"use_reentrant": self.reentrant})
        return super().adapt(model)

    def batch(self, seed, *, empty=False):
        """In the first step only one rank has anything to skip. In the second the other has no real token."""
        rows = [(), ("abcdef", "ghijkl"), ("abcde", "fg..."), ("....", "....")][seed % 4]
        return {**padded(*rows), "num_items_in_batch": torch.tensor(20)}


FULL = Ragged("unpadded, checkpointing")
LORA = Ragged("unpadded, LoRA, reentrant checkpointing", lora={}, reentrant=True)


@pytest.mark.parametrize(
    "loop",
    [
        DDP("DDP"),
        FSDP1("FSDP1, head in the root"),
        FSDP1("FSDP1, flat parameters", use_orig_params=False),
        FSDP2("FSDP2, head alone", head="alone"),
        ZeRO("ZeRO-3, prefetching", prefetch=True),
    ],
    ids=lambda loop: loop.name,
)
def test_trains_as_stock(request, tmp_path, loop):
    launch.label(request, loop.name, "unpadded, uneven ranks", loop.device)
    results = launch.run([(loop, case, variant) for case in (FULL, LORA) for variant in ("stock", "patched")], tmp_path)
    for want, got in zip(results[::2], results[1::2], strict=True):
        launch.assert_same_training(got, want, loop.precision)
        launch.assert_fused(got, "torch")
        assert [rank["padded_calls"] for rank in got] == [{}, {}]
        assert [rank["tokens_computed"] for rank in got] == [SHARED_COMPUTED + 7, 12 + 1]
