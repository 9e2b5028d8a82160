"""A torch without a private CUDA call still launches kernels, and goes without FP8."""

import runpy
from types import SimpleNamespace

import torch

from logitless.compat import cuda
from logitless.ops.head.routes import Choice, choose_fp8
from logitless.ops.head.types import Head


def test_the_public_calls_stand_in(monkeypatch):
    for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream"):
        monkeypatch.delattr(torch._C, name, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=100 + index))
    fresh = runpy.run_path(cuda.__file__)
    assert fresh["raw_stream"](fresh["current_device"]()) == 103


def test_without_the_fp8_matmul_the_route_is_exact_and_says_why(monkeypatch):
    head = Head(*(torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (16384, 128256)))
    assert choose_fp8(Choice("hopper", ""), head, None).fp8
    monkeypatch.delattr(torch, "_scaled_mm")
    assert choose_fp8(Choice("hopper", ""), head, None) == Choice("hopper", "", False, "this torch has no FP8 matmul")
