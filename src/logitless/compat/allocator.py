"""Changing the settings of torch's CUDA allocator while it runs. A torch that cannot leaves them as they are."""

import torch


def set_allocator_settings(settings: str) -> None:
    """`settings` are as in PYTORCH_ALLOC_CONF. Most that they leave out go back to their defaults."""
    older = getattr(torch.cuda.memory, "_set_allocator_settings", lambda _: None)
    getattr(torch._C, "_accelerator_setAllocatorSettings", older)(settings)
