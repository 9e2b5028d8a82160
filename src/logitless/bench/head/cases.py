"""What is measured. A case is data: its inputs, its contenders and the reference that they must match."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from logitless.bench.head.contenders import CROSS_ENTROPY, Contender
from logitless.bench.head.inputs import Inputs, half_ignored, make_inputs, with_teacher, with_upstream
from logitless.bench.head.reference import Outputs, head_reference
from logitless.bench.head.score_contenders import DIVERGENCE, ENTROPY, LOG_PROBS, SFT, TIGHT
from logitless.bench.head.shapes import Shape

Step = Callable[[], Outputs]


def every_shape(shapes: Sequence[Shape]) -> list[Shape]:
    return list(shapes)


def few_tokens(shapes: Sequence[Shape]) -> list[Shape]:
    return [replace(shapes[0], tokens=1024)]


def growing_tokens(shapes: Sequence[Shape]) -> list[Shape]:
    return [replace(shapes[0], tokens=shapes[0].tokens * factor) for factor in (1, 8, 10)]


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    inputs: Callable[[Shape, torch.dtype, torch.device], Inputs] = make_inputs
    contenders: Mapping[str, Contender] = field(default_factory=lambda: CROSS_ENTROPY)
    reference: Callable[[Inputs], Outputs] = head_reference
    default_contenders: tuple[str, ...] = ("logitless",)
    shapes: Callable[[Sequence[Shape]], list[Shape]] = every_shape
    gradients: tuple[str, ...] = ("dX", "dW")
    dtype: torch.dtype | None = None
    loss_scale: float = 1.0
    rounds: int = 5


def _against_all(name: str, title: str, contenders: Mapping[str, Contender], **fields: Any) -> Case:
    return Case(name, title, contenders=contenders, default_contenders=tuple(contenders), **fields)


# Neighbours with the same inputs share one reference, so they stay together.
CASES = {
    case.name: case
    for case in (
        Case("train", "Forward and backward", default_contenders=tuple(CROSS_ENTROPY)),
        Case(
            "frozen",
            "Frozen head, against two products",
            default_contenders=("logitless", "logitless-fp8"),
            gradients=("dX",),
        ),
        Case("eval", "Evaluation, against one product", gradients=()),
        _against_all("tight", "Forward and backward, in the memory of Liger's default", TIGHT),
        _against_all("sft", "Mean of log-probs, with entropy", SFT),
        _against_all("entropy", "Log-probs and entropy without gradients, against one product", ENTROPY, gradients=()),
        _against_all("log-probs", "Log-probs, any upstream gradient", LOG_PROBS, inputs=with_upstream),
        _against_all(
            "log-probs-frozen",
            "Log-probs of a frozen head, against two products",
            LOG_PROBS,
            inputs=with_upstream,
            gradients=("dX",),
        ),
        _against_all("divergence", "JSD from a teacher, against four products", DIVERGENCE, inputs=with_teacher),
        Case("ignored", "Half the labels ignored, against the dense floor", inputs=half_ignored),
        Case("fp16", "Forward and backward with a loss scale", dtype=torch.float16, loss_scale=2.0**14),
        Case("small", "1024 tokens", shapes=few_tokens, default_contenders=("logitless", "eager")),
        Case("scaling", "Growing numbers of tokens", shapes=growing_tokens, rounds=3),
    )
}
