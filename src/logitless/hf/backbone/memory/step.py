"""One call's plan: made at its first layer, when its tokens are known, and corrected by what that layer saves.

A call that fits by a safe bound from an earlier measure just runs. Any other recomputes and measures the first layer
of each kind, which a plan would recompute first in any case, and plans the rest from that.
"""

import contextlib
from typing import Any

from torch import Tensor

from logitless.hf.backbone.memory import layers, sizes
from logitless.hf.backbone.memory.attention import KeptAttention
from logitless.hf.backbone.memory.budget import AUTO, in_units
from logitless.hf.backbone.memory.card import host_room
from logitless.hf.backbone.memory.measure import Tally
from logitless.hf.backbone.memory.memory import Given, Memory
from logitless.hf.backbone.memory.offload import Offloaded
from logitless.hf.backbone.memory.planner import TILINGS, Action, Plan, Sizes, choose, peak
from logitless.hf.backbone.memory.room import OUT_OF_MEMORY, MemoryBudgetError, describe_shortage
from logitless.hf.backbone.memory.sizes import LayerShape, Sample
from logitless.hf.context import Recomputed
from logitless.ops.layers.attention.sequences import Sequences

SURELY_NEEDED = 1 / 2
"""Of an estimate. Under "auto" a call is tried unless even this share of it is too much."""


class Step:
    def __init__(self, memory: Memory, given: Given, graphs: Any) -> None:
        self._graphs = graphs
        self.memory, self.stack, self._given = memory, memory.stack, given
        self.plan: Plan | None = None
        self._unmeasured: set[LayerShape] = set()
        self._saved: dict[LayerShape, Sample] = {}
        self._offloaded: Offloaded | None = None
        self._host_room: int | None = None
        self._tiled = False

    def run_layer(self, index: int, forward: Any, hidden: Tensor, others: tuple[Any, ...]) -> Any:
        plan = self.plan or self._begin(hidden, layers.sequences_of(forward))
        if (action := plan.actions[index]) is Action.KEEP:
            return forward(hidden, *others)
        kind, tally = self.stack.shapes[index], None
        how = Recomputed(TILINGS[plan.tiling].mlp_tokens, KeptAttention() if action is Action.KEEP_ATTENTION else None)
        # Without a gradient to pass down, a layer may save far less than the next one of its kind.
        if kind in self._unmeasured and (hidden.requires_grad or kind not in self.stack.shapes[index + 1 :]):
            tally = Tally(self.stack.layers[index], [hidden, others, layers.keywords_of(forward)])
        with self._offloading(hidden) if action is Action.OFFLOAD else contextlib.nullcontext():
            output = layers.recomputed(self.stack.settings_of(index), forward, (hidden, *others), how, tally)
        self._tiled |= how.was_tiled
        if tally is not None:
            self._learn(kind, tally.sample(hidden, self._call.width, how.whole_bytes, how.was_tiled))
        if tally is not None or kind in self._unmeasured:
            self._choose(plan.actions[: index + 1])
        return output

    @property
    def head_scratch(self) -> int | None:
        scratch = None if self.plan is None else TILINGS[self.plan.tiling].head_scratch
        return scratch and max(scratch, sizes.least_scratch(self._call))

    def _begin(self, hidden: Tensor, sequences: Sequences | None) -> Plan:
        memory, count = self.memory, len(self.stack.layers)
        longest = None if sequences is None else sequences.longest_key
        tokens, width = hidden.shape[:-1].numel(), longest or self._given.width or hidden.shape[-2]
        self._call = call = memory.shape_of(tokens, width, hidden.element_size(), self._given, sequences)
        memory.note_input(hidden.requires_grad)
        # The plan counts the first input too, but autograd holds on to one that is a leaf.
        counted = 0 if hidden.is_leaf and hidden.requires_grad else hidden.nbytes
        self._room = memory.room(counted)
        self._forwards, self._is_guess = memory.forwards_to_come()
        self.plan = Plan((Action.KEEP,) * count)
        if not self.stack.is_sharded and memory.surely_fits(call, self._forwards, self._room.plannable):
            return self.plan
        self._saved, self._unmeasured = memory.expected(call), set(self.stack.kinds)
        self._choose(())
        if self._graphs is not None and self._graphs.recordings and not self._fits_by_recomputing():
            self._graphs.give_way()
            self._room = memory.room(counted)
            self._choose(())
        self._require_room()
        return self.plan

    def _sizes(self) -> Sizes:
        return self.stack.sizes(self._call, self._saved)

    def _choose(self, done: tuple[Action, ...]) -> None:
        found, room = self._sizes(), self._room.plannable
        least, shared = (*done, *self._least_ahead(found, len(done))), found._replace(forwards=self._forwards)
        self.plan = choose(shared, room, 0, least, len(done))
        if self.plan.tiling < len(TILINGS) - 1 and peak(shared, self.plan) <= room:
            return
        # Forwards that may never come are worth recomputing for, and no more.
        least = (*done, *[Action.RECOMPUTE] * (len(least) - len(done)))
        if self._host_room is None:
            self._host_room = host_room(self.memory.host.bytes) - self.memory.host.in_use
        self.plan = choose(found if self._is_guess else shared, room, self._host_room, least, len(done))

    def _fits_by_recomputing(self) -> bool:
        plan = Plan((Action.RECOMPUTE,) * len(self.stack.layers), tiling=1)
        found = self._sizes()._replace(forwards=1 if self._is_guess else self._forwards)
        return peak(found, plan) <= self._room.plannable

    def _least_ahead(self, found: Sizes, start: int) -> list[Action]:
        """Return the least that each layer from `start` on must do: the next of each unmeasured kind is recomputed."""
        shapes = self.stack.shapes[start:]
        least = [Action.RECOMPUTE if self.stack.is_sharded else Action.KEEP] * len(shapes)
        for index in [shapes.index(kind) for kind in self._unmeasured if kind in shapes and not self.stack.is_sharded]:
            least[index] = Action.KEEP_ATTENTION if found.layers[start + index].attention else Action.RECOMPUTE
        return least

    def _require_room(self) -> None:
        assert self.plan is not None
        # What becomes of any logits is up to the caller, so they are planned for and refuse no call.
        found = self.stack.sizes(self._call._replace(logits=0), self._saved)
        needed = peak(found, self.plan) * (SURELY_NEEDED if self.memory.budget == AUTO else 1)
        if needed > self._room.free and not (self.stack.is_sharded and self.memory.budget == AUTO):
            plan, self.plan = self.plan, None
            raise MemoryBudgetError(
                f"{OUT_OF_MEMORY} logitless: {describe_shortage(found, plan, self._room, self._call.tokens)}"
            )

    def _learn(self, kind: LayerShape, sample: Sample | None) -> None:
        self._unmeasured.remove(kind)
        if sample is not None:
            self._saved[kind] = self.memory.learn(kind, self._call, sample)

    def _offloading(self, hidden: Tensor) -> contextlib.AbstractContextManager[None]:
        if not hidden.is_contiguous():
            return contextlib.nullcontext()
        self._offloaded = Offloaded(hidden, self.memory.host, self._offloaded)
        return layers.offloading(hidden, self._offloaded, self.memory.card.wait_for)

    def count(self) -> None:
        """Add the call to the report."""
        if self.plan is None:
            self._count_replay()
            return
        report, total = self.memory.report, len(self.plan.actions)
        recomputed, offloaded = (self.plan.layers_with(each) for each in (Action.KEEP_ATTENTION, Action.OFFLOAD))
        needed = peak(self._sizes(), self.plan) if recomputed else self.memory.kept_peak(self._call)
        report.planned_calls += 1
        report.layers_run += total
        report.layers_recomputed += recomputed
        report.layers_offloaded += offloaded
        report.tiled_calls += self._tiled
        report.limit_bytes, report.host_bytes = self._room.limit, self.memory.host.bytes
        report.peak_bytes = max(report.peak_bytes, self._room.held + needed)
        parts = [f"{self._call.tokens:,} tokens, {recomputed} of {total} layers recomputed"]
        if with_attention := self.plan.actions.count(Action.KEEP_ATTENTION):
            parts.append(f"{with_attention} of them but for attention")
        parts += [f"{offloaded} offloaded"] * bool(offloaded)
        parts += [f"MLP in tiles of {TILINGS[self.plan.tiling].mlp_tokens}"] * self._tiled
        parts += [f"head in {in_units(scratch)}"] if (scratch := self.head_scratch) else []
        report.last_plan = f"{', '.join(parts)}, for a peak of {in_units(self._room.held + needed)}"

    def _count_replay(self) -> None:
        """No layer has run in Python. The recording that was just used comes last."""
        if self._graphs is None or not self._graphs.recordings:
            return
        tokens = next(reversed(self._graphs.recordings))[1].tokens
        report, total, recomputed = self.memory.report, len(self.stack.layers), self.memory.recorded.get(tokens, 0)
        report.layers_run += total
        report.layers_recomputed += recomputed
        report.last_plan = f"a replay of {tokens:,} tokens, {recomputed} of {total} layers recomputed"
