"""Giving a recomputation the hooks, mode and adapters of its forward.

Whoever turns checkpointing on knows that these must last until the backward pass. Under a plan nobody has, and a layer
may be recomputed only in one long batch.
"""

import contextlib
from collections.abc import Iterator
from operator import getitem
from typing import Any

from torch import nn

from logitless.compat.modules import CHILDREN, FORWARD_HOOKS
from logitless.hf.peft import ADAPTER_CHOICE

_NAMES = (CHILDREN, "training", *ADAPTER_CHOICE, *FORWARD_HOOKS)


class Settings:
    """Those of a layer's modules, as they are now. They serve later calls too, for as long as they are current."""

    def __init__(self, layer: nn.Module) -> None:
        places = [
            (vars(module), name)
            for module in layer.modules()
            for name in ((CHILDREN,) if type(module).forward is nn.Module.forward else _NAMES)  # It is never called.
            if name in vars(module)
        ]
        self._states, self._names = zip(*places, strict=True)
        self._values = [_copied(state[name]) for state, name in places]

    def are_current(self) -> bool:
        """Compare in loops that run in C, since a layer with LoRA has about 90 modules."""
        return list(map(getitem, self._states, self._names)) == self._values

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        noted = () if self.are_current() else zip(self._states, self._names, self._values, strict=True)
        changed = [(state, name, state[name], was) for state, name, was in noted if state[name] != was]
        try:
            for state, name, _, was in changed:
                state[name] = _copied(was)
            yield
        finally:
            for state, name, now, _ in changed:
                state[name] = now


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, dict | list) else value
