"""CUDA graphs for a CPU: the ops of a capture are run again on the same memory, and none of its Python is.

As in a shared pool, a forward overwrites what other graphs left behind, and a backward uses up its activations.
As on a GPU, a graph draws its random numbers at fixed offsets from the generator's state at the replay.
"""

import functools
import itertools
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from logitless.hf.backbone.graphs.pool import Pool


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def same_memory(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def random_state():
    return torch.get_rng_state().numpy().tobytes()


class Graph(TorchDispatchMode):
    def __init__(self, pool, is_forward):
        super().__init__()
        self.pool, self.is_forward, self.steps = pool, is_forward, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        draws, offsets = torch.Tag.nondeterministic_seeded in op.tags, self.pool.offsets
        before, inputs = draws and random_state(), tree_map_only(torch.Tensor, same_memory, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        offset = offsets.setdefault(before, len(offsets)) if draws and before != random_state() else None
        old = {address(each) for each in tree_leaves(inputs) if torch.is_tensor(each)}
        made = [same_memory(e) if torch.is_tensor(e) and address(e) not in old else None for e in tree_leaves(result)]
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.steps.append((op, *inputs, made, offset))
            self.pool.memory += [each for each in made if each is not None and each.is_floating_point()]
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        if self.is_forward:
            self.pool.overwrite()
        states = self.pool.states.setdefault(random_state(), {0: torch.get_rng_state()})
        for op, args, kwargs, made, offset in self.steps:
            if offset in states:
                torch.set_rng_state(states[offset])
            for target, value in zip(made, tree_leaves(op(*args, **kwargs)), strict=True):
                if target is not None and "empty" not in op.__name__:
                    target.copy_(value)
            if offset is not None:
                states[offset + 1] = torch.get_rng_state()
        if not self.is_forward:
            self.pool.overwrite()


def as_on_a_gpu(interpret):
    """Wrap the call of Triton's interpreter: no dispatch mode sees a launch, but a capture repeats it."""

    def launch(executor, *args, **kwargs):
        graph = _get_current_dispatch_mode()
        with _disable_current_modes():
            if isinstance(graph, Graph):
                inputs = tree_map_only(torch.Tensor, same_memory, (args, kwargs))
                graph.steps.append((functools.partial(interpret, executor), *inputs, [None], None))
            interpret(executor, *args, **kwargs)

    return launch


class CpuPool(Pool):
    generator = torch.default_generator

    def _open(self):
        self.memory, self.offsets, self.states, self.ticks = [], {}, {}, itertools.count(1)

    @staticmethod
    def require_device(device):
        pass

    def capture(self, work):
        if is_forward := work.__name__ == "forward":
            self.offsets = {}
        with Graph(self, is_forward) as graph:
            work()
        self.bytes += 1024
        return graph

    def overwrite(self):
        for each in self.memory:
            each.fill_(math.nan)

    def current_stream(self):
        return 0

    def clock(self):
        """Each interval is shorter than the one before, so a replay always beats its eager pass."""
        return -(0.5 ** next(self.ticks))

    def allocated(self):
        return 0

    def spare(self):
        return math.inf

    def limit(self, to_come):
        return math.inf
