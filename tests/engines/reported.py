"""Four failures that users of another fused loss reported, as set-ups that run on CPU ranks or on a GPU."""

import dataclasses

import pytest

from tests.engines import cases, launch
from tests.engines.loops import FSDP1
from tests.engines.trainers import Trainer
from tests.engines.zero import Ulysses


def untied_head_under_zero3(device):
    loop = Trainer("Trainer, ZeRO-3, bf16", engine="zero3", precision="bf16", prefetch=True, device=device)
    return loop, dataclasses.replace(cases.UNTIED, name="untied Qwen2 under zero.Init", family="qwen2")


def autocast_over_fp32_weights(device):
    return Trainer("Trainer, DDP, bf16", precision="bf16", device=device), cases.UNTIED


def saved_head_under_fsdp(device, use_orig_params):
    name = f"FSDP1, CPU offload{'' if use_orig_params else ', flat parameters'}"
    return FSDP1(name, use_orig_params=use_orig_params, offload=True, device=device), cases.SAVED_PACKED


def evaluation_under_ulysses(device):
    return Ulysses("Ulysses over ZeRO-3", device=device), cases.UNTIED


def assert_fails(folder, loop, case, variant, words):
    """The set-up has teeth: it fails, with these words, for a loss that has the faulty habit."""
    with pytest.raises(launch.RankFailedError, match=words):
        launch.run([(loop, case, variant)], folder / "faulty")
