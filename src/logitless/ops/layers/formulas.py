"""A Function's backward pass without its kernels: for a second derivative, or a gradient that no kernel can read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients_of_formula(
    formula: Callable[..., Tensor], inputs: Sequence[Any], needs: Sequence[bool], dy: Tensor
) -> list[Tensor | None]:
    """Compute `formula(*inputs)` again and differentiate it by those inputs that need it."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # New nodes, since one input may depend on another, and that path is not this Function's to add.
        inputs = [_own_node(each, is_recorded) if need else each for each, need in zip(inputs, needs, strict=True)]
        y = formula(*inputs)
    wanted = [each for each, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=is_recorded))
    return [next(found) if need else None for need in needs]


def _own_node(tensor: Tensor, is_recorded: bool) -> Tensor:
    return tensor.view_as(tensor) if is_recorded and tensor.requires_grad else tensor.detach().requires_grad_()
