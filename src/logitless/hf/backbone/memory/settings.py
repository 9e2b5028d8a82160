"""Giving a recomputation the hooks, mode, adapters, weights and attributes of its forward.

Whoever turns checkpointing on knows that these must last until the backward pass. Under a plan nobody has, and a layer
may be recomputed only in one long batch.
"""

import contextlib
from collections.abc import Iterator
from operator import is_
from typing import Any

from torch import Tensor, nn

from logitless.compat.modules import BUFFERS, CHILDREN, FORWARD_HOOKS, PARAMETERS, is_container
from logitless.hf.peft import ADAPTER_CHOICE

SWITCH = "gradient_checkpointing"
"""The attribute that a plan sets itself, on each layer and for the forward alone."""
_ALWAYS = {CHILDREN, *FORWARD_HOOKS, *ADAPTER_CHOICE, "scaling"}
_ABSENT = object()


class Settings:
    """Those of a layer's modules, as they are now. Without `with_tensors`, tensors are left to a sharding engine."""

    def __init__(self, layer: nn.Module, with_tensors: bool) -> None:
        found = list(layer.modules())
        entries = [(vars(each), name, vars(each)[name]) for each in found for name in _names(each, with_tensors)]
        self._noted = [(state, name, _copied(value)) for state, name, value in entries]
        self._lists = [value for _, _, value in entries if isinstance(value, list)]
        self._lists_then = list(map(list, self._lists))
        tables = [value for _, _, value in entries if isinstance(value, dict)]
        entries += [(table, key, value) for table in tables for key, value in table.items()]
        self._tables, self._keys, self._values = zip(*entries, strict=True)
        self._sized = [*tables, *map(vars, found[1:])]  # Not the layer's own attributes, which a plan adds to.
        self._sizes = list(map(len, self._sized))

    def are_current(self) -> bool:
        """Tell whether these serve another call. The loops run in C, since a layer with LoRA has 85 modules."""
        values = map(dict.get, self._tables, self._keys)
        has_same_entries = list(map(len, self._sized)) == self._sizes and self._lists == self._lists_then
        return has_same_entries and all(map(is_, values, self._values))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        noted = [] if self.are_current() else self._noted
        changed = [(state, name, was) for state, name, was in noted if not _is_same(state.get(name, _ABSENT), was)]
        current = [(state, name, state.get(name, _ABSENT)) for state, name, _ in changed]
        try:
            for state, name, was in changed:
                state[name] = _copied(was)
            yield
        finally:
            for state, name, now in current:
                state.pop(name, None) if now is _ABSENT else state.update({name: now})


def _names(module: nn.Module, with_tensors: bool) -> set[str]:
    if is_container(module):
        return {CHILDREN, PARAMETERS} if with_tensors else {CHILDREN}
    public = [(name, value) for name, value in vars(module).items() if name[:1] != "_" and name != SWITCH]
    names = _ALWAYS.intersection(vars(module)) | {name for name, each in public if isinstance(each, (int, float, str))}
    if with_tensors:  # Not a result that a forward has stored, which would tie each step's graph to the last one's.
        names |= {name for name, each in public if each is None or (isinstance(each, Tensor) and each.is_leaf)}
        names |= {PARAMETERS, BUFFERS}
    return names


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, dict | list) else value


def _is_same(now: Any, was: Any) -> bool:
    """Compare by identity, since the values may be tensors. A list holds adapters' names."""
    if isinstance(was, dict) and isinstance(now, dict):
        return now.keys() == was.keys() and all(now[key] is value for key, value in was.items())
    return now == was if isinstance(was, list) else now is was
