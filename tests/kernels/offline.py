"""Runs the real launchers with no GPU: each launch compiles for the target and is recorded.

Run as a program, because the test process has Triton's interpreter switched on.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import logitless
from logitless.kernels import hardware
from logitless.ops.backend import force_route
from logitless.ops.head import routes
from logitless.ops.head.checks import NAMED_OUTPUTS
from logitless.ops.head.dispatch import project
from logitless.ops.head.distance import Distance, distance
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head
from tests.kernels.layer_calls import call_fp8_layers, call_layers

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentDevice:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def record_launches(name):
    """Returns the dict that collects each distinct compiled kernel."""
    kernels, launch = {}, JITFunction.run

    def compile_instead(function, *args, **kwargs):
        assert "enable_fp_fusion" in kwargs, f"{function.__name__} leaves fusion to Triton's default"
        kernel = launch(function, *args, **{**kwargs, "warmup": True})
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_instead
    triton.runtime.driver.set_active(AbsentDevice(TARGETS[name]))
    hardware.is_amd = lambda: name.startswith("gfx")
    hardware.is_hopper = lambda device: name == "sm_90"
    hardware.has_tensor_core_dot = lambda device: name != "sm_75"
    return kernels


def resources(kernel):
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        registers, spilled = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        text, registers, spilled = kernel.asm["amdgcn"], r"\.vgpr_count:\s+(\d+)", r"\.vgpr_spill_count:\s+(\d+)"
    return {
        "name": kernel.name,
        "threads": kernel.metadata.num_warps * kernel.metadata.target.warp_size,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(registers, text)[1]),
        "spilled": int(re.search(spilled, text)[1]),
        "wgmma": "wgmma" in kernel.asm.get("ptx", ""),
    }


def call_head(route, dtype, tokens, rich):
    """A forward and a recomputing backward pass, bare or with every option. The results are garbage."""
    vocab = 8200 if rich else 8192
    hidden, weight, bias = (
        torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in ((tokens, 64), (vocab, 64), vocab)
    )
    targets = Targets(torch.zeros(tokens, dtype=torch.long))
    with force_route(route):
        if not rich:
            loss = project(Head(hidden, weight), targets, LossOptions()).value
            loss.backward(retain_graph=True)
            loss.backward()
            with torch.no_grad():
                project(Head(hidden, weight), targets, LossOptions())
            return
        options = LossOptions("mean", 0.1, 1e-4, torch.ones(vocab))
        project(Head(hidden, weight, bias, scale=0.5), targets, options).value.backward()
        head = Head(hidden, weight, bias, scale=0.5, softcap=30.0)
        scores = project(head, targets, LossOptions("none"), outputs=NAMED_OUTPUTS, ids=targets.labels[:, None]).outputs
        (scores["entropy"] + scores["mean_logits"]).sum().backward()


def call_fp8():
    routes.FP8_LEAST = 0, 0, 0
    for tokens, vocab in ((256, 8192), (250, 8200)):
        hidden, weight = (torch.zeros(rows, 64, dtype=torch.bfloat16, requires_grad=True) for rows in (tokens, vocab))
        with force_route("hopper"):
            project(Head(hidden, weight), Targets(torch.zeros(tokens, dtype=torch.long)), LossOptions(), fp8=True)


def call_divergence(dtype):
    hidden, weight = (torch.zeros(rows, 64, dtype=dtype, requires_grad=True) for rows in (16, 8192))
    with force_route("general"):
        for kind in ("forward_kl", "reverse_kl"):
            logitless.linear_divergence(hidden, weight, hidden, weight, kind=kind)
        epilogues = {"softcap": 30.0, "teacher_softcap": 30.0, "temperature": 2.0}
        logitless.linear_divergence(
            hidden, weight, hidden, weight, kind="jsd", reduction="none", **epilogues
        ).sum().backward()


def call_distance(dtype):
    x, counted = torch.zeros(4, 8192, dtype=dtype, requires_grad=True), torch.ones(4, dtype=torch.bool)
    with force_route("general"):
        distance(x, x, Distance("jsd"), counted).sum().backward()
        distance(x, x, Distance("kl"), summed=False).sum().backward()


def main(name):
    kernels = record_launches(name)
    half = torch.float16 if name == "sm_75" else torch.bfloat16  # Before sm_80, bf16 takes the torch route.
    call_layers(half)
    for dtype in dict.fromkeys((half, torch.float16, torch.float32)):
        call_head("general", dtype, 16, rich=False)
    call_head("general", half, 16, rich=True)
    call_divergence(half)
    call_distance(half)
    if name == "sm_90":
        for tokens, rich in ((16, False), (256, True), (256, False)):
            call_head("hopper", torch.bfloat16, tokens, rich)
        call_fp8()
        call_fp8_layers()
    json.dump([resources(kernel) for kernel in kernels.values()], sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
