"""How a projection multiplies by its weight. Each way of storing a weight is one class with this interface."""

from typing import Any, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from logitless.kernels import layers as kernels
from logitless.kernels.layers.types import Fp8Rows, Transposed
from logitless.ops.backend import is_readable


class Weight(Protocol):
    """A matrix `[outputs, inputs]`. Its methods run inside an autograd Function, on tensors of one dtype."""

    @property
    def tensor(self) -> Any:
        """What autograd tracks and saves."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    def with_tensor(self, tensor: Tensor | None) -> "Weight":
        """Return the same kind of weight around another tensor, or around none while autograd keeps it."""

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Map `x` `[..., inputs]` to `[..., outputs]`."""

    def grad_input(self, dy: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Map `dy` `[tokens, outputs]` to `[tokens, inputs]`, and add `add_to`, which may be overwritten."""

    def grad_weight(self, dy: Tensor, x: Tensor) -> Tensor:
        """Return the gradient of `tensor`. Called only if that requires one."""

    def to_fp8(self) -> Fp8Rows:
        """Round the matrix as it is now."""

    def transpose_to_fp8(self, scale: Tensor, out: Tensor) -> None:
        """Fill `out` `[inputs, outputs]` with FP8 values of that one scale."""


class Dense(NamedTuple):
    tensor: Any

    @property
    def outputs(self) -> int:
        return self.tensor.shape[0]

    @property
    def inputs(self) -> int:
        return self.tensor.shape[1]

    def with_tensor(self, tensor: Tensor | None) -> "Dense":
        return Dense(tensor)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.tensor, bias)

    def grad_input(self, dy: Tensor, add_to: Tensor | None = None) -> Tensor:
        if add_to is None:
            return dy @ self.tensor
        # A batch of gradients, or one that is a subclass, has no matmul in place.
        return add_to.addmm_(dy, self.tensor) if is_readable(dy) else add_to + dy @ self.tensor

    def grad_weight(self, dy: Tensor, x: Tensor) -> Tensor:
        return dy.T @ x

    def to_fp8(self) -> Fp8Rows:
        return kernels.fp8.cast_rows(self.tensor.contiguous())

    def transpose_to_fp8(self, scale: Tensor, out: Tensor) -> None:
        kernels.fp8.cast_tiles(self.tensor.contiguous(), None, None, Transposed(out, scale))
