"""Measuring the peak memory of a call, on a CPU or a GPU."""

import gc

import torch
from torch.profiler import ProfilerActivity, profile

from tests.ops.setups import DEVICE

MIB = 2**20


def peak_bytes(function):
    if DEVICE.type == "cuda":
        # The BLAS library takes its workspace once. The result is kept, as autograd's thread may let go of it late.
        _first = function()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return changes.cumsum(0).max().item()
