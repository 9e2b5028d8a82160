"""A frozen weight of 4-bit codes. It is decoded for each matmul, into memory that is free again straight after."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.kernels import layers as kernels
from logitless.kernels.layers.types import Blocks, Fp8Rows
from logitless.ops.layers.weights import Dense


class FourBit(NamedTuple):
    blocks: Blocks
    shape: torch.Size
    dtype: torch.dtype | None
    """That of the matmuls, if it is fixed. Their results come back in the dtype of their inputs."""
    original_dtype: torch.dtype
    """That of the weight before it was quantised, to which bitsandbytes' backward pass rounds it."""
    tensor: None = None
    """Autograd is given nothing, so that offloading does not copy the codes."""

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int:
        return self.shape[1]

    def with_tensor(self, tensor: Tensor | None) -> "FourBit":
        return self

    def decode(self, dtype: torch.dtype) -> Tensor:
        out = self.blocks.codes.new_empty(self.shape, dtype=dtype)
        kernels.four_bit.decode(self.blocks, out)
        return out

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.dtype or x.dtype
        if bias is not None and bias.dtype is not dtype:
            bias = bias.to(dtype)
        if x.dtype is dtype:
            return F.linear(x, self.decode(dtype), bias)
        return F.linear(x.to(dtype), self.decode(dtype), bias).to(x.dtype)

    def grad_input(self, dy: Tensor, add_to: Tensor | None = None) -> Tensor:
        dtype, original = self.dtype or dy.dtype, self.original_dtype
        weight = self.decode(dtype) if original in (dtype, torch.float32) else self.decode(original).to(dtype)
        if dy.dtype is dtype:
            return Dense(weight).grad_input(dy, add_to)
        dx = (dy.to(dtype) @ weight).to(dy.dtype)
        return dx if add_to is None else add_to + dx

    def grad_weight(self, dy: Tensor, x: Tensor) -> Tensor:
        raise TypeError("4-bit codes have no gradient")

    def to_fp8(self) -> Fp8Rows:
        return kernels.four_bit.decode_to_fp8(self.blocks, self.shape)

    def transpose_to_fp8(self, scale: Tensor, out: Tensor) -> None:
        kernels.four_bit.decode_transposed(self.blocks, scale, out)
