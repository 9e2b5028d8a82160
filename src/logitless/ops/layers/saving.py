"""Saving for the backward pass first, and computing the result afterwards.

Checkpointing stops recomputing at the last tensor saved, but a Function saves only when its forward has ended. So one
Function saves and returns a link, which has the result's shape and no memory, and a second computes the result.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

Compute = Callable[[], Tensor]


def new_link(like: Tensor, width: int) -> Tensor:
    return like.new_empty_strided((*like.shape[:-1], width), (0,) * like.dim())


def result_or_link(compute: Compute | None, like: Tensor, width: int) -> Tensor:
    """What the forward of a Function that is given to `apply_saving_first` returns."""
    # A Function's result that is a view, as `F.linear`'s can be, may not be edited in place.
    return new_link(like, width) if compute is None else compute().detach()


def apply_saving_first(function: Any, compute: Compute, *arguments: Any) -> Tensor:
    """Outside a backward pass nothing is being recomputed, and the host is spared the second Function.

    But not under a dispatch mode: that of selective checkpointing must see the same ops in both passes.
    """
    if torch._C._current_graph_task_id() == -1 and not torch._C._len_torch_dispatch_stack():
        return function.apply(compute, *arguments)
    return _Fill.apply(function.apply(None, *arguments), compute)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, compute: Compute) -> Tensor:
        return result_or_link(compute, link, link.shape[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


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


class Witness:
    def __init__(self, tensor: Tensor, kind: str) -> None:
        self.kind, self.counter = kind, None
        if not tensor.is_inference():
            # It shares the tensor's count of changes, but not its memory.
            self.counter = tensor.detach()
            self.counter.data = tensor.new_empty(0)
            self.version = self.counter._version

    def check(self) -> None:
        if self.counter is not None and self.counter._version != self.version:
            raise RuntimeError(
                f"logitless: the input of {self.kind} was changed in place, and its backward pass needs it as it was. "
                f"Change a copy, or leave {self.kind!r} out of the `layers` given to logitless.patch."
            )
