"""The memory that a model's graphs share, and every call of CUDA.

No recording keeps a tensor in the pool: each writes its results to buffers outside it. So any graph may follow any
other, as long as none comes between a forward and its backward.
"""

import gc
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitless.compat.cuda import end_capture, raw_stream
from logitless.hf.errors import Unsupported

LARGEST_SHARE = 1 / 4
"""Of the card's memory."""
_POOLS: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = self.current_stream()
        self.bytes = 0
        """What the graphs and the buffers have reserved."""
        self.allowance: int | None = None
        """The most that a memory plan lets them reserve. Its eager calls make do with the rest, whatever their peak."""
        self.owner: Callable[[], Any] = lambda: None
        """A weak reference to the forward whose activations are in the pool, until its backward."""
        self._buffers: dict[Any, Tensor] = {}
        with torch.inference_mode(False):  # torch makes tensors for the generator, and fills them at each replay.
            self._open()

    @staticmethod
    def require_device(device: torch.device) -> None:
        if device.type != "cuda" or torch.version.hip:
            raise Unsupported("the model is not on an NVIDIA GPU")

    @staticmethod
    def free_cache() -> None:
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()

    def _open(self) -> None:
        """See to it that cuBLAS's workspace for our stream is made within the pool.

        Newer versions of torch free that workspace with any graph of the stream, and only the pool outlives them all.
        So the stream is no other pool's, runs nothing but captures, and first loses any workspace that it has.
        """
        taken = [pool._capture_stream for pool in _POOLS]
        streams = (torch.cuda.Stream(self.device) for _ in range(64))  # torch hands out a few in turn.
        if (stream := next((each for each in streams if each not in taken), None)) is None:
            raise Unsupported("too many models have graphs")
        self._capture_stream: torch.cuda.Stream = stream
        self._capture_nothing()
        self._anchor = self._capture_nothing()  # A pool cannot be used again once its last graph is gone.
        _POOLS.add(self)

    def _capture_nothing(self) -> Any:
        self._handle = torch.cuda.graph_pool_handle()
        return self._capture(lambda: torch.zeros(1, device=self.device))

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return memory that all graphs share under this name. One that is outgrown lives on in its graphs."""
        count, found = math.prod(shape), self._buffers.get((name, dtype))
        if found is None or len(found) < count:
            size = count if found is None else max(count, 2 * len(found))
            torch.cuda.empty_cache()  # Or it would be cut from a larger cached block, and keep all of that.
            found = self._buffers[name, dtype] = torch.empty(size, dtype=dtype, device=self.device)
            self.bytes += found.nbytes
        return found[:count].view(shape)

    def capture(self, work: Callable[[], Any]) -> Any:
        """Return a graph of the kernels that `work` launches. After an error, the pool must not capture again."""
        torch.cuda.empty_cache()  # The pool cannot take from the cache, and a capture cannot empty it.
        before = torch.cuda.memory_reserved(self.device)
        try:
            graph = self._capture(work)
        except BaseException:
            self._capture_nothing()  # Only a capture that ends well makes torch's generator usable again.
            raise
        self.bytes += torch.cuda.memory_reserved(self.device) - before
        return graph

    def _capture(self, work: Callable[[], Any]) -> Any:
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        torch.cuda.synchronize(self.device)
        gc.disable()  # A finalizer could destroy another graph, which CUDA forbids now.
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._capture_stream):
                # Other threads may go on, such as a data loader's that pins memory and NCCL's watchdog.
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    end_capture(graph, self._handle, self.device)
            torch.cuda.synchronize(self.device)
        finally:
            if collects:
                gc.enable()
        return graph

    def current_stream(self) -> int:
        return raw_stream(self.device.index)

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def clock(self) -> float:
        """Wait for the device, and return the time in seconds."""
        torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def spare(self) -> int:
        """Return the bytes that eager code could still allocate."""
        free, total = torch.cuda.mem_get_info(self.device)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(self.device)
        return int(min(free + torch.cuda.memory_reserved(self.device), share * total)) - self.allocated() - self.bytes

    def limit(self, to_come: int) -> float:
        """Return the most that `bytes` may be: half of what neither the peak so far nor `to_come` bytes need."""
        peak = torch.cuda.max_memory_allocated(self.device) - self.allocated()
        total = torch.cuda.get_device_properties(self.device).total_memory
        room = (self.spare() + self.bytes - peak - to_come) / 2 if self.allowance is None else self.allowance
        return min(LARGEST_SHARE * total, room)
