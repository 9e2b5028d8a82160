"""Patching every model of a family, for callers who name the family before they have the model.

Liger swaps the family's classes. Here each model is patched once it is whole: its constructor may run on the meta
device or under ZeRO-3, and its loader may still replace modules.
"""

import contextlib
import functools
import gc
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedModel

from logitless.hf.state import is_patched

Action = Callable[[Any], object]

_actions: dict[str, list[Action]] = {}
"""For the name of each family's modeling module. A later call adds to an earlier one, as in Liger."""


class _Building(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.models: list[Any] = []


_building = _Building()


def for_every_model(model_type: str, action: Action) -> None:
    """Run `action` on each outermost model of this type's family: those that exist, and those still to be made."""
    name = CONFIG_MAPPING[model_type].__module__.replace(".configuration_", ".modeling_")
    if importlib.util.find_spec(name) is None:
        raise ValueError(f"{model_type!r} has no modeling file of its own in transformers: pass the model as model=")
    module = importlib.import_module(name)
    _actions.setdefault(name, []).append(action)
    for cls in vars(module).values():
        if isinstance(cls, type) and cls.__module__ == name and issubclass(cls, PreTrainedModel):
            _wrap_constructors(cls)
    _wrap(PreTrainedModel, "from_pretrained")
    _wrap(PreTrainedModel, "_from_config")
    # Liger's head and RoPE reach models that already exist, and scripts rely on that.
    gc.collect()
    existing = [each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]
    existing = [model for model in existing if "config" in vars(model)]
    # The backbone of another family's patched model shares that model's report.
    taken = _parts(model for model in existing if is_patched(model))
    for model in _outermost([model for model in existing if action in _actions_for(model) and model not in taken]):
        _act(model, [action])


def _actions_for(model: Any) -> list[Action]:
    return next((_actions[cls.__module__] for cls in type(model).__mro__ if cls.__module__ in _actions), [])


def _wrap_constructors(cls: Any) -> None:
    """A subclass's too, now or later: its forward may need what its constructor sets after calling ours."""
    _wrap(cls, "__init__")
    for subclass in cls.__subclasses__():
        _wrap_constructors(subclass)
    if "__init_subclass__" not in vars(cls):

        def on_subclass(subclass: Any, **options: Any) -> None:
            super(cls, subclass).__init_subclass__(**options)
            _wrap(subclass, "__init__")

        cls.__init_subclass__ = classmethod(on_subclass)


def _wrap(cls: Any, name: str) -> None:
    method = vars(cls).get(name)
    function = getattr(method, "__func__", method)
    if function is None or getattr(function, "builds_for_logitless", False):
        return

    @functools.wraps(function)
    def build(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        _building.depth += 1
        try:
            result = function(first, *args, **kwargs)
            if name == "__init__":
                _building.models.append(first)
        finally:
            _building.depth -= 1
            finished = []
            if not _building.depth:
                finished, _building.models = _building.models, []
        for model in _outermost(finished):
            _act(model, _actions_for(model))
        return result

    build.builds_for_logitless = True  # type: ignore[attr-defined]
    setattr(cls, name, classmethod(build) if isinstance(method, classmethod) else build)


def _parts(models: Iterable[Any]) -> set[Any]:
    return {part for model in models for part in model.modules() if part is not model}


def _outermost(models: list[Any]) -> list[Any]:
    inner = _parts(models)
    return [model for model in dict.fromkeys(models) if model not in inner]


def _act(model: Any, actions: list[Action]) -> None:
    for action in actions:
        with _outside_zero_init():
            action(model)


@contextlib.contextmanager
def _outside_zero_init() -> Iterator[None]:
    """Within `deepspeed.zero.Init`, torch would make the probes' tensors on the GPU and in 16 bits."""
    zero: Any = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if zero is None:
        yield
        return
    zero.shutdown_init_context()
    try:
        yield
    finally:
        zero.restore_init_context()
