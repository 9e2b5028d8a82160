"""torch's private CUDA calls. A torch that lacks one takes its slower public twin, or goes without FP8."""

from typing import Any

import torch


def _public_raw_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)


def has_scaled_mm() -> bool:
    return hasattr(torch, "_scaled_mm")


def scaled_mm(*operands: Any, **options: Any) -> None:
    torch._scaled_mm(*operands, **options)
