"""Patched against stock with the Triton kernels, on two gloo ranks that share one card."""

import importlib.util

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from logitless.ops.head.routes import choose_route
from tests.engines import cases, launch, placement, reported
from tests.engines.loops import DTYPES, FSDP2
from tests.engines.tensor_parallel import TensorParallel, WholeHead
from tests.engines.trainers import Trainer
from tests.engines.zero import ZeRO
from tests.hf import tiny

pytestmark = pytest.mark.gpu


def triton_route(precision, lora=False):
    name = choose_route("cuda", DTYPES[precision], 32, lora=lora).name
    assert name != "torch"
    return name


def trainer(name, engine, precision):
    suffix = "" if precision == "fp32" else f", {precision}"
    return Trainer(f"Trainer, {name}{suffix}", engine=engine, precision=precision, device="cuda")


SETUPS = [
    *(
        (trainer(name, engine, precision), case)
        for name, engine in [("FSDP1", "fsdp1"), ("FSDP2", "fsdp2"), ("ZeRO-2", "zero2"), ("ZeRO-3", "zero3")]
        for precision, case in [("fp32", cases.UNTIED), ("bf16", cases.SOFT_CAP)]
    ),
    reported.untied_head_under_zero3("cuda"),
    reported.autocast_over_fp32_weights("cuda"),
    reported.saved_head_under_fsdp("cuda", use_orig_params=False),
    reported.saved_head_under_fsdp("cuda", use_orig_params=True),
    (FSDP2("FSDP2, head alone, CPU offload", head="alone", offload=True, device="cuda"), cases.UNEVEN),
    (ZeRO("ZeRO-2, optimizer offload", stage=2, offload=True, device="cuda"), cases.UNTIED),
    (ZeRO("ZeRO-3, optimizer and parameter offload", offload=True, device="cuda"), cases.UNTIED),
    (ZeRO("ZeRO-3, fp16 loss scaling", precision="fp16", device="cuda"), cases.UNTIED),
    (ZeRO("ZeRO-3, zero.Init, bf16", init=True, precision="bf16", device="cuda"), cases.LORA_ON_HEAD),
]


@pytest.mark.parametrize(("loop", "case"), SETUPS, ids=[f"{loop.name}: {case.name}" for loop, case in SETUPS])
def test_trains_as_stock(request, loop, case):
    if "ZeRO" in loop.name and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    launch.check(request, loop, case, triton_route(loop.precision, lora=case is cases.LORA_ON_HEAD))


@pytest.mark.parametrize(("precision", "case"), [("fp32", cases.BIAS), ("bf16", cases.SOFT_CAP)], ids=["fp32", "bf16"])
def test_a_tensor_parallel_head(request, precision, case):
    """The reference is not split: DTensor's gathering of the logits needs NCCL on a GPU."""
    name = "Tensor parallel head" if precision == "fp32" else "Tensor parallel head, bf16"
    settings = {"precision": precision, "device": "cuda", "autocast": precision == "bf16"}
    launch.check(request, TensorParallel(name, **settings), case, triton_route(precision), WholeHead(name, **settings))


@pytest.mark.parametrize("patch_first", [True, False])
def test_an_offloaded_head(request, tmp_path, patch_first):
    launch.label(request, "device_map, head offloaded", f"patched {'before' if patch_first else 'after'} it", "cuda")
    placement.check_offloaded_head(tmp_path, "cuda", patch_first, triton_route("fp32"))


@pytest.mark.parametrize("case", [cases.LORA, cases.LORA_ON_HEAD, cases.SAVED], ids=["lora", "on head", "saved"])
def test_a_4_bit_base(request, tmp_path, case):
    pytest.importorskip("bitsandbytes")
    launch.label(request, "bitsandbytes 4-bit base", case.name.partition(",")[0], "cuda")
    placement.check_four_bit(tmp_path, "cuda", case, triton_route("bf16", lora=case is cases.LORA_ON_HEAD))


def test_a_head_on_another_device_than_the_labels(request):
    launch.label(request, "device_map, head on another device", "soft-cap", "cuda")
    *models, report = tiny.twins("gemma2", final_logit_softcapping=2.0)
    for model in models:
        model.model.cuda()
        add_hook_to_module(model.lm_head, AlignDevicesHook(execution_device="cpu"))
    for seed in range(2):
        tiny.assert_same_step(*models, tiny.batch(seed, device="cuda"), tolerance=1e-4)
    assert (report.fused_calls, report.route) == (2, "torch")


def test_data_parallel_replicas(request):
    launch.label(request, "nn.DataParallel, two replicas on one card", "untied", "cuda")
    *models, report = tiny.twins()
    gradients = []
    for model in models:
        output = torch.nn.DataParallel(model.cuda(), device_ids=[0, 0])(**tiny.batch(device="cuda"))
        output.loss.mean().backward()
        gradients.append({name: each.grad for name, each in model.named_parameters()})
    assert tiny.is_fused(output) and report.fused_calls == 2
    assert tiny.largest_error(*gradients)[0] < 1e-4
