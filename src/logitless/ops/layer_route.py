"""What the layer ops share: when they launch a kernel, and when they are left to torch."""

import torch
from torch import Tensor

from logitless.ops.routes import choose_route


def is_traced() -> bool:
    """torch.compile fuses a plain formula with its neighbours, and torch.func can transform nothing else."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def has_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Asked inside a Function. Gradients are on there only in a backward pass that will itself be differentiated."""
    if torch.is_grad_enabled() or not x.numel() or choose_route(x.device, x.dtype, None).name == "torch":
        return False
    return all(each is None or (each.numel() and each.dtype != torch.float64) for each in others)


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
