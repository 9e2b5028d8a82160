"""What recording a CUDA graph needs from torch and the sharding engines, and they do not publish."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "copies", "end_capture", "is_sharded", "written_arguments"]
# The allocator of pinned memory keeps a pointer to each of these graphs.
_BROKEN: list[Any] = []


def is_sharded(module: nn.Module) -> bool:
    """Tell whether FSDP or ZeRO-3 gathers this module's weights for each use."""
    return "_is_fsdp_managed_module" in vars(module) or any(
        hasattr(each, "ds_id") for each in module.parameters(recurse=False)
    )


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an op changes in place."""
    return [
        args[index] if index < len(args) else kwargs.get(each.name)
        for index, each in enumerate(op._schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]


def copies(op: Any) -> bool:
    return op in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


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
