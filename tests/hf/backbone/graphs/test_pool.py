"""The real pool's own logic, against a made-up `torch.cuda` that behaves as torch 2.11's source says."""

import contextlib
import gc
import itertools
import types

import pytest
import torch

from logitless.hf.backbone.graphs import pool as pools

GIB = 2**30


class Cuda:
    def __init__(self):
        self.reserved, self.allocated, self.peak = 10 * GIB, 8 * GIB, 12 * GIB
        self.generator_is_capturing = self.is_broken = False
        self.modes, self.released = [], []
        self.graph_pool_handle = itertools.count().__next__
        self.Stream = lambda device, streams=itertools.cycle([0, 0, 1]): next(streams)  # noqa: B008
        self.CUDAGraph = lambda: types.SimpleNamespace(capture_begin=self.begin, capture_end=self.end)
        self.device = self.stream = contextlib.nullcontext
        self.synchronize = self.empty_cache = lambda *_: None
        self.memory_reserved = lambda device: self.reserved
        self.memory_allocated = lambda device: self.allocated
        self.max_memory_allocated = lambda device: self.peak
        self.mem_get_info = lambda device: (24 * GIB - self.reserved, 24 * GIB)
        self.get_device_properties = lambda device: types.SimpleNamespace(total_memory=24 * GIB)

    def begin(self, pool, capture_error_mode):
        self.generator_is_capturing, self.is_broken = True, False
        self.modes.append(capture_error_mode)

    def end(self):
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.generator_is_capturing = False


@pytest.fixture
def cuda(monkeypatch):
    made = Cuda()
    for name, value in vars(made).items():
        if callable(value):
            monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda _, pool: made.released.append(pool), raising=False)
    monkeypatch.setattr(pools, "raw_stream", lambda index: 0)
    monkeypatch.setattr(pools, "_POOLS", type(pools._POOLS)())
    return made


def test_a_capture_lets_other_threads_work_and_collects_no_garbage(cuda):
    collects = []
    pools.Pool(torch.device("cpu")).capture(lambda: collects.append(gc.isenabled()))
    assert collects == [False] and gc.isenabled() and set(cuda.modes) == {"thread_local"}


def test_no_two_pools_share_a_stream_and_so_a_workspace(cuda):
    both = [pools.Pool(torch.device("cpu")) for _ in range(2)]
    assert [each._capture_stream for each in both] == [0, 1]


def test_a_broken_capture_frees_the_generator_and_its_memory(cuda):
    pool = pools.Pool(torch.device("cpu"))
    handle = pool._handle
    with pytest.raises(RuntimeError, match="previous error"):
        pool.capture(lambda: setattr(cuda, "is_broken", True))
    assert not cuda.generator_is_capturing and cuda.released == [handle] and gc.isenabled()


def test_the_limit_leaves_half_of_what_is_free_at_the_peak(cuda):
    pool = pools.Pool(torch.device("cpu"))
    pool.capture(lambda: setattr(cuda, "reserved", 11 * GIB))
    assert (pool.bytes, pool.spare()) == (GIB, 15 * GIB)
    assert (pool.limit(0), pool.limit(4 * GIB)) == (6 * GIB, 4 * GIB)


def test_an_outgrown_buffer_stays_with_those_who_have_it(cuda):
    pool = pools.Pool(torch.device("cpu"))
    small, same, large = (pool.buffer("hidden", (rows, 4), torch.float32) for rows in (8, 4, 9))
    assert small.data_ptr() == same.data_ptr() != large.data_ptr() and pool.bytes == 4 * 4 * (8 + 16)
