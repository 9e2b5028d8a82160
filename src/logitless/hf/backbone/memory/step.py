"""One call's plan: made at its first layer, when its tokens are known, and corrected by what that layer saves.

A call that fits even if its layers save the most that they might just runs. Any other recomputes and measures the first
layer of each kind, which a plan would recompute first in any case, and plans the rest from that.
"""

import contextlib
from typing import Any

from torch import Tensor

from logitless.hf.backbone.memory import layers, sizes
from logitless.hf.backbone.memory.budget import AUTO, in_units
from logitless.hf.backbone.memory.card import host_room
from logitless.hf.backbone.memory.measure import Tally
from logitless.hf.backbone.memory.memory import Memory
from logitless.hf.backbone.memory.offload import Offloaded
from logitless.hf.backbone.memory.planner import TILINGS, Action, Plan, choose, peak
from logitless.hf.backbone.memory.room import MemoryBudgetError, describe_shortage
from logitless.hf.backbone.memory.sizes import LayerShape, Sample
from logitless.hf.context import MlpTiles

SURELY_NEEDED = 1 / 2
"""Of an estimate. Under "auto" a call is tried unless even this share of it is too much."""


class Step:
    """`head` is as in `CallShape`, and `positions` the shape of the batch as it was given, if that is known."""

    def __init__(self, memory: Memory, head: str, positions: tuple[int, ...] | None) -> None:
        self.memory, self.stack, self._head, self._positions = memory, memory.stack, head, positions
        self.plan: Plan | None = None
        self._unmeasured: set[LayerShape] = set()
        self._saved: dict[LayerShape, Sample] = {}
        self._offloaded: Offloaded | None = None
        self._tiled = False

    def run_layer(self, index: int, forward: Any, hidden: Tensor, others: tuple[Any, ...]) -> Any:
        plan = self.plan or self._begin(hidden)
        if (action := plan.actions[index]) is Action.KEEP:
            return forward(hidden, *others)
        kind, tiles, tally = self.stack.shapes[index], MlpTiles(TILINGS[plan.tiling].mlp_tokens), None
        # Without a gradient to pass down, a layer may save far less than the next one of its kind.
        if kind in self._unmeasured and hidden.requires_grad:
            tally = Tally(self.stack.layers[index], [hidden, others, layers.keywords_of(forward)])
        with self._offloading(hidden) if action is Action.OFFLOAD else contextlib.nullcontext():
            output = layers.recomputed(forward, (hidden, *others), tiles, tally)
        self._tiled |= tiles.was_tiled
        if tally is not None:
            self._learn(kind, tally.sample(hidden, tiles.whole_bytes, tiles.was_tiled))
        if tally is not None or kind in self._unmeasured:
            self._choose(plan.actions[: index + 1])
        return output

    @property
    def head_scratch(self) -> int | None:
        scratch = None if self.plan is None else TILINGS[self.plan.tiling].head_scratch
        return scratch and max(scratch, sizes.least_scratch(self._call))

    def _begin(self, hidden: Tensor) -> Plan:
        memory, count = self.memory, len(self.stack.layers)
        self._call = call = memory.shape_of(hidden, self._head, self._positions)
        # The plan counts the first input too, but autograd holds on to one that is a leaf.
        self._room = memory.room(0 if hidden.is_leaf and hidden.requires_grad else hidden.nbytes)
        self._forwards, self._is_guess = memory.forwards_to_come()
        self.plan = Plan((Action.KEEP,) * count)
        if not self.stack.is_sharded and memory.surely_fits(call, self._forwards, self._room.plannable):
            return self.plan
        self._saved, self._unmeasured = memory.expected(call), set(self.stack.kinds)
        self._choose(())
        self._require_room()
        return self.plan

    def _choose(self, done: tuple[Action, ...]) -> None:
        shapes, room = self.stack.shapes, self._room.plannable
        ahead = range(len(done), len(shapes))
        measured = {next((index for index in ahead if shapes[index] == kind), -1) for kind in self._unmeasured}
        least = (*done, *(Action(self.stack.is_sharded or index in measured) for index in ahead))
        found = self.stack.sizes(self._call, self._saved)._replace(forwards=self._forwards)
        self.plan = choose(found, room, 0, least, len(done))
        if self.plan.tiling or peak(found, self.plan) > room:
            if self._is_guess:  # Forwards that may never come are worth recomputing for, and no more.
                found = found._replace(forwards=1)
            least = (*done, *(Action.RECOMPUTE for _ in ahead))
            self.plan = choose(found, room, self._host_room(), least, len(done))

    def _host_room(self) -> int:
        if not hasattr(self, "_host_bytes"):
            self._host_bytes = host_room(self.memory.host.bytes) - self.memory.host.in_use
        return self._host_bytes

    def _require_room(self) -> None:
        assert self.plan is not None
        found = self.stack.sizes(self._call, self._saved)
        needed = peak(found, self.plan) * (SURELY_NEEDED if self.memory.budget == AUTO else 1)
        if needed > self._room.free and not (self.stack.is_sharded and self.memory.budget == AUTO):
            plan, self.plan = self.plan, None
            raise MemoryBudgetError(f"logitless: {describe_shortage(found, plan, self._room, self._call.tokens)}")

    def _learn(self, kind: LayerShape, sample: Sample | None) -> None:
        self._unmeasured.remove(kind)
        if sample is not None:
            self._saved[kind] = sample
            self.memory.learn(kind, self._call, sample)

    def _offloading(self, hidden: Tensor) -> contextlib.AbstractContextManager[None]:
        if not hidden.is_contiguous():
            return contextlib.nullcontext()
        self._offloaded = Offloaded(hidden, self.memory.host, self._offloaded)
        return layers.offloading(hidden, self._offloaded, self.memory.card.wait_for)

    def count(self) -> None:
        """Add the call to the report, unless no layer has run, as in a replay."""
        if self.plan is None:
            return
        report, total = self.memory.report, len(self.plan.actions)
        recomputed, offloaded = (self.plan.layers_with(each) for each in (Action.RECOMPUTE, Action.OFFLOAD))
        needed = (
            peak(self.stack.sizes(self._call, self._saved), self.plan)
            if recomputed
            else self.memory.kept_peak(self._call)
        )
        report.planned_calls += 1
        report.layers_run += total
        report.layers_recomputed += recomputed
        report.layers_offloaded += offloaded
        report.tiled_calls += self._tiled
        report.limit_bytes, report.host_bytes = self._room.limit, self.memory.host.bytes
        report.peak_bytes = max(report.peak_bytes, self._room.held + needed)
        parts = [f"{self._call.tokens:,} tokens, {recomputed} of {total} layers recomputed"]
        parts += [f"{offloaded} offloaded"] * bool(offloaded)
        parts += [f"MLP in tiles of {TILINGS[self.plan.tiling].mlp_tokens}"] * self._tiled
        parts += [f"head in {in_units(scratch)}"] if (scratch := self.head_scratch) else []
        report.last_plan = f"{', '.join(parts)}, for a peak of {in_units(self._room.held + needed)}"
