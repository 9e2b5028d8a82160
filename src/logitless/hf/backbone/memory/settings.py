"""Giving a recomputation the hooks, mode and adapters of its forward.

Whoever turns checkpointing on knows that these must last until the backward pass. Under a plan nobody has, and a layer
may be recomputed only in one long batch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from logitless.compat.modules import FORWARD_HOOKS
from logitless.hf.peft import ADAPTER_CHOICE

_NAMES = ("training", *ADAPTER_CHOICE, *FORWARD_HOOKS)


class Settings:
    """Those of a layer's modules, as they are now."""

    def __init__(self, layer: nn.Module) -> None:
        self._noted = [
            (state, name, value.copy() if isinstance(value := state[name], dict | list) else value)
            for state in map(vars, layer.modules())
            for name in _NAMES
            if name in state
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        changed: list[Any] = [(state, name, state[name], was) for state, name, was in self._noted if state[name] != was]
        try:
            for state, name, _, was in changed:
                state[name] = was
            yield
        finally:
            for state, name, now, _ in changed:
                state[name] = now
