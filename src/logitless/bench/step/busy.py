"""How long a GPU works during a call, by torch's profiler. For the rest of a step it waits for the host."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

from logitless.bench.results import Row

KERNELS_KEPT, NAME_LENGTH = 20, 120


@contextmanager
def busy_time_noted(row: Row) -> Iterator[None]:
    """Fill in the row's `busy_ms` and `kernels_ms` from what the GPU does within the block."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        yield
        torch.cuda.synchronize()
    # The raw events: building the profiler's own tree of them takes longer than the step.
    events = trace.profiler.kineto_results.events()
    spans, totals = [], Counter[str]()
    for event in events:
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            spans.append((event.start_ns(), event.start_ns() + event.duration_ns()))
            totals[event.name()[:NAME_LENGTH]] += event.duration_ns()
    row.busy_ms = covered(spans) / 1e6 if spans else None
    row.kernels_ms = {name: round(total / 1e6, 2) for name, total in totals.most_common(KERNELS_KEPT)}


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """Return the length of the union of (start, end) spans, so that work on two streams at once counts once."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
