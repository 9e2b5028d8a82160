"""What the planning of one model's calls carries from one call to the next."""

import collections
import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from logitless.hf.backbone import attention
from logitless.hf.backbone.memory import sizes
from logitless.hf.backbone.memory.card import Card
from logitless.hf.backbone.memory.examine import Examined
from logitless.hf.backbone.memory.offload import HostBlocks
from logitless.hf.backbone.memory.planner import Action, Plan, peak
from logitless.hf.backbone.memory.report import MemoryReport
from logitless.hf.backbone.memory.room import Room
from logitless.hf.backbone.memory.sizes import CallShape, LayerShape, Sample
from logitless.hf.errors import Unsupported
from logitless.hf.report import Report
from logitless.ops.backend import autocast_dtype
from logitless.ops.layers.attention.sequences import Sequences

FIRST_FORWARDS = 4
"""How many forwards a loop may make before its backward pass, as long as it has not shown how many it does make."""
_STEPS_REMEMBERED = 16
_GATHERED_LAYERS = 3
"""FSDP holds a layer's whole weights, the next one's, and gradients that wait to be reduced."""


class Given(NamedTuple):
    """What is known of a call before its forward."""

    positions: int = 0
    width: int = 0
    logits: int = 0
    """For how many positions they are built."""
    fp8_head: bool = False


class Memory:
    def __init__(self, stack: Examined, whole_report: Report) -> None:
        assert whole_report.memory is not None
        self.stack, self._whole_report = stack, whole_report
        self.report: MemoryReport = whole_report.memory
        self.budget, self.lock = self.report.budget, threading.RLock()
        self.card = Card(stack.device)
        self.host = HostBlocks(self.card, whole_report.note)
        self._waiting: weakref.WeakSet[Callable[..., None]] = weakref.WeakSet()
        """A hook in the graph of each forward that has not had its backward pass."""
        self._forwards: collections.deque[int] = collections.deque(maxlen=_STEPS_REMEMBERED)
        """How many were waiting at each of the last backward passes."""
        self._has_new_forward = self._input_requires_grad = False
        self.recorded: dict[int, int] = {}
        """How many layers the graphs of each size recompute."""
        self._last_call: CallShape | None = None
        self._is_defragmented = False
        self._reaches_attention = False
        with contextlib.suppress(Unsupported):
            attention.install()
            self._reaches_attention = True
        self._kept_peaks = functools.lru_cache(maxsize=256)(self._compute_kept_peaks)

    def follow(self, stack: Examined) -> None:
        if stack is not self.stack:
            self.stack = stack
            self._kept_peaks.cache_clear()

    def shape_of(
        self, tokens: int, width: int, stream: int, given: Given, sequences: Sequences | None = None
    ) -> CallShape:
        """Describe a call whose hidden states have `stream` bytes an entry."""
        autocast, trained = autocast_dtype(self.card.device), self.stack.trained
        return CallShape(
            tokens,
            max(given.positions, tokens),
            width,
            stream,
            autocast.itemsize if autocast else stream,
            bool(autocast),
            given.fp8_head,
            has_gradients=bool(trained) and trained[0].grad is not None and trained[-1].grad is not None,
            may_keep_attention=self._reaches_attention,
            logits=given.logits,
            gathered=0 if sequences is None or sequences.keys is None else len(sequences.keys),
        )

    def room(self, counted: int = 0) -> Room:
        """`counted` are allocated bytes that the plan will count itself."""
        capacity, (allocated, gaps) = self.card.capacity(), self.card.allocated()
        graphs = self._whole_report.graph_bytes
        held = allocated - counted + graphs + _GATHERED_LAYERS * self.stack.gathered_bytes
        return Room(capacity if isinstance(self.budget, str) else min(self.budget, capacity), held, gaps)

    def prepare(self, given: Given) -> None:
        """Before a forward has allocated anything, see to it that a large one finds the free memory in one piece."""
        if self._is_defragmented or not given.positions:
            return
        call = self.shape_of(given.positions, given.width, self.stack.item, given)
        is_new, self._last_call = call != self._last_call, call
        if is_new and 2 * self.kept_peak(call) > self.room().plannable:
            self._is_defragmented = self.card.defragment()

    def samples(self, call: CallShape) -> dict[LayerShape, Sample]:
        found = {kind: self.stack.samples.get((kind, call.stream, call.item)) for kind in self.stack.kinds}
        return {kind: each for kind, each in found.items() if each is not None}

    def expected(self, call: CallShape) -> dict[LayerShape, Sample]:
        return {kind: sizes.scaled(each, call.tokens) for kind, each in self.samples(call).items()}

    def note_input(self, requires_grad: bool) -> None:
        """Frozen layers start to save tensors when the embeddings start to need a gradient."""
        if requires_grad != self._input_requires_grad:
            self._input_requires_grad = requires_grad
            self.stack.samples.clear()
            self._kept_peaks.cache_clear()

    def learn(self, kind: LayerShape, call: CallShape, sample: Sample) -> Sample:
        """Keep what a layer was measured to save, and return it as it is kept."""
        kept = sample.kept - sizes.repeated_keys(kind, call)
        self.stack.samples[kind, call.stream, call.item] = sample = sample._replace(kept=kept)
        self._kept_peaks.cache_clear()
        return sample

    def surely_fits(self, call: CallShape, forwards: int, room: int) -> bool:
        """Tell whether the call can keep everything without being measured."""
        return forwards * self._kept_peaks(call)[1] <= room

    def kept_peak(self, call: CallShape) -> int:
        return self._kept_peaks(call)[0]

    def _compute_kept_peaks(self, call: CallShape) -> tuple[int, float]:
        """Return the expected and the highest peak of a call that keeps everything. A formula bounds nothing."""
        plan, samples = Plan((Action.KEEP,) * len(self.stack.layers)), self.samples(call)
        bounds = {kind: sizes.at_most(kind, call, each) for kind, each in samples.items()}
        highest = peak(self.stack.sizes(call, bounds), plan) if len(bounds) == len(self.stack.kinds) else math.inf
        return peak(self.stack.sizes(call, self.expected(call)), plan), highest

    def forwards_to_come(self) -> tuple[int, bool]:
        """Return how many forwards, from this one on, share the memory that is free, and whether that is a guess."""
        expected = max(self._forwards, default=0) - len(self._waiting)
        return (expected, False) if expected > 0 else (FIRST_FORWARDS, True)

    def wait_for_backward(self, node: Any) -> None:
        """Count a forward as waiting until its autograd `node` runs or is dropped."""

        def arrived(_: Any) -> None:
            if self._has_new_forward:
                self._forwards.append(len(self._waiting))
                self.stack.forget_stale_settings()
            self._has_new_forward = False
            self._waiting.discard(itself())

        itself: Any = weakref.ref(arrived)
        self._waiting.add(arrived)
        self._has_new_forward = True
        node.register_prehook(arrived)
