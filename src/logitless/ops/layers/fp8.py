"""Projections whose large matmuls run in FP8 e4m3. These functions run inside an autograd Function, on bf16 tensors.

Activations and their gradients have a scale for each token, so no token's rounding depends on another's. A weight is
rounded anew for each matmul, into memory that is free again straight after. So no copy of it can go stale, whoever
changes it and however, and a CUDA graph rounds it at each replay. LoRA's thin matmuls read the unrounded tensors.

The library's FP8 matmul cannot add to its result. So projections that share an input get its gradient from one matmul,
of their gradients side by side.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.compat.cuda import scaled_mm
from logitless.kernels import layers as kernels
from logitless.kernels import tiles
from logitless.kernels.layers.types import FP8, Fp8Rows, Transposed
from logitless.ops.backend import has_kernels
from logitless.ops.layers.lora import factor_gradient
from logitless.ops.layers.parameters import tracked
from logitless.ops.layers.projection import Lora, PerTensor, Projection, grad_a_together, grad_bias, grad_xa
from logitless.ops.layers.weights import Weight

MULTIPLE = 16
"""Of every size that the library's FP8 matmul sums over, and of its result's width."""


class Fp8(NamedTuple):
    """Marks a weight for FP8 matmuls in one call. Where no kernel can run, as for a second derivative, it is exact."""

    exact: Weight
    scales: list[Tensor]
    """The last matmul's row scales, the weight's and then the input's. The backward pass need not find them again."""
    given: tuple[Tensor, Fp8Rows] | None = None
    """An input, and its rounded copy from the kernel that wrote it."""

    @property
    def tensor(self) -> Any:
        return self.exact.tensor

    @property
    def outputs(self) -> int:
        return self.exact.outputs

    @property
    def inputs(self) -> int:
        return self.exact.inputs

    def with_tensor(self, tensor: Tensor | None) -> "Fp8":
        return Fp8(self.exact.with_tensor(tensor), self.scales)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        projection = Projection(self, bias)
        return multiply(rounded(x, self), projection, x) if applies(projection, x) else self.exact.forward(x, bias)

    def grad_input(self, dy: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self.exact.grad_input(dy, add_to)

    def grad_weight(self, dy: Tensor, x: Tensor) -> Tensor:
        return self.exact.grad_weight(dy, x)

    def to_fp8(self) -> Fp8Rows:
        return self.exact.to_fp8()

    def transpose_to_fp8(self, scale: Tensor, out: Tensor) -> None:
        self.exact.transpose_to_fp8(scale, out)


def in_fp8(projection: Projection, given: tuple[Tensor, Fp8Rows] | None = None) -> Projection:
    return Projection(Fp8(projection.weight, [], given), *projection[1:])


def applies(projection: Projection, x: Tensor, *others: Tensor | None) -> bool:
    """Tell whether the functions below can run on these activations."""
    return type(projection.weight) is Fp8 and has_kernels(x, *others)


def rounded(x: Tensor, weight: Any) -> Fp8Rows:
    """Round `x` `[..., width]`, unless the weight has been given that."""
    return weight.given[1] if weight.given and weight.given[0] is x else kernels.fp8.cast_rows(x.contiguous())


def multiply(x: Fp8Rows, projection: Projection, like: Tensor) -> Tensor:
    """Return `x @ weight.T + bias`, in the dtype of `like` and with its leading dimensions."""
    weight: Any = projection.weight
    bias = projection.bias
    matrix, out = weight.to_fp8(), like.new_empty((*like.shape[:-1], weight.outputs))
    weight.scales[:] = matrix.scales, x.scales
    _matmul(x, matrix, out.view(-1, weight.outputs))
    return out if bias is None else out.add_(bias)  # With a bias, cuBLAS has no kernel for a long sum on few tokens.


def backward(
    projections: Sequence[Projection],
    needs: Sequence[PerTensor],
    x: Any,
    xas: Sequence[Any],
    dys: Sequence[Tensor],
    needs_dx: bool,
    scales: Tensor | None,
) -> tuple[Any, list[PerTensor]]:
    """Compute `project_all_backward`."""
    dys = [each.contiguous() for each in dys]
    scales = kernels.fp8.row_scales(*dys) if scales is None else scales
    pairing = pair(x.contiguous(), scales) if any(each.weight for each in needs) else None
    side_by_side, parts = room_for(dys, scales) if needs_dx else (None, [None] * len(dys))
    found = [
        from_gradient(projection, need, dy, scales, part, xa, pairing)
        for projection, need, dy, part, xa in zip(projections, needs, dys, parts, xas, strict=True)
    ]
    del pairing
    dx = None if side_by_side is None else grad_input(side_by_side, projections, dys[0])
    dx, das = grad_a_together(projections, needs, x, [dxa for dxa, _ in found], needs_dx, dx)
    return dx, [grads._replace(a=da) for (_, grads), da in zip(found, das, strict=True)]


class Rounded(NamedTuple):
    """The gradients of projections without LoRA or bias, side by side, from a kernel that has rounded them."""

    rows: Fp8Rows
    transposed: Transposed


def backward_from_rounded(
    projections: Sequence[Projection], x: Tensor, dys: Rounded, needs_dx: bool
) -> tuple[Any, list[PerTensor]]:
    """Compute `project_all_backward`, where every weight is trained."""
    (transposed, scale, x_scales), x_transposed = dys.transposed, room_to_transpose(x)
    kernels.fp8.cast_tiles(x.contiguous(), x_scales, None, Transposed(x_transposed, scale, dys.rows.scales))
    parts = transposed.split_with_sizes([each.weight.outputs for each in projections])
    found = [PerTensor(_grad_weight(each, x_transposed, scale), None, None, None) for each in parts]
    return grad_input(dys.rows, projections, x) if needs_dx else None, found


def room_to_transpose(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[1], -(-x.shape[0] // MULTIPLE) * MULTIPLE), dtype=FP8)


def room_for(dys: Sequence[Tensor], scales: Tensor) -> tuple[Fp8Rows, Sequence[Tensor]]:
    """Allocate a matrix for the gradients side by side, and return it and each one's columns."""
    widths = [each.shape[1] for each in dys]
    values = dys[0].new_empty((scales.shape[0], sum(widths)), dtype=FP8)
    return Fp8Rows(values, scales), _columns(values, widths)


def grad_input(dys: Fp8Rows, projections: Sequence[Projection], like: Tensor) -> Tensor:
    """Multiply the gradients, side by side, by the weights, one above the other."""
    weights: list[Any] = [each.weight for each in projections]
    inputs = weights[0].inputs
    scales = [each.scales[0] if each.scales else each.to_fp8().scales for each in weights]
    scale = (scales[0] if len(scales) == 1 else torch.cat(scales)).amax()
    transposed, dx = dys.values.new_empty((inputs, dys.values.shape[1])), like.new_empty((like.shape[0], inputs))
    for weight, out in zip(weights, _columns(transposed, [each.outputs for each in weights]), strict=True):
        weight.transpose_to_fp8(scale, out)
    _matmul(dys, Fp8Rows(transposed, scale.expand(inputs).contiguous()), dx)
    return dx


class Pairing(NamedTuple):
    """x's side of the weights' gradients."""

    transposed: Tensor
    scale: Tensor
    """That of both transposed operands."""
    x_scales: Tensor


def pair(x: Tensor, dy_scales: Tensor, x_scales: Tensor | None = None) -> Pairing:
    """Transpose x for `dy.T @ x`, which sums over the tokens, so that they cannot keep scales of their own.

    Dividing a token's x by any number and multiplying its dy by the same changes nothing. So both are brought to the
    geometric mean of their sizes. A token with a huge activation then flushes only what adds next to nothing.
    """
    x_scales = kernels.fp8.row_scales(x) if x_scales is None else x_scales
    pairing = Pairing(room_to_transpose(x), paired_scale(x_scales, dy_scales), x_scales)
    kernels.fp8.cast_tiles(x, x_scales, None, Transposed(*pairing[:2], dy_scales))
    return pairing


def paired_scale(x_scales: Tensor, dy_scales: Tensor) -> Tensor:
    return (x_scales * dy_scales).amax().sqrt_()


def from_gradient(
    projection: Projection, needs: PerTensor, dy: Tensor, scales: Tensor, out: Tensor | None, xa: Any, pairing: Any
) -> tuple[Any, PerTensor]:
    """Do all that reads a contiguous dy: round it into any `out`, and return dxa and the gradients but for A's."""
    lora, dweight, dxa, db = projection.lora, None, None, None
    if lora is not None and is_thin(lora):
        target, out, dtype = None if out is None else Fp8Rows(out, scales), None, tracked(lora.b).dtype
        dxa, db = kernels.fp8.cast_and_multiply(dy, target, lora.b, False, xa if needs.b else None, lora.scale, dtype)
    elif lora is not None:
        dxa, db = grad_xa(projection, dy), factor_gradient(lora.b, dy.T, xa, lora.scale) if needs.b else None
    if needs.weight:
        transposed = room_to_transpose(dy)
        kernels.fp8.cast_tiles(dy, scales, out, Transposed(transposed, pairing.scale, pairing.x_scales))
        dweight = _grad_weight(transposed, pairing.transposed, pairing.scale)
    elif out is not None:
        kernels.fp8.cast_tiles(dy, scales, out)
    return dxa, PerTensor(dweight, grad_bias(dy) if needs.bias else None, None, db)


def is_thin(lora: Lora) -> bool:
    """Tell whether the kernel that rounds can also multiply by a factor of this rank."""
    return lora.a.shape[0] <= tiles.HIGHEST_FP8_RANK


def _matmul(left: Fp8Rows, right: Fp8Rows, out: Tensor) -> None:
    """`out = left @ right.T`."""
    scales = left.scales[:, None], right.scales[None]
    scaled_mm(left.values, right.values.T, *scales, out_dtype=out.dtype, use_fast_accum=True, out=out)


def _grad_weight(dy: Tensor, x: Tensor, scale: Tensor) -> Tensor:
    """Multiply the transposed operands. Hopper's fast accumulator would lose 4% of a sum that 8192 tokens agree on."""
    out = dy.new_empty((dy.shape[0], x.shape[0]), dtype=torch.bfloat16)
    scaled_mm(dy, x.T, scale, scale, out_dtype=out.dtype, use_fast_accum=False, out=out)
    return out


def _columns(matrix: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return [matrix] if len(widths) == 1 else matrix.split_with_sizes(widths, 1)
