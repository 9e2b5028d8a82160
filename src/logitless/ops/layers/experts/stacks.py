"""One projection of every expert, and the order in which the tokens meet the experts."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.kernels import layers as kernels
from logitless.kernels.layers.experts_types import Routing
from logitless.ops.layers.four_bit import FourBit


class Stack(NamedTuple):
    """Expert e maps x to `x @ (weight[e] + scale * b[e] @ a[e]).T + bias[e]`. The tensors come first."""

    weight: Any
    """`[experts, outputs, inputs]`, or None where `codes` holds it."""
    bias: Any = None
    a: Any = None
    """`[experts, rank, inputs]`."""
    b: Any = None
    """`[experts, outputs, rank]`."""
    scale: float = 1.0
    transposed: bool = False
    """Whether the weight is stored as `[experts, inputs, outputs]`. A view would outlive ZeRO-3's release of it."""
    codes: FourBit | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """Return the numbers of experts, outputs and inputs."""
        experts, first, second = (self.weight if self.codes is None else self.codes).shape
        return (experts, second, first) if self.transposed else (experts, first, second)

    @property
    def tensors(self) -> tuple[Any, ...]:
        """Return the fields that autograd sees."""
        return self.weight, self.bias, self.a, self.b

    def with_tensors(self, tensors: Iterable[Any]) -> "Stack":
        return Stack._make((*tensors, self.scale, self.transposed, self.codes))

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """Return the weight as `[experts, outputs, inputs]`, decoded to `dtype` if it has 4 bits."""
        weight = self.weight if self.codes is None else self.codes.decode(dtype)
        return weight.mT if self.transposed else weight


TENSORS = 4
"""The length of `Stack.tensors`."""


def route(chosen: Tensor, experts: int, for_kernels: bool) -> Routing:
    """Sort the slots of `chosen` `[tokens, top_k]` by expert, without reading anything from the device."""
    # Indices that name no expert go last. A radix sort makes one pass for each byte of its keys.
    keys = chosen.clamp(-1, experts).remainder(experts + 1).to(torch.int16 if experts < 2**15 else torch.int32)
    ranked, slots = keys.flatten().sort(stable=True)
    if for_kernels:
        return kernels.experts.index(ranked, slots, chosen.shape[1], experts)
    starts = torch.searchsorted(ranked, torch.arange(experts + 1, dtype=keys.dtype, device=keys.device), out_int32=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=slots.device))
    return Routing(slots, rows.view(chosen.shape), starts)
