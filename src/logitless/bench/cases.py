"""What is measured. A case is data: its inputs, its floor, its contenders and the reference that they must match."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from logitless.bench.contenders import CROSS_ENTROPY, Contender
from logitless.bench.floor import product_floor
from logitless.bench.inputs import Inputs, make_inputs
from logitless.bench.reference import Outputs, cross_entropy_reference
from logitless.bench.shapes import Shape

Step = Callable[[], Outputs]


def every_shape(shapes: Sequence[Shape]) -> list[Shape]:
    return list(shapes)


def few_tokens(shapes: Sequence[Shape]) -> list[Shape]:
    return [replace(shapes[0], tokens=1024)]


def growing_tokens(shapes: Sequence[Shape]) -> list[Shape]:
    return [replace(shapes[0], tokens=shapes[0].tokens * factor) for factor in (1, 8, 10)]


def half_ignored(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    return make_inputs(shape, dtype, device, ignored=0.5)


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    inputs: Callable[[Shape, torch.dtype, torch.device], Inputs] = make_inputs
    floor: Callable[[Inputs, Sequence[str]], Step] = product_floor
    contenders: Mapping[str, Contender] = field(default_factory=lambda: CROSS_ENTROPY)
    reference: Callable[[Inputs], Outputs] = cross_entropy_reference
    default_contenders: tuple[str, ...] = ("logitless",)
    shapes: Callable[[Sequence[Shape]], list[Shape]] = every_shape
    gradients: tuple[str, ...] = ("dX", "dW")
    dtype: torch.dtype | None = None
    loss_scale: float = 1.0
    rounds: int = 5


# Neighbours with the same inputs share one reference, so the first three stay together.
CASES = {
    case.name: case
    for case in (
        Case("train", "Forward and backward", default_contenders=tuple(CROSS_ENTROPY)),
        Case("frozen", "Frozen head, against two products", gradients=("dX",)),
        Case("eval", "Evaluation, against one product", gradients=()),
        Case("ignored", "Half the labels ignored, against the dense floor", inputs=half_ignored),
        Case("fp16", "Forward and backward with a loss scale", dtype=torch.float16, loss_scale=2.0**14),
        Case("small", "1024 tokens", shapes=few_tokens, default_contenders=("logitless", "eager")),
        Case("scaling", "Growing numbers of tokens", shapes=growing_tokens, rounds=3),
    )
}
