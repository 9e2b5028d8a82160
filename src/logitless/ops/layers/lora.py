"""`base + xa @ lora_b.T * scale`, LoRA's update, in one pass over base and none over its gradient."""

from typing import Any

import torch
from torch import Tensor

from logitless.kernels import hardware
from logitless.kernels import layers as kernels
from logitless.kernels.layers.types import LoraOutput
from logitless.ops.backend import has_kernels
from logitless.ops.layers.parameters import tracked
from logitless.ops.layers.saving import Compute, VersionGuard, deferred_output
from logitless.ops.matmul import as_matrix


def add_lora(
    compute_base: Compute, xa: Tensor, b: Tensor, scale: float = 1.0, guard: VersionGuard | None = None
) -> Tensor:
    """Add `xa` `[..., rank]` times `b` `[rank, outputs]` to a base that another module computes, in the base's dtype.

    The factors are saved before the base is computed. Checkpointing stops recomputing at the last tensor saved, so
    it can skip the base matmul of a block's last projection, as it does without LoRA. `guard` is checked before
    the factors get their gradients.
    """
    update = _Update.apply(xa, b, scale, guard)
    base = compute_base()
    if type(base) is not Tensor or base.shape != update.shape or base.device != update.device:
        return (base + xa @ b * scale).to(base.dtype)
    return _Add.apply(base, update, xa.detach(), b.detach(), scale)


def total(output: LoraOutput) -> Tensor:
    """Add the update to the base, inside a Function."""
    base, xa, lora_b, scale = output
    if xa is None or lora_b is None:
        return base
    if not has_kernels(base, xa, lora_b):
        return (base + xa @ lora_b.T * scale).to(base.dtype)
    return kernels.lora.add(base, xa, lora_b, scale)


def output_grads(output: LoraOutput, needs: LoraOutput, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients of the base, xa and B, where `needs` has True, from `dy`, that of their total."""
    _, xa, lora_b, scale = output
    if xa is None or lora_b is None:
        return dy, None, None
    dxa = scaled_matmul(as_matrix(dy), lora_b, scale).view(xa.shape) if needs.xa else None
    return dy, dxa, scaled_matmul(as_matrix(dy).T, as_matrix(xa), scale) if needs.lora_b else None


def scaled_matmul(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Scale before rounding, so that a small scale cannot come too late for fp16."""
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def factor_gradient(factor: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """Multiply into the dtype of the parameter that `factor` stands in for, if that saves autograd a cast."""
    is_cast = tracked(factor).dtype is torch.float32 is not factor.dtype
    if not (is_cast and has_kernels(left, right) and hardware.has_fp32_output(left.device, left.dtype)):
        return scaled_matmul(left, right, scale)
    out = left.new_empty((left.shape[0], right.shape[1]), dtype=torch.float32)
    return torch.addmm(out, left, right, out_dtype=torch.float32, beta=0, alpha=scale, out=out)


class _Update(torch.autograd.Function):
    """Stands for the update in the graph, without computing it."""

    @staticmethod
    def forward(ctx: Any, xa: Tensor, b: Tensor, scale: float, guard: VersionGuard | None) -> Tensor:
        ctx.scale, ctx.guard = scale, guard
        ctx.save_for_backward(xa, b)
        return deferred_output(xa, b.shape[1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if ctx.guard is not None:
            ctx.guard.check()
        (xa, b), needs = ctx.saved_tensors, LoraOutput(dy, *ctx.needs_input_grad[:2])
        _, dxa, db = output_grads(LoraOutput(dy, xa, b.T, ctx.scale), needs, dy)
        return dxa, None if db is None else db.T, None, None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, update: Tensor, xa: Tensor, b: Tensor, scale: float) -> Tensor:
        return total(LoraOutput(base, xa, b.T, scale))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, gradient, None, None, None
