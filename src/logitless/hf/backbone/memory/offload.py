"""Having layers' inputs wait in host memory between the forward and the backward pass.

An input is copied out while its layer runs, and back in while the layer above it is in its backward pass. All copies
are on one side stream, so a block of host memory can be handed on as soon as its last copy is queued. The compute
stream waits for a copy before its tensor is freed, so the device's memory is released at the same point in every step.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitless.hf.backbone.memory.budget import MIB, in_units
from logitless.hf.backbone.memory.card import Card

BLOCK = 16 * MIB
"""Blocks of one size serve any length. torch would round each tensor up to a power of two, and cache every size."""


class HostBlocks:
    """Pinned memory, which is slow to allocate and so is kept for the next step."""

    def __init__(self, card: Card, note: Callable[[str], None]) -> None:
        self.card, self._note = card, note
        self.free: list[Tensor] = []
        self.bytes = 0
        self._can_pin = True

    @property
    def in_use(self) -> int:
        return self.bytes - BLOCK * len(self.free)

    def take(self) -> Tensor:
        if self.free:
            return self.free.pop()
        block = self._allocate()
        self.bytes += BLOCK
        return block

    def _allocate(self) -> Tensor:
        if self._can_pin:
            try:
                return self.card.pinned(BLOCK)
            except RuntimeError:
                self._can_pin = False
                self._note(f"host memory cannot be pinned past {in_units(self.bytes)}, so offloading is slower")
        return torch.empty(BLOCK, dtype=torch.uint8, device="cpu")


class Offloaded:
    """A contiguous tensor's values in host memory. `below` is the one that the backward pass needs next."""

    def __init__(self, tensor: Tensor, host: HostBlocks, below: "Offloaded | None") -> None:
        self._card, self._form = host.card, (tensor.shape, tensor.dtype)
        self._below = weakref.ref(below) if below else lambda: None
        self._blocks: list[Tensor] = []
        self._arriving: list[tuple[Tensor, Any]] = []
        weakref.finalize(self, _release, host, self._blocks, self._arriving).atexit = False
        self._blocks.extend(host.take() for _ in range(0, tensor.nbytes, BLOCK))
        self.copied = self._card.copy_aside(self._pairs(tensor))
        """The event before which the tensor must be neither changed nor freed."""

    def fetch(self) -> Tensor:
        self._prefetch()
        tensor, event = self._arriving.pop()
        self._card.wait_for(event)
        if (below := self._below()) is not None:
            below._prefetch()
        return tensor

    def _prefetch(self) -> None:
        if not self._arriving:
            tensor = torch.empty(self._form[0], dtype=self._form[1], device=self._card.device)
            self._arriving.append((tensor, self._card.copy_aside([pair[::-1] for pair in self._pairs(tensor)])))

    def _pairs(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = tensor.detach().view(-1).view(torch.uint8).split(BLOCK)
        return [(block[: len(part)], part) for block, part in zip(self._blocks, parts, strict=True)]


def _release(host: HostBlocks, blocks: list[Tensor], arriving: list[tuple[Tensor, Any]]) -> None:
    host.free += blocks
    for tensor, _ in arriving:
        host.card.abandon(tensor)


def saving_as(tensor: Tensor, offloaded: Offloaded) -> torch.autograd.graph.saved_tensors_hooks:
    """Have checkpointing save `offloaded` in place of `tensor`. Its other arguments are saved as they are."""
    # Autograd keeps these functions for as long as anything that they packed, so they must not hold the tensor.
    identity = _identity(tensor)

    def pack(saved: Tensor) -> Any:
        return offloaded if type(saved) is Tensor and _identity(saved) == identity else saved

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each.fetch() if each is offloaded else each)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
