"""Patching every model of a family, for callers who name the family before they have the model.

Liger swaps the family's classes. Here each model is patched once it is whole: its constructor may run on the meta
device or under ZeRO-3, and its loader may still replace modules.
"""

import gc
import importlib.util
import threading
from collections.abc import Callable, Iterable
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedModel

from logitless.compat.modules import LOADERS
from logitless.compat.wrapping import for_each_subclass, wrap_once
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
            for_each_subclass(cls, _wrap_constructor)
    for loader in LOADERS:
        wrap_once(PreTrainedModel, loader, _acting_when_whole)
    # Liger's head and RoPE reach models that already exist, and scripts rely on that.
    gc.collect()
    existing = [each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]
    existing = [model for model in existing if "config" in vars(model)]
    # The backbone of another family's patched model shares that model's report.
    taken = _parts(model for model in existing if is_patched(model))
    for model in _outermost([model for model in existing if action in _actions_for(model) and model not in taken]):
        action(model)


def _actions_for(model: Any) -> list[Action]:
    return next((_actions[cls.__module__] for cls in type(model).__mro__ if cls.__module__ in _actions), [])


def _wrap_constructor(cls: Any) -> None:
    """A subclass's too: its forward may need what its constructor sets after calling ours."""
    if "__init__" in vars(cls):
        wrap_once(cls, "__init__", _acting_when_whole)


def _acting_when_whole(make: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a constructor or a loader. The outermost one acts on the models that were made within it."""

    def build(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        _building.depth += 1
        try:
            result = make(first, *args, **kwargs)
            if not isinstance(first, type):
                _building.models.append(first)
        finally:
            _building.depth -= 1
            finished = []
            if not _building.depth:
                finished, _building.models = _building.models, []
        for model in _outermost(finished):
            for action in _actions_for(model):
                action(model)
        return result

    return build


def _parts(models: Iterable[Any]) -> set[Any]:
    return {part for model in models for part in model.modules() if part is not model}


def _outermost(models: list[Any]) -> list[Any]:
    inner = _parts(models)
    return [model for model in dict.fromkeys(models) if model not in inner]
