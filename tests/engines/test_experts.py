"""Fused experts under each engine, with ranks whose tokens go to different experts."""

import contextlib
import importlib
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from logitless.hf.layers.experts.loading import quantize_experts
from tests.engines import launch
from tests.engines.cases import Case
from tests.engines.loops import DDP, FSDP1, FSDP2
from tests.engines.zero import ZeRO
from tests.hf.layers import experts_models as models
from tests.ops import setups

pytestmark = models.needs_stacked_experts
# Now, since a class that is first imported under zero.Init loses the decorators of its __init__.
importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
_UNTIL_EXIT = contextlib.ExitStack()


def to_own_experts(router, inputs, output):
    """The first rank sends every token to experts 0 and 1, and the second to 2 and 1. Nobody chooses 3."""
    *rest, chosen = output
    return *rest, torch.tensor([2 * dist.get_rank(), 1]).expand_as(chosen).contiguous()


@dataclass(frozen=True)
class Routed(Case):
    def adapt(self, model):
        _UNTIL_EXIT.enter_context(setups.GENERAL[0].active())  # It is the kernels' node that saves sharded weights.
        for layer in model.model.layers:
            (layer.mlp.router if self.family == "gpt_oss" else layer.mlp.gate).register_forward_hook(to_own_experts)
        return super().adapt(model)


def routed(name, family="qwen3_moe", **options):
    return Routed(
        name, family, {**models.FAMILIES[family], "num_hidden_layers": 1, "num_experts_per_tok": 2}, **options
    )


class WithFourBits(DDP):
    def fill(self, model):
        super().fill(model)
        quantize_experts(model)


FULL = routed("experts, routed apart")
BIASED = routed("biased experts, routed apart, checkpointing", "gpt_oss", checkpointing=True)
LORA = routed("LoRA on experts, routed apart", lora={"target_parameters": models.TARGETS})
# Under FSDP1, PEFT's own `target_parameters` fails.
MATRIX = [
    (DDP("DDP"), [FULL, LORA]),
    (WithFourBits("DDP, 4-bit experts"), [LORA]),
    (FSDP1("FSDP1, head in the root"), [FULL, BIASED]),
    (FSDP1("FSDP1, flat parameters", use_orig_params=False), [FULL]),
    (FSDP2("FSDP2, head in the root"), [FULL, BIASED, LORA]),
    (ZeRO("ZeRO-3"), [FULL, BIASED, LORA]),
    (ZeRO("ZeRO-3, zero.Init, bf16", init=True, precision="bf16"), [FULL, LORA]),
]


@pytest.mark.parametrize(
    ("loop", "case"),
    [pytest.param(loop, case, id=f"{loop.name}: {case.name}") for loop, some in MATRIX for case in some],
)
def test_trains_as_stock(request, loop, case):
    launch.label(request, loop.name, case.name, loop.device)
    want, got = launch.stock_and_patched(request)
    launch.assert_same_training(got, want, loop.precision)
    for rank in got:
        assert rank["layer_calls"]["experts"] == 2 + 2 * case.checkpointing and rank["layer_route"] == "triton"
        assert not [each for each in rank["layer_fallbacks"] if each.startswith("experts")]
