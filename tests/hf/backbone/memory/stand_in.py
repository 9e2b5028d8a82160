"""A card on the CPU, and budgets that bring about a chosen plan. With a GPU the streams and copies are real ones."""

import itertools

import torch

from logitless.hf.backbone.memory import examine, memory, offload, step
from logitless.hf.backbone.memory.card import Card
from logitless.hf.backbone.memory.planner import Action, Plan, Tiling

K, A, R, O = Action  # noqa: E741


class CpuCard(Card):
    """Its copies are as late as they may be: each happens only once it, or a later one, is waited for."""

    limit = 2**40

    def __init__(self, device):
        super().__init__(device)
        self.queue, self.events, self.abandoned = [], itertools.count(1), 0

    @staticmethod
    def require_device(device):
        pass

    def allocated(self):
        return 0, 0

    def defragment(self):
        return True

    def capacity(self):
        return self.limit

    def random_state(self):
        return torch.get_rng_state().tolist()

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def copy_aside(self, pairs):
        self.queue.append((event := next(self.events), pairs))
        return event

    def wait_for(self, event):
        while self.queue and self.queue[0][0] <= event:
            for target, source in self.queue.pop(0)[1]:
                target.copy_(source)

    def abandon(self, tensor):
        self.abandoned += 1


def install(monkeypatch):
    monkeypatch.setattr(offload, "BLOCK", 1024)
    monkeypatch.setattr(step, "TILINGS", (Tiling(None, None), Tiling(7, None), Tiling(3, 2**20)))
    if not torch.cuda.is_available():
        for module in (examine, memory):
            monkeypatch.setattr(module, "Card", CpuCard)


def force(monkeypatch, *actions, tiling=0):
    """Have every planned call take this plan."""
    monkeypatch.setattr(memory.Memory, "surely_fits", lambda *_: False)
    monkeypatch.setattr(step, "choose", lambda *_: Plan(actions, tiling))
