"""Every question about the machine is answered here."""

import functools
import importlib.util
import os
import shutil
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from logitless.compat.compiler import runs_while_tracing

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_HAS_COMPILER = any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))
_STAY = nullcontext()


@runs_while_tracing
def triton_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say why Triton kernels cannot run on such tensors, or return None if they can."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}"
    if dtype == torch.float64:
        return "the kernels do not compute in float64"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if not _HAS_COMPILER:
        return "Triton needs a C compiler, and found none: it takes $CC if that is set, or else gcc or clang"
    needed = 8 if dtype == torch.bfloat16 else 7
    if torch.version.hip is None and torch.cuda.get_device_properties(device).major < needed:
        return f"Triton needs compute capability {needed}.0 for {dtype}"
    return _driver_failure()


@functools.cache
def _driver_failure() -> str | None:
    """Start Triton's driver once. It compiles a C module, which fails in many ways, as without Python's headers."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        reason = "Triton cannot build its launcher, which needs a working C compiler, Python's headers and libcuda"
        warnings.warn(f"logitless: plain torch runs in place of the kernels. {reason}: {error!r}", stacklevel=1)
        return reason
    return None


@runs_while_tracing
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
def has_tensor_core_dot(device: torch.device) -> bool:
    """Before Ampere, Triton multiplies tiles with scalar instructions."""
    return device.type != "cuda" or is_amd() or torch.cuda.get_device_properties(device).major >= 8


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, unless the device may lack it, as Apple's GPUs and some of Intel's do."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


@runs_while_tracing
def has_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether the BLAS library multiplies 16-bit operands into an fp32 result. It depends on the card and build."""
    return device.type == "cuda" and _try_fp32_output(device, dtype)


@functools.cache
def _try_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    operand, result = (torch.zeros(8, 8, dtype=each, device=device) for each in (dtype, torch.float32))
    try:
        torch.addmm(result, operand, operand, out_dtype=torch.float32, out=result)
    except RuntimeError:
        return False
    return True


def launching_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whichever device holds the tensors."""
    return _STAY if device.type != "cuda" or device.index == torch.cuda.current_device() else torch.cuda.device(device)
