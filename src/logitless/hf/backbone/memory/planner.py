"""Choosing what each layer keeps, recomputes or offloads. All of this is arithmetic on sizes in bytes.

Each remedy is used only as far as it is needed, and only once the cheaper ones are used up:
1. Recompute layers, the first ones first. The kept ones are then gone by the time that a recomputation needs room.
   In long rows, attention's output is worth keeping, and at first is kept.
2. Tile the MLP, which in a recomputed layer adds no matmul, and then give up attention's outputs.
3. Offload the layers' inputs, again the first ones first.
4. Take small tiles and a small scratch for the head.
"""

import bisect
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

from logitless.hf.backbone.memory.budget import MIB


class Action(enum.IntEnum):
    KEEP = 0
    KEEP_ATTENTION = 1
    """Recompute all but attention."""
    RECOMPUTE = 2
    OFFLOAD = 3
    """Recompute, from an input that waits in host memory."""


class Tiling(NamedTuple):
    mlp_tokens: int | None
    head_scratch: int | None


TILINGS = Tiling(None, None), Tiling(8192, None), Tiling(2048, 256 * MIB)


class LayerBytes(NamedTuple):
    input: int
    kept: int
    """All that its forward saves, the input included."""
    work: tuple[int, ...]
    """For each of `TILINGS`, the peak of its backward pass, with what it has saved or recomputed."""
    gradients: int
    """Those of its weights that do not exist yet."""
    attention: int = 0
    """Attention's output, if that is worth keeping by itself."""


class Sizes(NamedTuple):
    layers: tuple[LayerBytes, ...]
    head: tuple[int, ...]
    """For each of `TILINGS`, the peak of all that follows the last layer."""
    after_head: int
    """What stays of that for the layers' backward pass, such as the head's gradient."""
    embedding: int
    """What the end of the backward pass adds."""
    forwards: int = 1
    """How many calls like this one come before their backward pass."""


class Plan(NamedTuple):
    actions: tuple[Action, ...]
    tiling: int = 0
    """An index into `TILINGS`."""

    def layers_with(self, least: Action) -> int:
        return sum(each >= least for each in self.actions)


def peak(sizes: Sizes, plan: Plan) -> int:
    """Return the most that a forward and its backward pass hold beyond what was there before."""
    held = list(map(_held, sizes.layers, plan.actions))
    below = total = sum(held)
    most, gradients = total + sizes.head[plan.tiling], sizes.after_head
    for layer, action, own in zip(reversed(sizes.layers), reversed(plan.actions), reversed(held), strict=True):
        below, gradients = below - own, gradients + layer.gradients
        prefetched = layer.input if action is Action.OFFLOAD else 0
        work = layer.work[0 if action is Action.KEEP else plan.tiling]
        most = max(most, below + work + prefetched + gradients)
    return max(most, gradients + sizes.embedding) + (sizes.forwards - 1) * total


def _held(layer: LayerBytes, action: Action) -> int:
    return (layer.kept, layer.input + layer.attention, layer.input, 0)[action]


@functools.lru_cache(maxsize=256)
def choose(sizes: Sizes, room: int, host_room: int, least: tuple[Action, ...], done: int = 0) -> Plan:
    """Return the fastest plan whose peak is within `room`, or else the one with the lowest peak.

    No layer does less than its entry of `least`, and the first `done` layers, which have run, do just that.
    """
    count, movable = len(least), _offloadable(sizes, host_room, least, done)
    first = Action.KEEP_ATTENTION if any(each.attention for each in sizes.layers) else Action.RECOMPUTE
    some, every = (_raised(least, done, count, action) for action in (first, Action.RECOMPUTE))
    ladders = [
        _Ladder(least, first, 0, done, count),
        _Ladder(some, Action.RECOMPUTE, 1, done, count),
        *(_Ladder(every, Action.OFFLOAD, tiling, done, movable) for tiling in (1, 2)),
    ]
    for ladder in ladders:
        if peak(sizes, ladder.up_to(ladder.stop)) <= room:
            return ladder.lowest(lambda plan: peak(sizes, plan) <= room)
    return min((each.up_to(stop) for each in ladders for stop in (done, each.stop)), key=functools.partial(peak, sizes))


class _Ladder(NamedTuple):
    """The plans in which the layers from `start` up to some index, at most `stop`, go from `actions` to `action`."""

    actions: tuple[Action, ...]
    action: Action
    tiling: int
    start: int
    stop: int

    def up_to(self, stop: int) -> Plan:
        return Plan(_raised(self.actions, self.start, stop, self.action), self.tiling)

    def lowest(self, fits: Callable[[Plan], bool]) -> Plan:
        stops = range(self.start, self.stop)
        return self.up_to(self.start + bisect.bisect_left(stops, True, key=lambda stop: fits(self.up_to(stop))))


def _raised(actions: tuple[Action, ...], start: int, stop: int, least: Action) -> tuple[Action, ...]:
    return (*actions[:start], *(max(each, least) for each in actions[start:stop]), *actions[stop:])


def _offloadable(sizes: Sizes, host_room: int, least: tuple[Action, ...], done: int) -> int:
    """Return the index of the first layer whose input no longer fits in host memory."""
    for index, (layer, action) in enumerate(zip(sizes.layers, least, strict=True)):
        if index >= done or action is Action.OFFLOAD:
            host_room -= layer.input * sizes.forwards
        if index >= done and host_room < 0:
            return index
    return len(least)
