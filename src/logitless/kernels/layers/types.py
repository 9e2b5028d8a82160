"""The operands of the layer kernels that are more than one tensor. This file needs no Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LEAST_SCALE = 1e-18
"""That of a row of zeros. The product of two is still a normal fp32 number."""


class LoraOutput(NamedTuple):
    """`base + xa @ lora_b.T * scale`, not yet added. `xa` is `[..., rank]` and `lora_b` is `[width, rank]`."""

    base: Tensor
    xa: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0

    def halves(self) -> list["LoraOutput"]:
        halves = (None, None) if self.lora_b is None else self.lora_b.chunk(2)
        return [
            LoraOutput(base, self.xa, lora_b, self.scale)
            for base, lora_b in zip(self.base.chunk(2, -1), halves, strict=True)
        ]


class Fp8Rows(NamedTuple):
    """A matrix in FP8, whose row r stands for `values[r] * scales[r]`. The scales are fp32."""

    values: Tensor
    scales: Tensor


class Transposed(NamedTuple):
    """Where a transposed copy goes, and how it is scaled."""

    out: Tensor
    """`[width, height]`, with contiguous rows. If it is wider, the rest is filled with zeros."""
    scale: Tensor
    """The one scale."""
    partner: Tensor | None = None
    """The other operand's row scales. Row t is also multiplied by sqrt(partner[t] / scales[t]), which that undoes."""


def new_fp8_rows(like: Tensor) -> Fp8Rows:
    """Allocate a row for each token of `like` `[..., width]`."""
    height = like.numel() // like.shape[-1]
    return Fp8Rows(like.new_empty((height, like.shape[-1]), dtype=FP8), like.new_empty(height, dtype=torch.float32))


class Dropout(NamedTuple):
    """One mask, which the kernels compute from its seed wherever they need it."""

    p: float
    """The share that is dropped, above 0 and below 1."""
    seed: Tensor
    """Three random int32s on the device."""


class Rotation(NamedTuple):
    """The form that a rotary embedding takes."""

    heads_first: bool
    """`[batch, heads, length, width]` rather than `[batch, length, heads, width]`."""
    interleaved: bool
    """Whether a channel of the input is paired with its neighbour, and not with the one half way along."""
    dtypes: tuple[torch.dtype, ...]
    """Of the results."""
    stepwise: bool = False
    """Round the two products to that dtype before adding them."""
    regroups: bool = False
    """Whether neighbours in the input come out half way apart, as in DeepSeek-V3."""
    per_pair: bool = False
    """Whether cos and sin have one entry for each pair, and not one for each channel of the output."""


class Blocks(NamedTuple):
    """A matrix of 4-bit codes in bitsandbytes' layout. Entry i is `levels[code i] * absmax[i // size]`."""

    codes: Tensor
    """Two in a byte, the first in the high bits, and stored as any dtype."""
    levels: Tensor
    absmax: Tensor
    size: int
    nested: tuple[Tensor, Tensor, Tensor, int] | tuple[None, None, None, None] = (None, None, None, None)
    """Where `absmax` holds 8-bit codes: their levels, their own absmax, an offset to add, and their blocks' size."""
