"""Finding what a probe's verdict depends on, from the Python functions that ran during it.

A function can only read the names in its code. So for each one that ran, those names are followed through its globals
and closure and through the probed modules, and whatever they lead to is noted in the snapshot.
"""

import functools
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from logitless.hf.hooks import Trust, origin
from logitless.hf.rollback import Rollback, is_opaque
from logitless.hf.snapshot import Snapshot

_DEPTH, _LARGEST_CONTAINER = 5, 256
# Python looks these up without their being named.
_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r", "i")]
_CALL = ("forward", "__call__")


class Trace:
    """A function for `sys.settrace`, which sees calls and not lines."""

    def __init__(self) -> None:
        self.scopes: dict[types.CodeType, dict[str, Any]] = {}
        """The globals of each code object that ran."""
        self.replaced: list[str] = []
        """Each of torch's functions that the code names and that is no longer torch's, with where it comes from."""
        self.tensors = 0
        """How many tensors besides weights the code can read."""
        self.written: list[str] = []
        """The names under which code that is not a library's stored anything."""
        self.draws = False
        self.rollback = Rollback()
        self._is_importing = False

    def __call__(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._is_importing:  # What a first import runs says nothing about the layer.
            return None
        if frame.f_globals.get("__package__") == "importlib":
            self._is_importing = True
            return self._until_return
        if _is_followed(source := str(frame.f_globals.get("__name__"))):
            self.scopes[frame.f_code] = frame.f_globals
            if not source.startswith(Trust.LIBRARIES.value):
                self.rollback.save(frame)
        return None

    def _until_return(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._is_importing = event != "return"
        return self._until_return

    def foreign_source(self) -> str | None:
        """Name a module whose code ran and that belongs to none of the libraries that we know."""
        sources = (str(scope.get("__name__")) for scope in self.scopes.values())
        return next((source for source in sources if not source.startswith(Trust.LIBRARIES.value)), None)

    def names(self) -> set[str]:
        """Return every name and string in the code that ran."""
        return {name for code in self.scopes for name in (*code.co_names, *code.co_consts) if type(name) is str}

    def note(self, snapshot: Snapshot, roots: Iterable[Any], ignored: Collection[str] = ()) -> None:
        """Note all that the code could reach from `roots` and its globals, except attributes named in `ignored`."""
        names = self.names().union(_CALL).difference(ignored)
        walk = _Walk(self, snapshot, sorted(filter(str.isidentifier, names)), ignored)
        named = [(scope, name) for code, scope in self.scopes.items() for name in code.co_names if name in scope]
        reached = [snapshot.item(scope, name) for scope, name in named if name not in ignored]
        snapshot.size(vars(Tensor), Tensor)
        walk.follow([*roots, *reached, *walk.namespace(Tensor, "torch.Tensor", _OPERATORS)])


@functools.cache
def _is_followed(module: str) -> bool:
    """Leave out Python's own code, ours, torch's below its layers, and transformers' decorators and containers."""
    package = module.partition(".")[0]
    if package == "torch":
        return module.startswith(("torch.nn.modules.", "torch.nn.functional")) and module != nn.Module.__module__
    if package == "transformers":
        return not module.startswith("transformers.utils.") and not module.endswith(".configuration_utils")
    # typing_extensions replaces parts of typing, which torch calls.
    is_python = package in sys.stdlib_module_names or package.startswith(("namedtuple_", "typing_extensions"))
    return package != "logitless" and not is_python


class _Walk:
    def __init__(self, trace: Trace, snapshot: Snapshot, names: list[str], ignored: Collection[str]) -> None:
        self.trace, self.snapshot, self.names, self.ignored = trace, snapshot, names, ignored

    def follow(self, values: list[Any]) -> None:
        seen: dict[int, Any] = {}
        for _ in range(_DEPTH):
            values = [seen.setdefault(id(value), value) for value in values if id(value) not in seen]
            values = [reached for value in values for reached in self._step(value)]

    def namespace(self, holder: Any, label: str, more: Iterable[str] = ()) -> list[Any]:
        table, owner = vars(holder), holder if isinstance(holder, type) else None
        found = {name: self.snapshot.item(table, name, owner) for name in (*self.names, *more) if name in table}
        for name, value in found.items():
            is_python = isinstance(value, types.FunctionType | functools.partial | types.MethodType)
            if label.partition(".")[0] == "torch" and is_python and not origin(value).startswith(Trust.TORCH.value):
                self.trace.replaced.append(f"{label}.{name} was replaced by code from {origin(value)}")
        return list(found.values())

    def _step(self, value: Any) -> Iterable[Any]:
        """Note what the code can read on `value`, and return where that leads."""
        snapshot = self.snapshot
        if isinstance(value, nn.Module):
            return () if isinstance(value, ScriptModule) else snapshot.attributes(value, self.names)
        if isinstance(value, types.ModuleType):
            return () if is_opaque(value) else self.namespace(value, value.__name__)
        if isinstance(value, types.FunctionType):
            return self._function(value) if value.__code__ in self.trace.scopes else vars(value).values()
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property | classmethod | staticmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, dict | tuple | set) or type(value) is list:
            return self._container(value) if len(value) <= _LARGEST_CONTAINER else ()
        if isinstance(value, Tensor):
            snapshot.version(value)
            self.trace.tensors += 1
            return ()
        return () if is_opaque(value) else self._object(value, value if isinstance(value, type) else type(value))

    def _function(self, function: Any) -> list[Any]:
        self.snapshot.field(function, "__code__")
        defaults = [self.snapshot.field(function, name) for name in ("__defaults__", "__kwdefaults__")]
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]  # Not the empty ones.
        return defaults + [self.snapshot.field(cell, "cell_contents") for cell in cells]

    def _container(self, container: Any) -> Iterable[Any]:
        if isinstance(container, set):
            self.snapshot.size(container)
        return container if isinstance(container, tuple | set) else self.snapshot.contents(container)

    def _object(self, value: Any, cls: type) -> list[Any]:
        """A config may answer to other names than those of its attributes, so all of them are noted."""
        found = [self.snapshot.class_attribute(cls, name) for name in self.names]
        if cls is not value and type(state := getattr(value, "__dict__", None)) is dict:
            self.snapshot.size(state)
            items = {name: self.snapshot.item(state, name) for name in list(state) if name not in self.ignored}
            found += [items[name] for name in self.names if name in items]
        slots = [each.__name__ for each in found if isinstance(each, types.MemberDescriptorType) and cls is not value]
        return found + [self.snapshot.field(value, name) for name in slots if hasattr(value, name)]
