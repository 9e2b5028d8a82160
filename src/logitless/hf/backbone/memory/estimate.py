"""The peak of a whole training step, from a model that need have no weights and no GPU."""

from typing import NamedTuple

from torch import nn

from logitless.hf.backbone.memory.budget import MIB
from logitless.hf.backbone.memory.planner import Action, Plan, choose, peak
from logitless.hf.backbone.memory.room import Room, with_spare
from logitless.hf.backbone.memory.sizes import CallShape
from logitless.hf.backbone.memory.stack import Stack

WORKSPACES = 96 * MIB
"""What cuBLAS keeps in torch's allocator, for the forward's thread and the backward's."""
CONTEXT = 768 * MIB
"""What CUDA itself takes of a card, outside torch's allocator."""
_FOUR_BIT_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # The code, its block's scale, and that scale's own.


class Resident(NamedTuple):
    """The bytes that do not depend on the batch."""

    weights: int
    gradients: int
    optimizer: int
    """Its state."""
    update: int = 0
    """Its temporaries."""
    engine: int = 0
    """Such as DDP's copy of the gradients."""


class Estimate(NamedTuple):
    peak: int
    """Of allocated memory."""
    needed: int
    """The limit that this takes, with room for the allocator's gaps."""
    plan: Plan


def weight_bytes(model: nn.Module, stack: Stack) -> int:
    matrices = [each for layer in stack.layers for each in layer.parameters() if each.dim() > 1]
    packed = [each for each in matrices if stack.is_quantized and not each.requires_grad]
    saved = sum(each.nbytes - int(each.numel() * _FOUR_BIT_BYTES) for each in packed)
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers())) - saved


def estimate(stack: Stack, call: CallShape, resident: Resident, plan: Plan) -> Estimate:
    held = _held(call, resident)
    update = resident.update + (0 if call.has_gradients else resident.gradients)
    passing = peak(stack.sizes(call), plan)
    return Estimate(held + max(passing, update), held + max(with_spare(passing), update), plan)


def uniform(stack: Stack, action: Action) -> Plan:
    return Plan((action,) * len(stack.layers))


def plan_within(stack: Stack, call: CallShape, resident: Resident, limit: int, host_room: int) -> Plan:
    room = Room(limit, _held(call, resident)).plannable
    return choose(stack.sizes(call), room, host_room, uniform(stack, Action.KEEP).actions)


def _held(call: CallShape, resident: Resident) -> int:
    gradients = resident.gradients if call.has_gradients else 0
    return resident.weights + resident.optimizer + resident.engine + gradients + WORKSPACES
