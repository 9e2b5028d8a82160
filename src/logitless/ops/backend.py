"""What the layer ops share: when they launch a kernel, and when they are left to torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitless.ops.head.routes import uses_triton

_PLAIN = Tensor, torch.nn.Parameter


def is_traced() -> bool:
    """torch.compile fuses a plain formula with its neighbours, and torch.func can transform nothing else."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def has_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Asked inside a Function. Gradients are on there only in a backward pass that will itself be differentiated."""
    if torch.is_grad_enabled() or not uses_triton(x.device, x.dtype) or not x.numel():
        return False
    for each in (x, *others):
        if each is not None and (not is_readable(each) or each.dtype is torch.float64):
            return False
    return True


def is_readable(tensor: Tensor) -> bool:
    """A gradient can arrive as a subclass without memory of its own, such as the result of a pending collective."""
    return type(tensor) in _PLAIN and torch._C._has_storage(tensor)


def without_autocast(backward: Callable[..., Any]) -> Any:
    """A backward pass may be started under another autocast than the forward's, and kernels need the saved dtypes."""

    @functools.wraps(backward)
    def run(ctx: Any, *gradients: Tensor) -> Any:
        kind = gradients[0].device.type
        if not torch.is_autocast_enabled(kind):
            return backward(ctx, *gradients)
        with torch.autocast(kind, enabled=False):
            return backward(ctx, *gradients)

    return run


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
