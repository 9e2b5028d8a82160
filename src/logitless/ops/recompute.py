"""Computing a cheap tensor again in the backward pass, instead of letting the code that uses it save it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def recomputing(tensor: Tensor, again: Callable[[], Tensor]) -> AbstractContextManager[Any]:
    """Within this, autograd saves `again` wherever it would save `tensor` or a view of it.

    Checkpointing and offloading already decide what is saved, through hooks that ours would hide. They are left to it.
    """
    if not tensor.requires_grad or not tensor.numel() or _others_decide():
        return nullcontext()
    # Not the tensor itself: autograd keeps these two functions for as long as anything that they packed.
    storage, dtype, version = tensor.untyped_storage()._cdata, tensor.dtype, tensor._version

    def pack(saved: Tensor) -> tuple[Any, ...]:
        is_ours = type(saved) is Tensor and saved.layout == torch.strided and saved.untyped_storage()._cdata == storage
        if is_ours and (saved.dtype, saved._version) == (dtype, version):
            return None, (saved.shape, saved.stride(), saved.storage_offset())
        # A parameter stays itself, since ZeRO-3 swaps its data. An output must not hold on to its own node.
        return saved if saved.is_leaf else saved.detach(), saved._version

    def unpack(packed: tuple[Any, ...]) -> Tensor:
        saved, detail = packed
        if saved is None:
            with torch.no_grad():
                return again().as_strided(*detail)
        if saved._version != detail:  # Autograd leaves this check to the hooks.
            raise RuntimeError(
                f"a tensor of shape {list(saved.shape)} that is needed for gradient computation has been modified by "
                "an inplace operation"
            )
        return saved

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _others_decide() -> bool:
    autograd: Any = torch._C._autograd
    return not autograd._saved_tensors_hooks_is_enabled() or saving_hooks() is not None


def saving_hooks() -> Any:
    """The pair of functions that packs and unpacks what autograd saves now, or None."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True)
