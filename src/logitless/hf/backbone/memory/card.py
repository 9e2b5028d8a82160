"""What a plan asks of CUDA and of the host's memory. Tests put a stand-in for `Card` on the CPU."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from logitless.hf.backbone.memory.segments import make_expandable
from logitless.hf.errors import Unsupported

HOST_SHARE = 3 / 4
"""Of the host's available memory, for all the ranks on it."""
_SECONDS_BETWEEN_READINGS = 1.0
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._read_at, self._reachable, self._total = -_SECONDS_BETWEEN_READINGS, 0, 0
        self._stream: Any = None

    @staticmethod
    def require_device(device: torch.device) -> None:
        if device.type != "cuda":
            raise Unsupported("the model is not on a CUDA device")

    def allocated(self) -> tuple[int, int]:
        """Return the bytes in use, and those in gaps between them, which only smaller tensors can use."""
        # A tenth of the time of `memory_allocated`, which flattens and sorts all the statistics.
        found = torch.cuda.memory_stats_as_nested_dict(self.device)
        return found["allocated_bytes"]["all"]["current"], found["inactive_split_bytes"]["all"]["current"]

    def defragment(self) -> bool:
        """Prepare the allocator for a call that fills the card. Tell whether that serves all later calls too."""
        torch.cuda.empty_cache()
        return make_expandable(self.device)

    def capacity(self) -> int:
        """Return what torch's allocator could reserve: the card less what others hold, and within any cap."""
        if time.monotonic() - self._read_at >= _SECONDS_BETWEEN_READINGS:  # The driver can take long to answer.
            free, self._total = torch.cuda.mem_get_info(self.device)
            self._read_at, self._reachable = time.monotonic(), free + torch.cuda.memory_reserved(self.device)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(self.device)
        return min(self._reachable, int(share * self._total))

    def random_state(self) -> list[int]:
        return torch.cuda.get_rng_state(self.device).tolist()

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy_aside(self, pairs: list[tuple[Tensor, Tensor]]) -> Any:
        """Copy into each pair's first tensor on the side stream, after the work so far. Return the event of the end."""
        self._stream = self._stream or torch.cuda.Stream(self.device)
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        """Have later work wait. The host does not."""
        torch.cuda.current_stream(self.device).wait_event(event)

    def abandon(self, tensor: Tensor) -> None:
        """Keep the allocator from reusing a tensor that nobody will wait for, until the side stream is done with it."""
        tensor.record_stream(self._stream)


def host_room(held: int) -> int:
    """Return the most host memory that this process may offload to, of which it has `held` bytes already."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    available = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            available = min(available, int(path.read_text()) - ranks * psutil.Process().memory_info().rss)
    return max(held, int(HOST_SHARE * (available / ranks + held)))
