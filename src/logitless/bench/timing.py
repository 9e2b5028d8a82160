"""Interleaved timing.

A busy GPU slows to stay within its power limit, so a contender's time depends on when it runs and on what ran just
before: after a contender that draws little power, 100 ms of products run up to a tenth faster. Each round therefore
takes one short sample of everyone, in a changing order, and each sample follows an untimed one of its own.
"""

import math
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import torch

T = TypeVar("T")

SAMPLE_MS = 100.0
MAX_CALLS = 20
# A call this long is mostly past what came before it.
SETTLED_MS = 250.0


def round_order(items: Sequence[T], index: int) -> list[T]:
    """Rotation alone would leave each item behind the same neighbour, so odd rounds also run backwards."""
    shift = index // 2 % max(len(items), 1)
    rotated = [*items[shift:], *items[:shift]]
    return rotated[::-1] if index % 2 else rotated


def calls_per_sample(call_ms: float) -> int:
    return min(MAX_CALLS, math.ceil(SAMPLE_MS / max(call_ms, 1e-3)))


def time_each(step: Callable[[], object], calls: int, device: torch.device) -> list[float]:
    """The milliseconds of each of several calls made back to back."""
    if device.type != "cuda":
        return [time_calls(step, 1, device) for _ in range(calls)]
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
    ends[0].record()
    for end in ends[1:]:
        step()
        end.record()
    ends[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(ends)]


def time_calls(step: Callable[[], object], calls: int, device: torch.device, lead_in: bool = False) -> float:
    """Milliseconds a call, over calls made back to back. On a GPU, `lead_in` puts as many untimed ones first."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - began) * 1e3 / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(calls * lead_in):
        step()
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls
