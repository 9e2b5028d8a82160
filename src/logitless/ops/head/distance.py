"""Distances between two distributions that the caller already holds. `kernels/head/distance.py` has the formulas."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from logitless.ops.backend import has_kernels, upcast
from logitless.ops.checks import check_channels, check_companion
from logitless.ops.head.routes.divergence import weighted
from logitless.ops.matmul import as_matrix, at_least_fp32


class Distance(NamedTuple):
    kind: str
    beta: float = 0.5
    eps: float = 0.0


def distance(x: Tensor, y: Tensor, which: Distance, counted: Tensor | None = None, *, summed: bool = True) -> Tensor:
    """Return the distance of each row of `x` [..., V] from that of `y`, as fp32 [...], or its terms if not `summed`.

    Rows that are not `counted` [...] give 0. Only `x` gets a gradient, and nothing is saved but the inputs.
    """
    check_channels("input", x)
    check_companion("target", y, x.shape, x)
    if counted is not None:
        check_companion("shift_labels", counted, x.shape[:-1], x, floats=False)
        counted = counted.reshape(-1).contiguous()
    evaluate = _traced if torch.compiler.is_compiling() else _Distance.apply
    found = evaluate(as_matrix(x), as_matrix(y.detach()), counted, which, summed)
    return found.view(x.shape[:-1] if summed else x.shape)


def _traced(x: Tensor, y: Tensor, counted: Tensor | None, which: Distance, summed: bool) -> Tensor:
    """Attach the slopes with plain ops. Compiled by torch 2.11, the Function below gives a wrong gradient."""
    terms, slopes = _terms_and_slopes(upcast(x.detach()), upcast(y), which)
    if counted is not None:
        terms, slopes = (torch.where(counted[:, None], each, 0) for each in (terms, slopes))
    finite = torch.where(x.isfinite(), upcast(x), 0)
    terms = terms + slopes * (finite - finite.detach())
    return (terms.sum(1) if summed else terms).to(at_least_fp32(x.dtype))


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, counted: Tensor | None, which: Distance, summed: bool) -> Tensor:
        ctx.which, ctx.summed = which, summed
        ctx.save_for_backward(x, y, counted)
        return _evaluate(x, y, counted, None, which, summed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        x, y, counted = ctx.saved_tensors
        return _evaluate(x, y, counted, upstream.contiguous(), ctx.which, ctx.summed), None, None, None, None


def _evaluate(
    x: Tensor, y: Tensor, counted: Tensor | None, upstream: Tensor | None, which: Distance, summed: bool
) -> Tensor:
    """Return the distances, or with their `upstream` gradient that of x."""
    is_sum, dtype = summed and upstream is None, at_least_fp32(x.dtype) if upstream is None else x.dtype
    if has_kernels(x, y, upstream):
        from logitless.kernels.head.distance import distance_rows

        out = x.new_empty(x.shape[:1] if is_sum else x.shape, dtype=dtype)
        distance_rows(x.contiguous(), y.contiguous(), out, counted, upstream, *which, summed)
        return out
    found, slope = _terms_and_slopes(upcast(x), upcast(y), which)
    found = found if upstream is None else slope * (upstream[:, None] if summed else upstream)
    found = found if counted is None else torch.where(counted[:, None], found, 0)
    return (found.sum(1) if is_sum else found).to(dtype)


def _terms_and_slopes(x: Tensor, y: Tensor, which: Distance) -> tuple[Tensor, Tensor]:
    if which.kind == "kl":
        return torch.where(y == 0, 0, y * (y.clamp(min=which.eps).log() - x)), -y
    if which.kind == "forward_kl":
        return weighted(y, y - x), -y.exp()
    if which.kind == "reverse_kl":
        return weighted(x, x - y), weighted(x, x - y + 1)
    if which.kind == "jsd":
        log_m = torch.logaddexp(x + math.log1p(-which.beta), y + math.log(which.beta))
        slopes = (1 - which.beta) * weighted(x, x - log_m)
        return slopes + which.beta * weighted(y, y - log_m), slopes
    return (x - y).abs() / 2, (x - y).sign() / 2
