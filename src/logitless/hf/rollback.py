"""Undoing what a user's own code does to its surroundings during a probe: counters, logs and running statistics."""

import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from logitless.compat.autograd import version
from logitless.compat.modules import BUFFERS, CHILDREN

_DEPTH, _MOST_ELEMENTS = 4, 2**24
_ABSENT = object()


def is_opaque(value: Any) -> bool:
    """Tell whether the value's insides are no concern of a probe."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in sys.stdlib_module_names
    cls = value if isinstance(value, type) else type(value)
    return str(cls.__module__).partition(".")[0] in ("builtins", "logging", "logitless", "torch")


class Rollback:
    def __init__(self) -> None:
        # For each place: the name under which the code reached it, and a function that restores it if it has changed.
        self._saved: dict[Any, tuple[str, Callable[[], bool]]] = {}

    def save(self, frame: types.FrameType) -> None:
        """Save what the function that is about to run can reach from `self`, its closure and its globals."""
        code, given = frame.f_code, frame.f_locals
        reached = [
            (name, given.get(name)) for name in (*code.co_freevars, *code.co_varnames[: min(code.co_argcount, 1)])
        ]
        reached += self._entries(frame.f_globals, code.co_names)
        for _ in range(_DEPTH):
            reached = [each for name, value in reached for each in self._inside(name, value, code.co_names)]

    def restore(self) -> list[str]:
        """Put back all that has changed, and return the names under which it was reached."""
        return sorted({name for name, restore in self._saved.values() if restore()})

    def _inside(self, name: str, value: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(value, nn.Module):
            for table in (vars(value), vars(value)[BUFFERS], vars(value)[CHILDREN]):
                yield from self._entries(table, names)
        elif type(value) is Tensor and id(value) not in self._saved:
            if value.numel() <= _MOST_ELEMENTS and not value.is_meta and not value.requires_grad:
                self._saved[id(value)] = name, _restoring_tensor(value)
        elif isinstance(value, dict | list | set | deque) and id(value) not in self._saved:
            self._saved[id(value)] = name, _restoring_container(value)
            yield from ((name, each) for each in _items(value)[:64])
        elif not isinstance(value, Tensor | type) and not is_opaque(value):
            yield from self._entries(getattr(value, "__dict__", None), names)

    def _entries(self, table: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        for name in names if isinstance(table, dict) else ():
            self._saved.setdefault((id(table), name), (name, _restoring_entry(table, name)))
            if name in table:
                yield name, table[name]


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _restoring_entry(table: dict[str, Any], name: str) -> Callable[[], bool]:
    before = table.get(name, _ABSENT)

    def restore() -> bool:
        if (now := table.get(name, _ABSENT)) is before or isinstance(now, types.ModuleType):  # An import may stay.
            return False
        table.pop(name) if before is _ABSENT else table.update({name: before})
        return True

    return restore


def _restoring_container(container: Any) -> Callable[[], bool]:
    values, keys = _items(container), list(container)

    def restore() -> bool:
        if len(container) == len(values) and all(a is b for a, b in zip(_items(container), values, strict=True)):
            return False
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(keys, values, strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(values)
        return True

    return restore


def _restoring_tensor(tensor: Tensor) -> Callable[[], bool]:
    before, values = version(tensor), tensor.clone()

    def restore() -> bool:
        if version(tensor) == before:
            return False
        (tensor.detach_() if tensor.requires_grad else tensor).data.copy_(values)
        return True

    return restore
