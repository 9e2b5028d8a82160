"""Adding tiles up into gradients, in a way that survives fp16.

Gradients are often computed before the loss scale is known. In fp16 a mean's `1 / N` would then flush small
values to zero, so everything stored in fp16 is first scaled to fill its range, and the true scale is applied
in fp32 together with the upstream gradient.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.kernels.head.types import GradCoefficients
from logitless.ops.matmul import Block, at_least_fp32, multiply, spans

FULL_RANGE = 2.0**14


class Pending(NamedTuple):
    """The gradient is `values * scale`, times the upstream gradient. `scale` is a column or a row."""

    values: Tensor
    scale: Tensor | None


def row_bound(coeffs: GradCoefficients, class_weight: Tensor | None, logsumexp: Tensor | None) -> Tensor:
    """Return an upper bound on abs(dlogits) in each row, as [tokens]."""
    bound = coeffs.hard.abs()
    for term in (coeffs.soft, coeffs.entropy):
        bound = bound if term is None else bound + term.abs()
    if coeffs.flat is not None:
        bound = bound + coeffs.flat.abs() * (1 if class_weight is None else class_weight.abs().max())
    if coeffs.z_loss is not None and logsumexp is not None:
        bound = bound + (coeffs.z_loss * logsumexp).abs()
    return bound


def normalise(coeffs: GradCoefficients, bound: Tensor) -> GradCoefficients:
    """Rescale each row's coefficients so that abs(dlogits) <= 2**14, to avoid fp16 underflow. `bound` is [tokens]."""
    return GradCoefficients._make(None if term is None else term / bound * FULL_RANGE for term in coeffs)


class InputGradient:
    """Accumulates `dlogits @ w`, with a row for each token. Ignored tokens get 0."""

    def __init__(self, x: Tensor, index: Tensor | None, bound: Tensor | None) -> None:
        self.index, self.bound = index, bound
        self.values = x.new_empty(x.shape) if index is None else x.new_zeros(x.shape)
        self.scale = x.new_zeros((len(x), 1), dtype=torch.float32) if x.dtype == torch.float16 else None
        self.totals: dict[int, Tensor] = {}

    def add(self, rows: slice, block: Block, w: Tensor) -> None:
        started = rows.start in self.totals
        if not started:
            self.totals[rows.start] = w.new_empty((rows.stop - rows.start, w.shape[1]), dtype=at_least_fp32(w.dtype))
        block.times(w, self.totals[rows.start], add=started)

    def finish(self, rows: slice, factor: Tensor | None) -> None:
        total = self.totals.pop(rows.start)
        place = rows if self.index is None else self.index[rows]
        if self.bound is not None:
            factor = self.bound[rows] / FULL_RANGE * (1 if factor is None else factor)
        if self.scale is not None and factor is not None:
            peak = torch.linalg.vector_norm(total, torch.inf, dim=1).clamp_(min=1e-30)
            self.scale[place, 0] = factor * peak / FULL_RANGE
            factor = FULL_RANGE / peak
        if self.index is None and factor is not None:
            torch.mul(total, factor[:, None], out=self.values[rows])
        else:
            self.values[place] = (total if factor is None else total.mul_(factor[:, None])).to(self.values.dtype)

    def pending(self) -> Pending:
        return Pending(self.values, self.scale)


class WeightGradient:
    """Accumulates `dlogits.T @ x`, with a row for each vocabulary entry. Rows from `width` on get 0."""

    def __init__(self, w: Tensor, width: int, bound: Tensor | None, inputs: Iterable[tuple[slice, Tensor]]) -> None:
        """`inputs` yields `x` in chunks. It is read only with a `bound`, for fp16."""
        self.values = self.block = self.total = w.new_empty(w.shape)
        if width < len(w):
            self.values[width:] = 0
        self.bound, self.inputs = bound, inputs

    @cached_property
    def scale(self) -> Tensor | None:
        """Computed on first use, when the device already has a matmul to work on."""
        return None if self.bound is None else _column_scales(self.bound, self.inputs, self.values.shape[1])

    def begin(self, columns: slice, dtype: torch.dtype, fp32: bool) -> None:
        """Start on the gradient's rows `columns`, for matmuls in `dtype`, and accumulate in fp32 if `fp32`."""
        self.block = self.total = self.values[columns]
        if self.block.dtype != at_least_fp32(dtype) and fp32:
            self.total = torch.empty_like(self.block, dtype=at_least_fp32(dtype))

    def add(self, rows: slice, block: Block, x: Tensor, factor: Tensor | None) -> None:
        if not len(self.total):
            return
        alpha = 1.0
        if self.bound is not None and self.scale is not None:
            x, alpha = _scaled(x, self.bound[rows] * (1 if factor is None else factor), self.scale), 1 / FULL_RANGE
        elif factor is not None:
            x = torch.mul(x, factor[:, None], out=torch.empty_like(x))
        block.transposed_times(x, self.total, add=rows.start > 0, alpha=alpha)

    def finish(self) -> None:
        if self.total is not self.block:
            self.total = self.block.copy_(self.total)

    def pending(self) -> Pending:
        return Pending(self.values, self.scale)


def _column_scales(bound: Tensor, inputs: Iterable[tuple[slice, Tensor]], hidden_size: int) -> Tensor:
    """No entry of the gradient exceeds `bound @ |x|`. Each column has its own scale, as some channels are huge."""
    top, sums = bound.max(), bound.new_zeros(1, hidden_size)
    shares = (bound / top).clamp_(min=1 / FULL_RANGE)
    for rows, x in inputs:
        multiply(sums, shares[None, rows].to(x.dtype), x.abs(), add=True)
    return sums.clamp_(min=1e-3 / FULL_RANGE) * (top / (2 * FULL_RANGE))


def _scaled(x: Tensor, factor: Tensor, scale: Tensor) -> Tensor:
    """Return `x * factor / scale`, rounded once. Half the rows at a time, so the fp32 factors take no more than x."""
    out = torch.empty_like(x)
    for rows in spans(len(x), -(-len(x) // 2)):
        torch.mul(x[rows], factor[rows, None] / scale, out=out[rows])
    return out


def finalize(pending: Pending, upstream: Tensor | None, use_triton: bool) -> Tensor:
    """Apply the scales in place. `upstream` is one number, one for each row as a column, or None for 1."""
    values, factor = pending
    if upstream is not None:
        factor = upstream if factor is None else factor * upstream
    if factor is None:
        return values
    if use_triton and (factor.dim() == 0 or factor.shape == (1, values.shape[1])):
        from logitless.kernels.head.rescale import rescale

        rescale(values, factor)
        return values
    # A factor without dimensions would be rounded to the values' dtype first.
    factor = factor.expand(values.shape)
    # A CPU upcasts the whole operand of a product of mixed dtypes, so it takes a few rows at a time.
    for rows in spans(len(values), max(1, len(values) if values.is_cuda else 2**16 // values.shape[1])):
        values[rows].mul_(factor[rows])
    return values
