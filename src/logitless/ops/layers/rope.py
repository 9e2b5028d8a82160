"""Rotary position embedding of q and k together."""

from typing import Any

import torch
from torch import Tensor

from logitless.compat.autograd import direct_apply
from logitless.kernels import layers as kernels
from logitless.kernels.layers.types import Rotation
from logitless.ops import checks
from logitless.ops.backend import has_kernels, is_traced, upcast


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q and k, computed in fp32 and rounded once to `dtype` or their own.

    `unsqueeze_dim` is the axis of the heads, 1 or 2, of which k may have fewer. `cos` and `sin` are
    `[batch or 1, length, turned]`, and channels past `turned` stay as they are. A channel is paired with the one half
    of `turned` away, or if `interleaved` with its neighbour.
    """
    for name, value in (("q", q), ("k", k), ("cos", cos), ("sin", sin)):
        checks.check_channels(name, value)
    if unsqueeze_dim not in (1, 2):
        raise ValueError(f"unsqueeze_dim must be 1 or 2, got {unsqueeze_dim!r}")
    checks.check_dtype(dtype)
    rotation = Rotation(unsqueeze_dim == 1, bool(interleaved), (dtype or q.dtype, dtype or k.dtype))
    if problem := shape_error(q, k, cos, sin, rotation):
        raise ValueError(problem)
    return rotate(q, k, cos, sin, rotation)


def shape_error(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> str | None:
    """Say what is wrong with these tensors' shapes or devices, if anything."""
    axis, q_shape, k_shape, table = 2 if rotation.heads_first else 1, q.shape, k.shape, cos.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or (q_shape[::3], q_shape[axis]) != (k_shape[::3], k_shape[axis]):
        return f"q and k must have four dimensions and differ only in their heads, got {[*q_shape]} and {[*k_shape]}"
    batch, length, width = q_shape[0], q_shape[axis], q_shape[3]
    turned = table[-1] * (1 + rotation.per_pair)
    fits = len(table) == 3 and table[0] in (1, batch) and table[1] == length and turned <= width
    if not fits or turned % 2 or sin.shape != table:
        wanted = f"[{batch} or 1, {length}, an even number up to {width}]"
        return f"cos and sin must have shape {wanted}, got {[*table]} and {[*sin.shape]}"
    if not q.device == k.device == cos.device == sin.device:
        return f"q, k, cos and sin must be on one device, got {q.device}, {k.device}, {cos.device} and {sin.device}"
    return None


def rotate(q: Tensor, k: Any, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, Any]:
    """Compute `rope` without the checks. `k` may be None, and then its result is."""
    if is_traced() or cos.requires_grad or sin.requires_grad:
        return formula(q, k, cos, sin, rotation)
    if not rotation.heads_first:
        q, k = rotate(q.transpose(1, 2), _swapped(k), cos, sin, rotation._replace(heads_first=True))
        return q.transpose(1, 2), _swapped(k)
    return _apply(q, k, cos, sin, rotation)


def _swapped(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.transpose(1, 2)


def formula(q: Tensor, k: Any, cos: Tensor, sin: Tensor, rotation: Rotation, backward: bool = False) -> Any:
    sides = rotation.interleaved, rotation.interleaved and not rotation.regroups
    tables = [upcast(table).unsqueeze(1 if rotation.heads_first else 2) for table in (cos, sin)]
    (cos1, cos2), (sin1, sin2) = ((each, each) if rotation.per_pair else _pairs(each, sides[1]) for each in tables)
    sin1, sin2 = (-sin2, -sin1) if backward else (sin1, sin2)

    def turn(x: Tensor, dtype: torch.dtype) -> Tensor:
        x, rest = upcast(x).split([2 * cos1.shape[-1], x.shape[-1] - 2 * cos1.shape[-1]], -1)
        first, second = _pairs(x, sides[backward])
        terms = (first * cos1, -second * sin1), (second * cos2, first * sin2)
        halves = [one.to(dtype) + other.to(dtype) if rotation.stepwise else one + other for one, other in terms]
        parts = [torch.stack(halves, -1).flatten(-2)] if sides[not backward] else halves
        return torch.cat([*parts, rest], -1).to(dtype)

    return turn(q, rotation.dtypes[0]), None if k is None else turn(k, rotation.dtypes[1])


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _rotate_pair(q: Tensor, k: Any, cos: Tensor, sin: Tensor, rotation: Rotation, backward: bool) -> Any:
    if torch.float64 in rotation.dtypes or not has_kernels(q, k, cos, sin):
        return formula(q, k, cos, sin, rotation, backward)
    return kernels.rope.turn(q, k, cos, sin, rotation, backward)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Any, cos: Tensor, sin: Tensor, rotation: Rotation) -> Any:
        dtypes = q.dtype, q.dtype if k is None else k.dtype
        ctx.back = Rotation(True, rotation.interleaved, dtypes, False, rotation.regroups, rotation.per_pair)
        ctx.save_for_backward(cos, sin)
        q_out, k_out = _rotate_pair(q, k, cos, sin, rotation, backward=False)
        # Eager torch gives a contiguous result for a contiguous input, and callers may view it as such.
        q_out = q_out.contiguous() if q.is_contiguous() else q_out
        if k is None:
            return q_out, None
        k_out = k_out.contiguous() if k.is_contiguous() else k_out
        if q.requires_grad != k.requires_grad:  # Or attention would compute a gradient for a frozen projection.
            ctx.mark_non_differentiable(k_out if q.requires_grad else q_out)
        return q_out, k_out

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Any) -> Any:
        cos, sin = ctx.saved_tensors
        return *_rotate_pair(dq, dk, cos, sin, ctx.back, backward=True), None, None, None


_apply = direct_apply(_Rotate)
