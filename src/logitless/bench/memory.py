"""The most tensor memory that a call holds at once, beyond what was held before it."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch

T = TypeVar("T")

MIB = 2**20


def with_peak_bytes(call: Callable[[], T], device: torch.device) -> tuple[T, int]:
    # Collecting an earlier call's garbage in the middle of this one would hide part of its peak.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _with_gpu_peak_bytes(call, device) if device.type == "cuda" else _with_cpu_peak_bytes(call)
    finally:
        if collecting:
            gc.enable()


def _with_gpu_peak_bytes(call: Callable[[], T], device: torch.device) -> tuple[T, int]:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = call()
    return result, torch.cuda.max_memory_allocated(device) - before


def _with_cpu_peak_bytes(call: Callable[[], T]) -> tuple[T, int]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.
    # The CPU allocator keeps no statistics, but it tells the profiler of every allocation and release.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(accumulate((event.nbytes() for event in events), initial=0))
