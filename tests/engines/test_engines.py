"""Patched against stock under each real engine, on CPU ranks over gloo."""

import dataclasses

import pytest

from tests.engines import cases, launch
from tests.engines.cases import (
    ACCUMULATED,
    BIAS,
    LATE,
    LORA,
    LORA_ON_HEAD,
    LORA_ON_HEAD_LATE,
    PROMPT,
    SAVED,
    SMOOTHED,
    SOFT_CAP,
    TIED,
    TOKENS,
    UNEVEN,
    UNTIED,
)
from tests.engines.loops import DDP, FSDP1, FSDP2
from tests.engines.tensor_parallel import TensorParallel, TensorParallelInFSDP2, TransformersPlan, WholeHead
from tests.engines.trainers import Trainer
from tests.engines.zero import Ulysses, ZeRO, ZeROOnOneBatch

ADAPTERS = [LORA, LORA_ON_HEAD, SAVED]
MATRIX = [
    (DDP("DDP"), [UNTIED, TIED, UNEVEN, LATE, *ADAPTERS, TOKENS, PROMPT]),
    (FSDP1("FSDP1, head in the root"), [UNTIED, TIED, LATE, *ADAPTERS, TOKENS]),
    (FSDP1("FSDP1, flat parameters", use_orig_params=False), [UNTIED, TIED, *ADAPTERS]),
    (FSDP1("FSDP1, head alone", head_alone=True), [UNTIED, BIAS, SOFT_CAP, UNEVEN, LATE, LORA_ON_HEAD_LATE, SAVED]),
    (FSDP1("FSDP1, head alone, flat parameters", head_alone=True, use_orig_params=False), [UNTIED, LATE]),
    (FSDP1("FSDP1, head alone, bf16", head_alone=True, precision="bf16"), [UNTIED, SOFT_CAP]),
    (FSDP2("FSDP2, head in the root"), [UNTIED, TIED, LATE, *ADAPTERS, TOKENS]),
    (FSDP2("FSDP2, head alone", head="alone"), [UNTIED, BIAS, SOFT_CAP, UNEVEN, LORA_ON_HEAD_LATE, SAVED]),
    (FSDP2("FSDP2, head with the norm", head="norm"), [UNTIED, ACCUMULATED, LORA_ON_HEAD]),
    (FSDP2("FSDP2, head alone, bf16", head="alone", precision="bf16"), [UNTIED, SOFT_CAP]),
    (FSDP2("FSDP2, head alone, 3 ranks", head="alone", ranks=3), [UNEVEN]),
    (ZeRO("ZeRO-1", stage=1), [UNTIED, TIED]),
    (ZeRO("ZeRO-2", stage=2), [UNTIED, TIED, UNEVEN, LORA_ON_HEAD]),
    (ZeRO("ZeRO-2, fp16 loss scaling", stage=2, precision="fp16"), [UNTIED]),
    (ZeRO("ZeRO-2, optimizer offload", stage=2, offload=True), [UNTIED]),
    (ZeRO("ZeRO-3"), [UNTIED, TIED, BIAS, SOFT_CAP, UNEVEN, LATE, *ADAPTERS, LORA_ON_HEAD_LATE, TOKENS]),
    (ZeRO("ZeRO-3, prefetching", prefetch=True), [UNTIED, TIED, LORA_ON_HEAD]),
    (ZeRO("ZeRO-3, zero.Init, bf16", init=True, precision="bf16"), [UNTIED, TIED, *ADAPTERS]),
    (ZeRO("ZeRO-3, fp16 loss scaling", precision="fp16"), [UNTIED, SOFT_CAP]),
    (ZeRO("ZeRO-3, optimizer and parameter offload", offload=True), [UNTIED]),
    (ZeRO("ZeRO-3, 3 ranks", ranks=3), [UNEVEN]),
    (Ulysses("Ulysses over ZeRO-3"), [TIED, LORA_ON_HEAD]),
    (TensorParallel("Tensor parallel head"), [UNTIED, BIAS, SOFT_CAP, UNEVEN, LATE, LORA_ON_HEAD]),
    (TensorParallel("Tensor parallel head, 3 ranks", ranks=3), [BIAS]),
    (TensorParallelInFSDP2("Tensor parallel head in FSDP2, 2 x 2 ranks", head="alone"), [UNTIED, UNEVEN, LORA_ON_HEAD]),
    (TransformersPlan("transformers' tensor parallel plan"), [UNTIED]),
    (Trainer("Trainer, DDP"), [UNTIED, SMOOTHED, LATE, LORA_ON_HEAD]),
    (Trainer("Trainer, FSDP1", engine="fsdp1"), [UNTIED, SMOOTHED, SAVED]),
    (Trainer("Trainer, FSDP2", engine="fsdp2"), [UNTIED, TIED, LORA_ON_HEAD]),
    (Trainer("Trainer, FSDP1, bf16", engine="fsdp1", precision="bf16"), [UNTIED, SMOOTHED]),
    (Trainer("Trainer, FSDP2, bf16", engine="fsdp2", precision="bf16"), [UNTIED]),
    (Trainer("Trainer, ZeRO-2", engine="zero2"), [UNTIED]),
    (Trainer("Trainer, ZeRO-2, bf16", engine="zero2", precision="bf16"), [UNTIED]),
    (Trainer("Trainer, ZeRO-3", engine="zero3"), [UNTIED, TIED, SMOOTHED, LATE, SAVED]),
]


@pytest.mark.parametrize(
    ("loop", "case"),
    [pytest.param(loop, case, id=f"{loop.name}: {case.name}") for loop, some in MATRIX for case in some],
)
def test_trains_as_stock(request, loop, case):
    launch.check_in_one_launch(request, loop, case)


def test_a_split_head_equals_a_whole_one(request):
    name, settings = "Tensor parallel head, bf16", {"precision": "bf16", "autocast": True}
    launch.check(request, TensorParallel(name, **settings), SOFT_CAP, reference=WholeHead(name, **settings))


@pytest.mark.parametrize("case", [ACCUMULATED, cases.ACCUMULATED_TIED], ids=lambda case: case.name)
@pytest.mark.parametrize("stage", [2, 3])
def test_micro_batches_equal_one_large_batch(request, tmp_path, stage, case):
    loop = ZeROOnOneBatch(f"ZeRO-{stage}", stage=stage)
    launch.label(request, loop.name, f"{case.name}, against one large batch", "cpu")
    large = dataclasses.replace(loop, together=True), dataclasses.replace(case, micro_batches=1), "stock"
    want, got = launch.run([large, (loop, case, "patched")], tmp_path)
    launch.assert_fused(got, "torch")
    for result in got:
        result["losses"] = [sum(result["losses"][:4]) / 4, sum(result["losses"][4:]) / 4]
    launch.assert_same_training(got, want, "fp32")
