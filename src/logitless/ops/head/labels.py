"""The labels, and the one read from the device that a step needs.

Dropping ignored tokens makes the matmuls' sizes depend on the labels, so the host must learn their count.
The same read brings the labels' range, which turns a bad label into an exception and not a device-side assert.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from logitless.ops.checks import IGNORE_INDEX


class SpeculationFailed(Exception):
    """Some token is ignored after all."""


class Speculation(NamedTuple):
    """The assumption that no token is ignored, as in pre-training.

    Waiting for the labels leaves the device idle until the host has launched its first matmul, about a
    millisecond. A kernel that can read `holds` on the device is launched before the wait instead.
    """

    holds: Tensor
    confirm: Callable[[], None]  # waits for the labels, and raises `SpeculationFailed` or a bad label's error


@dataclass(frozen=True)
class ValidTokens:
    """The tokens that are not ignored."""

    labels: Tensor
    index: Tensor | None  # their flat positions; None if that is all of them
    shape: torch.Size
    speculation: Speculation | None = None

    def take(self, values: Tensor) -> Tensor:
        """Select the valid tokens' entries: from [*shape, ...] to [valid, ...]."""
        values = values.reshape(self.shape.numel(), *values.shape[len(self.shape) :])
        return values if self.index is None else values[self.index]

    def spread(self, values: Tensor) -> Tensor:
        """Undo `take`, with 0 for ignored tokens."""
        if self.index is not None:
            values = values.new_zeros((self.shape.numel(), *values.shape[1:])).index_copy_(0, self.index, values)
        return values.view((*self.shape, *values.shape[1:]))


class Targets:
    """Starts copying the labels' count and range to the host. Made early, they have arrived when the head runs."""

    def __init__(self, labels: Tensor, ignore_index: int = IGNORE_INDEX) -> None:
        if not isinstance(labels, Tensor):
            raise TypeError(f"target must be a tensor, got {type(labels).__name__}")
        if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
            raise TypeError(f"target must hold integer token ids, got {labels.dtype}")
        if not isinstance(ignore_index, int) or isinstance(ignore_index, bool):
            raise TypeError(f"ignore_index must be an int, got {ignore_index!r}")
        self.labels, self.ignore_index = labels, ignore_index
        self._arrival: torch.cuda.Event | None = None
        if not torch.compiler.is_compiling():
            self._start()

    def _start(self) -> None:
        self._flat = self.labels.reshape(-1).long().contiguous()
        self._mask = self._flat != self.ignore_index
        counted = self._flat * self._mask if len(self._flat) else self._flat.new_zeros(1)
        self._summary = torch.stack([self._mask.sum(), *counted.aminmax()])
        if self._summary.is_cuda:
            self._summary = self._summary.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(self.labels.device).record_event()

    def is_under_way(self) -> bool:
        return self._arrival is not None and not self._arrival.query()

    def speculate(self, vocab: int, device: torch.device) -> ValidTokens:
        """Take every token as valid, without waiting to see whether that is right."""

        def confirm() -> None:
            if self._count(vocab) < len(self._flat):
                raise SpeculationFailed

        speculation = Speculation(self._mask.all().to(device, torch.int32), confirm)
        return ValidTokens(self._flat.to(device), None, self.labels.shape, speculation)

    def valid_tokens(self, vocab: int, device: torch.device) -> ValidTokens:
        if not hasattr(self, "_summary"):  # made inside a compiled region and used outside it
            self._start()
        count, labels = self._count(vocab), self._flat.to(device)
        if count == len(labels):
            return ValidTokens(labels, None, self.labels.shape)
        index = _positions(self._mask.to(device), count)
        return ValidTokens(labels[index], index, self.labels.shape)

    def count(self) -> int:
        """Wait for the number of labels that are not ignored."""
        return self._read_summary()[0]

    def _read_summary(self) -> list[int]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._summary.tolist()

    def _count(self, vocab: int) -> int:
        count, lowest, highest = self._read_summary()
        if lowest < 0 or highest >= vocab:
            raise ValueError(self._describe_bad_label(vocab))
        return count

    def _describe_bad_label(self, vocab: int) -> str:
        bad = (self._mask & ((self._flat < 0) | (self._flat >= vocab))).view(self.labels.shape)
        position = bad.nonzero()[0].tolist()
        return (
            f"label {self.labels[tuple(position)].item()} at position {position} is out of range: "
            f"labels must be in [0, {vocab - 1}] or equal ignore_index={self.ignore_index} "
            f"({int(bad.sum())} of {bad.numel()} are not)"
        )


def _positions(mask: Tensor, count: int) -> Tensor:
    # Plain nonzero would wait for the device to learn the count again.
    return (torch.nonzero_static(mask, size=count) if mask.is_cuda else mask.nonzero()).view(-1)
