"""RMSNorm over the last dimension, with an optional residual add in the same pass."""

from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from logitless.compat.autograd import direct_apply
from logitless.kernels import layers as kernels
from logitless.kernels.layers.types import Fp8Rows, new_fp8_rows
from logitless.kernels.tiles import WIDEST_NORM
from logitless.ops import checks
from logitless.ops.backend import has_kernels, is_traced, upcast
from logitless.ops.layers.saving import VersionGuard


class Norm(NamedTuple):
    eps: float
    offset: float
    dtype: torch.dtype
    stepwise: bool = False
    """Round to x's dtype before the weight as well."""


@overload
def rms_norm(x: Tensor, weight: Tensor | None = None, *, residual: None = None, **options: Any) -> Tensor: ...
@overload
def rms_norm(x: Tensor, weight: Tensor | None = None, *, residual: Tensor, **options: Any) -> tuple[Tensor, Tensor]: ...
def rms_norm(  # type: ignore[misc]
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)`, computed in fp32 and rounded once to `dtype` or x's.

    Gemma's form is `offset=1`. With a `residual` it normalises `x + residual`, and returns that sum as well.
    """
    checks.check_channels("x", x)
    if weight is not None:
        checks.check_companion("weight", weight, (x.shape[-1],), x)
    if residual is not None:
        checks.check_twin("residual", residual, "x", x)
    checks.check_number("eps", eps)
    checks.check_number("offset", offset)
    checks.check_dtype(dtype)
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    if offset and weight is None:
        raise ValueError(f"offset={offset} is added to the weight, and there is none")
    return normalise(x, weight, Norm(float(eps), float(offset), dtype or x.dtype), residual)


def normalise(
    x: Tensor, weight: Tensor | None, norm: Norm, residual: Tensor | None = None, rounded: list[Fp8Rows] | None = None
) -> Any:
    """Compute `rms_norm` without the checks. A kernel that can will append the result in FP8 to any `rounded`."""
    if is_traced():
        y, total = formula(x, weight, norm, residual)
    else:
        y, total = _apply(_in_whole_rows(x), weight, norm, residual, rounded)
    return y if residual is None else (y, total)


def formula(x: Tensor, weight: Tensor | None, norm: Norm, residual: Tensor | None = None) -> tuple[Tensor, Any]:
    total = None if residual is None else x + residual
    y = _unit_and_inverse(x if total is None else total, norm)[0]
    y = upcast(y.to(x.dtype)) if norm.stepwise else y
    return (y if weight is None else y * (upcast(weight) + norm.offset)).to(norm.dtype), total


def _unit_and_inverse(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    x = upcast(x)
    inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    return x * inverse, inverse


def _gradients(x: Tensor, weight: Tensor | None, dy: Tensor, dtotal: Any, norm: Norm, trains: bool) -> tuple[Any, Any]:
    unit, inverse = _unit_and_inverse(x, norm)
    scaled = dy if weight is None else dy * (upcast(weight) + norm.offset)
    dx = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
    dweight = (dy * unit).reshape(-1, x.shape[-1]).sum(0) if trains else None
    return dx if dtotal is None else dx + dtotal, dweight


def _in_whole_rows(x: Tensor) -> Tensor:
    """The rows may come in any order, such as that of transposed heads, if there is nothing between them."""
    if x.is_contiguous() or (x.stride(-1) == 1 and torch.empty_like(x, device="meta").stride() == x.stride()):
        return x
    return x.contiguous()


def _laid_out_as(x: Tensor, other: Any) -> Any:
    if other is None or other.stride() == x.stride():
        return other
    return torch.empty_like(x, dtype=other.dtype).copy_(other)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, norm: Norm, residual: Tensor | None, rounded: Any) -> Any:
        if x.shape[-1] <= WIDEST_NORM and norm.dtype != torch.float64 and has_kernels(x, weight, residual):
            scale = None if weight is None else weight.contiguous()
            copy = None if rounded is None or not x.is_contiguous() else new_fp8_rows(x)
            y, total = kernels.rms_norm.forward(x, scale, _laid_out_as(x, residual), *norm, copy)
            if copy is not None:
                rounded.append(copy)
        else:
            y, total = formula(x, weight, norm, residual)
        ctx.norm, ctx.guard = norm, VersionGuard(x if total is None else total, "rms_norm")
        ctx.save_for_backward(x if total is None else total, weight)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor | None) -> Any:
        ctx.guard.check()
        (x, weight), norm, trains = ctx.saved_tensors, ctx.norm, ctx.needs_input_grad[1]
        if x.shape[-1] <= WIDEST_NORM and has_kernels(x, weight, dy, dtotal):
            # Offloading hooks may hand a saved tensor back in another layout.
            x, scale = _in_whole_rows(x), None if weight is None else weight.contiguous()
            upstream = _laid_out_as(x, dy), _laid_out_as(x, dtotal)
            dx, dweight = kernels.rms_norm.backward(x, scale, *upstream, norm.eps, norm.offset, trains)
        else:
            dx, dweight = _gradients(x, weight, dy, dtotal, norm, trains)
        return dx, dweight, None, dx if ctx.needs_input_grad[3] else None, None


_apply = direct_apply(_Normalise)
