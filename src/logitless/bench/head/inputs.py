"""Synthetic inputs that behave like a trained model's: logits of deviation 6, and targets drawn from their softmax.

Flat logits or uniform targets would hide the cost of rounding the logits, and would mislead any kernel that skips
small probabilities.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logitless.bench.head.shapes import Shape
from logitless.ops.checks import IGNORE_INDEX

LOGIT_DEVIATION = 6.0
CHUNK_ELEMENTS = 2**28


@dataclass(frozen=True)
class Inputs:
    hidden: Tensor
    weight: Tensor
    target: Tensor
    upstream: Tensor | None = None  # a weight on each token's loss
    teacher: Any = ()  # its hidden states and weight


def row_chunks(tokens: int, vocab: int) -> Iterator[slice]:
    """Yield runs of rows whose fp32 logits take at most 1 GiB."""
    rows = max(1, CHUNK_ELEMENTS // vocab)
    return (slice(start, start + rows) for start in range(0, tokens, rows))


def make_inputs(shape: Shape, dtype: torch.dtype, device: torch.device, ignored: float = 0.0) -> Inputs:
    """Make the same tensors on every call. `ignored` is the share of labels, at random places, with no loss."""
    generator = torch.Generator(device).manual_seed(0)
    hidden = torch.randn(shape.tokens, shape.hidden, generator=generator, device=device).to(dtype)
    weight = torch.randn(shape.vocab, shape.hidden, generator=generator, device=device)
    weight = weight.mul_(LOGIT_DEVIATION / shape.hidden**0.5).to(dtype)
    target = torch.empty(shape.tokens, dtype=torch.int64, device=device)
    for rows in row_chunks(shape.tokens, shape.vocab):
        probabilities = torch.softmax(hidden[rows] @ weight.T, dim=1, dtype=torch.float32)
        target[rows] = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
    places = torch.randperm(shape.tokens, generator=generator, device=device)
    target[places[: int(ignored * shape.tokens)]] = IGNORE_INDEX
    return Inputs(hidden, weight, target)


def half_ignored(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    return make_inputs(shape, dtype, device, ignored=0.5)


def with_upstream(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    upstream = torch.rand(shape.tokens, generator=torch.Generator(device).manual_seed(1), device=device)
    return replace(make_inputs(shape, dtype, device), upstream=2 * upstream)


def with_teacher(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    """Add a teacher of the same size that agrees in part: its logits differ by about a third of their deviation."""
    inputs, generator = make_inputs(shape, dtype, device), torch.Generator(device).manual_seed(1)
    noise = torch.randn(inputs.hidden.shape, generator=generator, device=device)
    return replace(inputs, teacher=((inputs.hidden + noise / 3).to(dtype), inputs.weight.clone()))
