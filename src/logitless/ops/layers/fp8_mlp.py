"""`mlp_forward` and `mlp_backward` for a down projection in FP8. The gating kernels find the wide operands' scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitless.kernels import tiles
from logitless.kernels.layers import fp8 as kernel
from logitless.kernels.layers import glu_fp8
from logitless.kernels.layers.types import FP8, LEAST_SCALE, Fp8Rows, LoraOutput, Transposed
from logitless.ops.layers import fp8, glu
from logitless.ops.layers.lora import factor_gradient
from logitless.ops.layers.parameters import tracked
from logitless.ops.layers.projection import Lora, PerTensor, Projection, grad_a, grad_product, rows, times_a, with_lora

_NOTHING = PerTensor(False, False, False, False)


def forward(gate_up: Sequence[LoraOutput], down: Projection, activation: str, notes: list[Tensor] | None) -> LoraOutput:
    """`notes` that hold x's scales get the rest of what `backward_to_rounded` needs, if the kernel finds it."""
    like, lora = gate_up[0].base, down.lora
    is_narrow = down.weight.inputs <= tiles.WIDEST_FP8_GLU
    if is_narrow and lora is None and all(each.xa is None for each in gate_up):
        rounded, factors = glu_fp8.forward(*_bases(gate_up), activation)
        if notes:
            notes += rounded.scales, factors
        return LoraOutput(fp8.multiply(rounded, down, like))
    scales = _new_scales(like)
    product = rows(glu.product(gate_up, activation, scales))
    rounded, _ = fp8.room_for([product], scales)
    xa: Tensor | None
    if lora is not None and _is_fused(lora):
        xa, _ = kernel.cast_and_multiply(product, rounded, lora.a, True, None, 1.0)
    else:
        xa = None if lora is None else times_a(product, lora)
        kernel.cast_tiles(product, scales, rounded.values)
    del product
    return with_lora(fp8.multiply(rounded, down, like), None if xa is None else xa.view(*like.shape[:-1], -1), down)


def backward(
    gate_up: Sequence[LoraOutput],
    down: Projection,
    activation: str,
    dy: Tensor,
    needs: PerTensor,
    reuse_inputs: bool,
    scales: list[Any] | None,
) -> tuple[list[Tensor], PerTensor]:
    like, lora, dy = gate_up[0].base, down.lora, dy.contiguous()
    dout, dxa, dy_scales = _grad_product(down, dy, like.shape[:-1])
    product_scales, wanted = _new_scales(like) if needs.weight else None, needs.weight or needs.a or needs.b
    dscales = None if scales is None else _new_scales(like)
    options = {"reuse_inputs": reuse_inputs, "reuse_dout": True, "recompute_output": wanted}
    dgate_up, product = glu.gradients(gate_up, dout, activation, scales=(dscales, product_scales), **options)
    if scales is not None and dscales is not None:
        scales.append(dscales)
    pairing = fp8.pair(rows(product), dy_scales, product_scales) if needs.weight else None
    _, grads = fp8.from_gradient(down._replace(lora=None), needs, dy, dy_scales, None, None, pairing)
    if lora is None or not (needs.a or needs.b):
        return dgate_up, grads
    if _is_fused(lora):
        other, dtype = dxa if needs.a else None, tracked(lora.a).dtype
        xa, da = kernel.cast_and_multiply(rows(product), None, lora.a, True, other, 1.0, dtype)
    else:
        xa, da = times_a(rows(product), lora), grad_a(lora, rows(product) if needs.a else None, dxa, False)[1]
    return dgate_up, grads._replace(a=da, b=factor_gradient(lora.b, dy.T, xa, lora.scale) if needs.b else None)


def backward_to_rounded(
    gate_up: Sequence[LoraOutput], down: Projection, activation: str, dy: Tensor, needs: PerTensor, notes: list[Tensor]
) -> tuple[fp8.Rounded, PerTensor]:
    """Compute `backward` for a full fine-tune. `notes` are the row scales of x and of the product, and the factors."""
    (x_scales, scales, factors), dy = notes, dy.contiguous()
    dout, _, dy_scales = _grad_product(down, dy, dy.shape[:1])
    dscales = kernel.row_scales(dout.base).mul_(factors).clamp_(min=LEAST_SCALE)
    both = Fp8Rows(dy.new_empty((dy.shape[0], 2 * down.weight.inputs), dtype=FP8), dscales)
    d = fp8.Rounded(both, Transposed(fp8.room_to_transpose(both.values), fp8.paired_scale(x_scales, dscales), x_scales))
    pairing = fp8.Pairing(fp8.room_to_transpose(dout.base), fp8.paired_scale(scales, dy_scales), scales)
    product = scales, Transposed(pairing.transposed, pairing.scale, dy_scales)
    glu_fp8.backward(*_bases(gate_up), dout.base, activation, d, product)
    del dout
    return d, fp8.from_gradient(down, needs, dy, dy_scales, None, None, pairing)[1]


def _bases(gate_up: Sequence[LoraOutput]) -> tuple[Tensor, Tensor]:
    gate, up = glu.gate_and_up(gate_up)
    return gate.base, up.base


def _new_scales(like: Tensor) -> Tensor:
    """Make the zeros that a gating kernel raises, one for each row of `like`."""
    return like.new_zeros(like.shape[:-1].numel(), dtype=torch.float32)


def _grad_product(down: Projection, dy: Tensor, tokens: torch.Size) -> tuple[LoraOutput, Any, Tensor]:
    """Return the gradients of the product and of down's xa, and dy's scales."""
    if down.lora is None:
        rounded, dxa = kernel.cast_rows(dy), None
    else:
        rounded = fp8.room_for([dy], kernel.row_scales(dy))[0]
        dxa, _ = fp8.from_gradient(down, _NOTHING, dy, rounded.scales, rounded.values, None, None)
    return grad_product(down, fp8.grad_input(rounded, [down], dy), dxa, tokens), dxa, rounded.scales


def _is_fused(lora: Lora) -> bool:
    return lora.dropout is None and fp8.is_thin(lora)
