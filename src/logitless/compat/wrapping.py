"""Wrapping and rebinding other libraries' functions, and saying so when one has moved."""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

TESTED = {
    "transformers": "4.57 to 5.27",
    "llamafactory": "0.9.5",
    "arctic_training": "0.8.0",
    "axolotl": "0.19.0",
    "verl": "0.9.1",
    "openrlhf": "0.11.2",
    "swift": "4.6.0",
}
RAY_ENTRY = "_ray_training_function"
"""Where LLaMA-Factory starts a run under Ray."""
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
_WRAPS = "_logitless_wraps"


def wrapped_once(function: Any, wrap: Wrap) -> Any:
    """Return `wrap(function)` under the function's name and signature, unless `wrap` has been applied to it before."""
    # functools.wraps copies this mark, so it also shows through other libraries' wrappers.
    applied, key = getattr(function, _WRAPS, ()), getattr(wrap, "func", wrap)
    if key in applied:
        return function
    # A bound method shows its function's attributes, and a `__signature__` among them would still have `self`.
    wrapper = functools.wraps(function, updated=() if inspect.ismethod(function) else ("__dict__",))(wrap(function))
    setattr(wrapper, _WRAPS, (*applied, key))
    return wrapper


def wrap_once(holder: Any, name: str, wrap: Wrap) -> None:
    """Apply `wrapped_once` to a function of a module, or to a method or class method of a class."""
    found = inspect.getattr_static(holder, name)
    function = getattr(found, "__func__", found)
    if isinstance(holder, type) and name not in vars(holder):
        # Looked up on each call, since other libraries replace the base class's methods.
        function = functools.wraps(function)(lambda me, /, *a, **k: getattr(super(holder, me), name)(*a, **k))
    if (wrapper := wrapped_once(function, wrap)) is not function:
        is_class_method = isinstance(found, classmethod | types.ClassMethodDescriptorType)
        setattr(holder, name, classmethod(wrapper) if is_class_method else wrapper)


def for_each_subclass(base: type, action: Callable[[Any], None]) -> None:
    """Run `action` on `base` and on every subclass of it, now and as more are defined."""

    def visit(cls: Any) -> None:
        action(cls)
        for subclass in cls.__subclasses__():
            visit(subclass)

    wrap_once(base, "__init_subclass__", _AlsoRunning(action))
    visit(base)


class _AlsoRunning:
    def __init__(self, action: Callable[[Any], None]) -> None:
        self.func = action  # As on a partial, this is what `wrapped_once` remembers.

    def __call__(self, original: Callable[..., None]) -> Callable[..., None]:
        def init_subclass(cls: type, **options: Any) -> None:
            original(cls, **options)
            self.func(cls)

        return init_subclass


@contextlib.contextmanager
def rebound(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a call, so that other trainers never see the change."""
    was_own, before = name in vars(holder), vars(holder).get(name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before) if was_own else delattr(holder, name)


def closure_of(function: Any) -> dict[str, Any]:
    """Return the variables that a function has captured, by name. Any other value has none."""
    if not isinstance(function, types.FunctionType):
        return {}
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in pairs if cell != types.CellType()}


def require(module: str, *names: str) -> Any:
    """Import a module that must have these names. Without one, the trainer would silently stay unpatched."""
    package = module.partition(".")[0]
    importlib.import_module(package)  # If the trainer itself is missing, its own ImportError says so.
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or module):
            raise
        raise moved(package, f"there is no module {module}") from error
    if missing := [name for name in names if not hasattr(found, name)]:
        raise moved(package, f"{module} has no {', '.join(missing)}")
    return found


def require_parameters(package: str, function: Any, *names: str, exactly: bool = False) -> None:
    """Refuse a function that lacks one of these parameters, or with `exactly` has another, which would be dropped."""
    found = inspect.signature(function).parameters.keys()
    if not found >= set(names) or (exactly and len(found) > len(names)):
        raise moved(package, f"{function.__name__} takes {', '.join(found)}")


def moved(package: str, what: str) -> RuntimeError:
    version = importlib.metadata.version("ms-swift" if package == "swift" else package)
    return RuntimeError(f"logitless cannot enter {package} {version}, as {what}. It is tested with {TESTED[package]}.")
