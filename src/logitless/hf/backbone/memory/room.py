"""How much of a card one call may use, and what to say if that is too little."""

from typing import NamedTuple

import torch

from logitless.hf.backbone.memory.budget import MIB, in_units
from logitless.hf.backbone.memory.planner import Action, Plan, Sizes, peak

SPARE_BYTES, SPARE_SHARE = 256 * MIB, 0.08
"""Left unplanned, for gaps in the allocator's blocks and for libraries' workspaces. The share is of what is free."""
OUT_OF_MEMORY = "CUDA out of memory."
"""Loops that try a smaller batch, such as Trainer's `auto_find_batch_size`, look for these words."""
_STEP = 16 * MIB


class MemoryBudgetError(torch.OutOfMemoryError):
    """A call cannot fit under any plan. No decoder layer has run."""


class Room(NamedTuple):
    limit: int
    held: int
    """Weights, optimizer state, gradients, graphs, earlier calls' activations and whatever else is on the card."""
    gaps: int = 0
    """Between those. A plan does not count on them, but a call is not refused for them."""

    @property
    def free(self) -> int:
        return self.limit - self.held

    @property
    def plannable(self) -> int:
        """In steps, so that like calls find their plan cached."""
        return int((self.free - self.gaps - SPARE_BYTES) * (1 - SPARE_SHARE)) // _STEP * _STEP


def with_spare(planned: int) -> int:
    """Return the free memory that a plan of this peak takes."""
    return SPARE_BYTES + _STEP + int(planned / (1 - SPARE_SHARE))


def describe_shortage(sizes: Sizes, plan: Plan, room: Room, tokens: int) -> str:
    """Say what a call needs under its leanest `plan`, and what would help."""
    needed, gradients = peak(sizes, plan), sizes.after_head + sum(each.gradients for each in sizes.layers)
    remedies = [f"{in_units(room.held + with_spare(needed))} of memory"]
    if (share := (room.plannable - gradients) / (needed - gradients)) > 0.05:
        remedies.append(f"about {max(1, int(min(share, 1) * tokens)):,} tokens a call, from fewer or shorter rows")
    left = sum(each.input for each, action in zip(sizes.layers, plan.actions, strict=True) if action < Action.OFFLOAD)
    if left > needed / 10:
        remedies.append(f"{in_units(left)} more host memory to offload to")
    if gradients > needed / 4:
        remedies.append(f"LoRA, since the gradients take {in_units(gradients)}")
    elif room.held > needed:
        remedies.append("4-bit weights or a smaller optimizer")
    return (
        f"a call of {tokens:,} tokens needs {in_units(needed)} with every layer recomputed, beside the "
        f"{in_units(room.held)} already in use, and the limit is {in_units(room.limit)}. "
        f"What would help: {'; or '.join(remedies)}."
    )
