"""Matmuls that accumulate in at least fp32 and write into a given tensor, on any device."""

from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitless.kernels import hardware


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def spans(size: int, step: int, first: int = 0) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(first, size, step)]


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the BLAS library takes operands of this dtype as they are."""
    return dtype == at_least_fp32(dtype) or hardware.has_fp32_output(device, dtype)


def multiply(out: Tensor, left: Tensor, right: Tensor, *, add: bool = False, alpha: float = 1.0) -> None:
    """`out = alpha * left @ right`, plus `out` if `add`. `out` has the operands' dtype or fp32."""
    if out.dtype == left.dtype and (out.is_cuda or out.dtype == at_least_fp32(out.dtype)):
        torch.addmm(out, left, right, beta=int(add), alpha=alpha, out=out)
    elif is_native(out.device, left.dtype):
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), alpha=alpha, out=out)
    else:
        _multiply_in_slabs(out, left, right, add, alpha)


class Block(Protocol):
    """A tile of dlogits [tokens, columns], as the two matmuls that it takes part in."""

    def times(self, w: Tensor, out: Tensor, *, add: bool) -> None: ...

    def transposed_times(self, x: Tensor, out: Tensor, *, add: bool, alpha: float) -> None:
        """Only as many of the block's columns count as `out` has rows."""


class DenseBlock(NamedTuple):
    values: Tensor

    def times(self, w: Tensor, out: Tensor, *, add: bool) -> None:
        multiply(out, self.values, w, add=add)

    def transposed_times(self, x: Tensor, out: Tensor, *, add: bool, alpha: float) -> None:
        multiply(out, self.values[:, : len(out)].T, x, add=add, alpha=alpha)


def multiply_terms(out: Tensor, terms: Sequence[tuple[Tensor, Tensor]], rows: slice) -> None:
    for number, (x, w) in enumerate(terms):
        multiply(out, x[rows], w.T, add=number > 0)


def _multiply_in_slabs(out: Tensor, left: Tensor, right: Tensor, add: bool, alpha: float) -> None:
    """Multiply in fp32, a slab at a time: upcasting a whole operand would take twice the weight's memory."""
    slab = [*out.shape, left.shape[1]]
    limit = _slab_entries(*slab)
    while max(map(prod, combinations(slab, 2))) > limit:
        slab[slab.index(max(slab))] = -(-max(slab) // 2)
    for rows in spans(out.shape[0], slab[0] or 1):
        for columns in spans(out.shape[1], slab[1] or 1):
            part = out[rows, columns]
            total = part.float() if add else part.new_zeros(part.shape, dtype=torch.float32)
            for inner in spans(left.shape[1], slab[2] or 1):
                total.addmm_(left[rows, inner].float(), right[inner, columns].float(), alpha=alpha)
            part.copy_(total)


def _slab_entries(*sizes: int) -> int:
    """Bound an upcast operand by a quarter of the tile, so that the slabs shrink with the chunks under a tight cap."""
    return min(max(min(sizes) * max(sizes) // 4, 2**18), 2**24)


def slab_bytes(*sizes: int) -> int:
    """Count what `multiply` allocates when it is not native, for a matmul with these three sizes in any order."""
    slabs = [min(prod(pair), _slab_entries(*sizes)) for pair in combinations(sizes, 2)]
    return 4 * (sum(slabs) + max(slabs))
