"""`base + down @ up * scale`, LoRA's update, in one pass over base and none over its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.kernels.layers.types import LoraOutput
from logitless.ops.backend import has_kernels
from logitless.ops.layers.saving import Witness, new_link
from logitless.ops.matmul import as_matrix


def add_low_rank(
    compute_base: Callable[[], Tensor], down: Tensor, up: Tensor, scale: float = 1.0, witness: Witness | None = None
) -> Tensor:
    """`down` is `[..., rank]` and `up` is `[rank, width]`, of one dtype. The sum has the base's dtype.

    The factors are saved before the base is computed. Checkpointing stops recomputing at the last tensor saved, so
    it can skip the base product of a block's last projection, as it does without LoRA. A `witness` is checked before
    the factors get their gradients.
    """
    link = _Factors.apply(down, up, scale, witness)
    base = compute_base()
    if type(base) is not Tensor or base.shape != link.shape or base.device != link.device:
        return (base + down @ up * scale).to(base.dtype)
    return _Add.apply(base, link, down.detach(), up.detach(), scale)


def total(parts: LoraOutput) -> Tensor:
    """For use inside a Function."""
    base, down, up, scale = parts
    if down is None or up is None:
        return base
    if not has_kernels(base, down, up):
        return (base + down @ up.T * scale).to(base.dtype)
    from logitless.kernels.layers import lora as kernel

    return kernel.add(base, down, up, scale)


def factor_gradients(parts: LoraOutput, needs: Sequence[bool], gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Of down and of up, where needed. `gradient` is the sum's, as a matrix."""
    _, down, up, scale = parts
    if down is None or up is None:
        return None, None
    ddown = scaled_product(gradient, up, scale).view(down.shape) if needs[0] else None
    return ddown, scaled_product(gradient.T, as_matrix(down), scale) if needs[1] else None


def scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Scaled before it is rounded, so that a small scale cannot come too late for fp16."""
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)


class _Factors(torch.autograd.Function):
    """Stands for the update in the graph, without computing it."""

    @staticmethod
    def forward(ctx: Any, down: Tensor, up: Tensor, scale: float, witness: Witness | None) -> Tensor:
        ctx.scale, ctx.witness = scale, witness
        ctx.save_for_backward(down, up)
        return new_link(down, up.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.witness is not None:
            ctx.witness.check()
        down, up = ctx.saved_tensors
        ddown, dup = factor_gradients(
            LoraOutput(gradient, down, up.T, ctx.scale), ctx.needs_input_grad, as_matrix(gradient)
        )
        return ddown, None if dup is None else dup.T, None, None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, link: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        return total(LoraOutput(base, down, up.T, scale))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, gradient, None, None, None
