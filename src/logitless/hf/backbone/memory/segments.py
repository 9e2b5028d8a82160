"""Keeping torch's allocator from fragmenting when calls of changing sizes fill the card.

By default it caches segments of fixed sizes, and gives one back only as a whole. So a small tensor that lands in an
earlier call's large segment can leave the card without room for a large one. Expandable segments are given back by the
page. They are a setting of the whole process, so they are turned on only once a call needs them.
"""

import functools
import os
import platform
import sys

import torch

from logitless.compat.cuda import set_allocator_settings

_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


@functools.cache
def make_expandable(device: torch.device) -> bool:
    """Turn expandable segments on unless the user has chosen, or they would fail. Tell whether they are on."""
    chosen = next(filter(None, map(os.environ.get, _VARIABLES)), "")
    if torch.cuda.get_allocator_backend() != "native":
        return False
    if "expandable_segments" in chosen:
        return _are_expandable(device)
    # WSL's driver fails with them, and vLLM's memory pools refuse them.
    if sys.platform != "linux" or "microsoft" in platform.release().lower() or "vllm" in sys.modules:
        return False
    set_allocator_settings(",".join(filter(None, [chosen, "expandable_segments:True"])))
    if not (are_on := _are_expandable(device)):
        set_allocator_settings(",".join(filter(None, [chosen, "expandable_segments:False"])))
    return are_on


def _are_expandable(device: torch.device) -> bool:
    """Try one, on a stream that has no memory while the allocator's cache is empty."""
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            _probe = torch.empty(1, device=device)
    except RuntimeError:  # Some virtual GPUs cannot map memory.
        return False
    return any(each.get("is_expandable") for each in torch.cuda.memory_snapshot())
