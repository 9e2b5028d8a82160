"""The plan for a size that is recorded as CUDA graphs. It is made once, and only keeps or recomputes.

The graphs' pool and the eager code beside it cannot use each other's memory, so the pool gets half of what is free.
An eager call may then recompute less than the graphs, and it is that call which they have to beat.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from logitless.hf.backbone.graphs.buckets import TooLarge
from logitless.hf.backbone.memory import layers, sizes
from logitless.hf.backbone.memory.memory import Given, Memory
from logitless.hf.backbone.memory.planner import TILINGS, Action, Plan, choose, peak
from logitless.hf.backbone.memory.settings import Settings
from logitless.hf.context import Recomputed, local
from logitless.ops.layers.attention.sequences import Sequences

FILLED_SHARE = 3 / 4
"""Of the pool's allowance. The rest goes to gaps, and to the buffers of the graphs' results."""
_ADAM_BYTES = 8
Decoder = Callable[..., Tensor]


class Recorded:
    def __init__(self, memory: Memory, graph_bytes: int) -> None:
        self._memory = memory
        self._plan: Plan | None = None
        self._eager_plan: Plan | None = None
        self._draws: bool | None = None
        # The first call of a kind is eager, but with accumulation the optimizer may still have made no state.
        to_come = sum(each.numel() * _ADAM_BYTES + each.nbytes for each in memory.stack.trained)
        self.allowance = (memory.room(graph_bytes).plannable - to_come) // 2
        """The most that the pool may reserve."""
        self._eager_room = memory.room().plannable - to_come

    def decode(self, decoder: Decoder, *args: Any) -> Tensor:
        """Run one of a recording's passes. The first is eager, and shows whether checkpoints need the generator."""
        card = self._memory.card
        before = card.random_state() if self._draws is None else None
        with layers.Takeover(self._memory.stack.layers, self._run_layer):
            output = decoder(*args)
        if before is not None:  # Older versions of torch cannot save the generator during a capture.
            self._draws = card.random_state() != before
        return output

    def rival(self, decoder: Decoder) -> Decoder | None:
        """After a first pass, return the decoder as an eager call would run it, if that recomputes fewer layers."""
        eager_plan = self._eager_plan
        assert self._plan is not None and eager_plan is not None
        if eager_plan.layers_with(Action.RECOMPUTE) >= self._plan.layers_with(Action.RECOMPUTE):
            return None

        def decode(*args: Any) -> Tensor:
            with layers.Takeover(self._memory.stack.layers, functools.partial(self._run_under, eager_plan)):
                return decoder(*args)

        return decode

    def _run_layer(self, index: int, forward: Any, hidden: Tensor, others: tuple[Any, ...]) -> Any:
        self._plan = self._plan or self._choose(hidden, layers.sequences_of(forward))
        return self._run_under(self._plan, index, forward, hidden, others)

    def _run_under(self, plan: Plan, index: int, forward: Any, hidden: Tensor, others: tuple[Any, ...]) -> Any:
        if plan.actions[index] is Action.KEEP:
            return forward(hidden, *others)
        # Not those that the stack keeps: the weights are aliases now, which must not outlast the recording.
        settings = Settings(self._memory.stack.layers[index], with_tensors=False)
        return layers.recomputed(settings, forward, (hidden, *others), Recomputed(), draws=self._draws is not False)

    def _choose(self, hidden: Tensor, sequences: Sequences | None) -> Plan:
        memory, room = self._memory, int(self.allowance * FILLED_SHARE)
        call = memory.shape_of(hidden.shape[:-1].numel(), hidden.shape[-2], hidden.element_size(), Given(), sequences)
        call = call._replace(has_gradients=False, may_keep_attention=False)
        # The flat row is many sequences, so its length makes nothing grow but a mask.
        samples = {kind: each._replace(width=call.width) for kind, each in memory.samples(call).items()}
        found = memory.stack.sizes(call, {kind: sizes.at_most(kind, call, each) for kind, each in samples.items()})
        found = found._replace(head=(0,) * len(TILINGS), after_head=0, embedding=0)  # Those stay outside the graphs.
        keep = (Action.KEEP,) * len(found.layers)
        plan = choose(found, room, 0, keep)
        self._eager_plan = choose(memory.stack.sizes(call, memory.expected(call)), self._eager_room, 0, keep)
        if plan.tiling or peak(found, plan) > room:
            raise TooLarge("the graphs would take too much of the memory budget")
        memory.recorded[call.tokens] = plan.layers_with(Action.RECOMPUTE)
        return plan


@contextlib.contextmanager
def planned_recording(decoder: Decoder, pool: Any) -> Iterator[tuple[Decoder, Callable[[], Decoder | None]]]:
    """Yield the decoder under its own plan, if the call is planned, and what finds its `Recorded.rival`.

    Between passes the layers are as they were.
    """
    pool.allowance = None
    if (running := local.memory) is None:
        yield decoder, lambda: None
        return
    recorded = Recorded(running.step.memory, pool.bytes)
    pool.allowance = recorded.allowance
    with running.takeover.suspended():
        yield functools.partial(recorded.decode, decoder), functools.partial(recorded.rival, decoder)
