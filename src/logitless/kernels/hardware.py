"""Every question about the machine is answered here."""

import functools
import importlib.util
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

# Read once, so that torch.compile sees constants.
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_HAS_COMPILER = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
_STAY = nullcontext()


def triton_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say why Triton kernels cannot run on such tensors, or return None if they can."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}"
    if dtype == torch.float64:
        return "the kernels do not compute in float64"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if not _HAS_COMPILER:
        return "Triton needs a C compiler, and neither gcc, clang nor $CC was found"
    needed = 8 if dtype == torch.bfloat16 else 7
    if torch.version.hip is None and torch.cuda.get_device_properties(device).major < needed:
        return f"Triton needs compute capability {needed}.0 for {dtype}"
    return None


def is_hopper(device: torch.device) -> bool:
    # AMD's gfx9 cards also report a major version of 9.
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_properties(device).major == 9


def is_amd() -> bool:
    return torch.version.hip is not None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Under Triton's interpreter a few programs are enough to walk a persistent grid."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


@functools.cache
def has_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether the BLAS library multiplies 16-bit operands into an fp32 result. It depends on the build."""
    if device.type != "cuda":
        return False
    operand, result = torch.zeros(8, 8, dtype=dtype, device=device), torch.zeros(8, 8, device=device)
    try:
        torch.addmm(result, operand, operand, out_dtype=torch.float32, out=result)
    except RuntimeError:
        return False
    return True


def launching_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whichever device holds the tensors."""
    return _STAY if device.type != "cuda" or device.index == torch.cuda.current_device() else torch.cuda.device(device)
