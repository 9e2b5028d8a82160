"""torch's private CUDA calls. A torch that lacks one takes its slower public twin, or goes without."""

import contextlib
from typing import Any

import torch

# The allocator of pinned memory keeps a pointer to each of these graphs.
_BROKEN: list[Any] = []


def _public_raw_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)


def has_scaled_mm() -> bool:
    return hasattr(torch, "_scaled_mm")


def scaled_mm(*operands: Any, **options: Any) -> None:
    torch._scaled_mm(*operands, **options)


def set_allocator_settings(settings: str) -> None:
    """`settings` are as in PYTORCH_ALLOC_CONF. Most that they leave out go back to their defaults."""
    older = getattr(torch.cuda.memory, "_set_allocator_settings", lambda _: None)
    getattr(torch._C, "_accelerator_setAllocatorSettings", older)(settings)


def end_capture(graph: Any, pool: Any, device: torch.device) -> None:
    """After a broken capture, older versions of torch raise without telling the allocator, which stops freeing."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(AttributeError, RuntimeError):  # Newer ones have told it.
            private: Any = torch._C
            private._cuda_endAllocateToPool(device.index, pool)
            _BROKEN.append(graph)
            private._cuda_releasePool(device.index, pool)
        raise
