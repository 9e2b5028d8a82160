"""`dropout(x) @ a.T` and its gradients, inside a Function. The mask is never stored: each kernel computes it again.

These need Triton. Where it does not run, LoRA's dropout is left to PEFT.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels import layers as kernels
from logitless.kernels.layers.types import Dropout
from logitless.kernels.tiles import HIGHEST_DROPOUT_RANK
from logitless.ops.backend import has_kernels


def draw(p: float, device: torch.device) -> Dropout:
    """Draw a mask from torch's generator. The seed stays on the device, so each replay of a CUDA graph has its own."""
    return Dropout(p, torch.randint(-(2**31), 2**31, (3,), dtype=torch.int32, device=device))


def dropped(x: Tensor, dropout: Dropout) -> Tensor:
    """Zero the dropped entries of `x` `[..., width]`, and scale the others by 1 / (1 - p)."""
    if has_kernels(x):
        return kernels.dropout.apply(x.contiguous(), dropout)
    # A second derivative, or a gradient that a kernel cannot read, needs the mask itself.
    ones = dropout.seed.new_ones(x.shape, dtype=torch.float32)
    return x * (kernels.dropout.apply(ones, dropout) != 0) / (1 - dropout.p) if x.numel() else x


def dropout_matmul(x: Tensor, a: Tensor, dropout: Dropout) -> Tensor:
    """Map `x` `[..., inputs]` to `[..., rank]`."""
    if not _is_fused(x, a):
        return F.linear(dropped(x, dropout), a)
    return kernels.dropout.matmul(x.contiguous(), a.contiguous(), dropout)


def dropout_grads(
    dxa: Tensor, a: Tensor, dropout: Dropout, x: Tensor | None, needs_dx: bool, add_to: Tensor | None = None
) -> tuple[Any, Any]:
    """Return the gradient of x if `needs_dx`, and A's if `x` `[tokens, inputs]` is given, from `dxa` `[tokens, rank]`.

    The first has `add_to` added, which is contiguous and may be overwritten.
    """
    if not _is_fused(dxa, a, x, add_to):
        dx = dropped(dxa @ a, dropout) if needs_dx else None
        return dx if dx is None or add_to is None else add_to + dx, None if x is None else dxa.T @ dropped(x, dropout)
    dx = dxa.new_empty(dxa.shape[0], a.shape[1]) if needs_dx and add_to is None else add_to
    x = None if x is None else x.contiguous()
    return dx, kernels.dropout.matmul_backward(dxa.contiguous(), a.contiguous(), dropout, x, dx, add_to is not None)


def _is_fused(first: Tensor, a: Tensor, *others: Tensor | None) -> bool:
    """In fp32, at a high rank or on an old card, the library's matmul is worth a pass of its own for the mask."""
    fits = a.element_size() == 2 and a.shape[0] <= HIGHEST_DROPOUT_RANK and hardware.has_tensor_core_dot(a.device)
    return fits and has_kernels(first, a, *others)
