"""What the layer ops save for the backward pass, and when."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from logitless.compat.autograd import (
    count_dispatch_modes,
    direct_apply,
    has_saving_hooks,
    is_in_backward,
    may_hook_saving,
    version,
)
from logitless.ops.backend import autocast_dtype

Compute = Callable[[], Tensor]
Deferred = list[Compute] | None
"""Where a Function leaves its last step undone, or None if it is to finish."""


def apply_saving_first(apply: Callable[..., Any], *arguments: Any) -> Tensor:
    """Call the `apply` of a Function whose first output comes from `now_or_later`, and return that output.

    Checkpointing stops recomputing at the last tensor saved, but a Function saves only when its forward has ended. So
    in a recomputation the Function defers its output, and a second one computes it, if checkpointing has not stopped
    by then. Selective checkpointing, which is a dispatch mode, must see the same ops in both passes.
    """
    later: Deferred = [] if is_in_backward() or count_dispatch_modes() else None
    output = apply(later, *arguments)[0]
    return _fill(output, later[0]) if later else output


def now_or_later(later: Deferred, compute: Compute, like: Tensor, width: int) -> Tensor:
    if later is None:
        return compute().detach()  # A Function's output that is a view, as `F.linear`'s can be, may not be edited.
    later.append(compute)
    return deferred_output(like, width)


def deferred_output(like: Tensor, width: int) -> Tensor:
    """Make a `[..., width]` tensor without memory, to stand in the graph for one that is computed later."""
    return like.new_empty_strided((*like.shape[:-1], width), (0,) * like.dim())


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Tensor, compute: Compute) -> Tensor:
        return compute().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


_fill = direct_apply(_Fill)


def without_autocast(backward: Callable[..., Any]) -> Any:
    """Keep the saved dtypes in a backward pass on `ctx.device` that is started under another autocast."""

    @functools.wraps(backward)
    def run(ctx: Any, *gradients: Tensor | None) -> Any:
        if autocast_dtype(ctx.device) is None:
            return backward(ctx, *gradients)
        with torch.autocast(ctx.device.type, enabled=False):
            return backward(ctx, *gradients)

    return run


def recomputing(tensor: Tensor, compute: Compute) -> AbstractContextManager[Any]:
    """Have autograd call `compute` in the backward pass wherever it would save `tensor` or a view of it.

    Checkpointing and offloading already decide what is saved, through hooks that ours would hide. They are left to it.
    """
    if not tensor.requires_grad or not tensor.numel() or not may_hook_saving():
        return nullcontext()
    # Not the tensor itself: autograd keeps these two functions for as long as anything that they packed.
    identity = _identity(tensor)

    def pack(saved: Tensor) -> tuple[Any, ...]:
        if type(saved) is Tensor and saved.layout == torch.strided and _identity(saved) == identity:
            return None, (saved.shape, saved.stride(), saved.storage_offset())
        # A parameter stays itself, since ZeRO-3 swaps its data. An output must not hold on to its own node.
        return saved if saved.is_leaf else saved.detach(), version(saved)

    def unpack(packed: tuple[Any, ...]) -> Tensor:
        saved, detail = packed
        if saved is None:
            with torch.no_grad():
                return compute().as_strided(*detail)
        if version(saved) != detail:  # Autograd leaves this check to the hooks.
            raise RuntimeError(
                f"a tensor of shape {list(saved.shape)} that is needed for gradient computation has been modified by "
                "an inplace operation"
            )
        return saved

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype, version(tensor)


class VersionGuard:
    """Notices that a saved tensor was changed in place, which autograd does not under checkpointing or offloading.

    It matters where we save a tensor itself and the stock layer saves an fp32 copy, so that the change is legal there.
    """

    def __init__(self, tensor: Tensor, kind: str) -> None:
        self.kind, self.version = kind, version(tensor)
        self.watched: Callable[[], Tensor | None] = weakref.ref(tensor)  # Without hooks, autograd keeps it alive.
        if self.version is not None and has_saving_hooks():
            alias = tensor.detach()  # It shares the tensor's version counter, and is then rid of its memory.
            alias.data = tensor.new_empty(0)
            self.watched = lambda: alias

    def check(self) -> None:
        if (tensor := self.watched()) is not None and version(tensor) != self.version:
            raise RuntimeError(
                f"logitless: the input of {self.kind} was changed in place, and its backward pass needs it as it was. "
                f"Change a copy, or leave {self.kind!r} out of the `layers` given to logitless.patch."
            )
