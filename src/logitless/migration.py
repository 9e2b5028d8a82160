"""Opening the patched models that format 1 pickled. Those name private objects, most of which are gone.

Each such name resolves to an inert record. As pickle fills in a module, the records are taken off it, and when the
whole model is filled in it is patched again with the options that they hold.
"""

import importlib.machinery
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from logitless.compat import modules
from logitless.compat.wrapping import wrap_once

_OLD_NAMES = {
    "logitless.hf.binding": ("Bound", "_method", "_replicate", "_state_that_pickles"),
    "logitless.hf.head": ("switch",),
    "logitless.hf.layers.lora": ("forward",),
    "logitless.hf.layers.mlp": ("forward",),
    "logitless.hf.layers.norm": ("forward",),
    "logitless.hf.layers.rotary": ("forward",),
    "logitless.hf.loss": ("loss_function",),
    "logitless.hf.tail": ("Tail",),
    "logitless.hf.trainer": ("install",),
    "logitless.integrations.guards": ("_FirstStep", "_refuse"),
    "logitless.integrations.switches": ("loss_from_logits",),
}
# `State` and `Swap` still exist. Pickle gives them their old fields, which are read here and then dropped with them.
_STATE, _SWAP, _INNER, _UNDO = "_logitless", "_logitless_swap", "_logitless_inner", "_logitless_undo"
_reports: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class _Record:
    def __init__(self, *arguments: Any) -> None:
        pass


class _Finder:
    """Gives each of those modules a `__getattr__` for its old names. One that is gone has nothing else."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _OLD_NAMES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path) or importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.loader.create_module = self.create_module  # type: ignore[method-assign, union-attr]
        return spec

    def create_module(self, spec: Any) -> types.ModuleType:
        def old_name(name: str) -> type:
            if name not in _OLD_NAMES[spec.name]:
                raise AttributeError(f"module {spec.name!r} has no attribute {name!r}")
            wrap_once(nn.Module, "__setstate__", _migrating)
            return type(name, (_Record,), {})

        module = types.ModuleType(spec.name)
        vars(module)["__getattr__"] = old_name
        return module

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _is_record(value: Any) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), _Record)


def _migrating(set_state: Callable[..., None]) -> Callable[..., None]:
    def wrapper(module: nn.Module, state: dict[str, Any]) -> None:
        set_state(module, state)
        modules.drop_hooks(vars(module), _is_record)
        old = _make_stock(module) if any(map(_is_record, state.values())) or _UNDO in state else {}
        if _SWAP in old:
            _reports[module] = old[_SWAP].report
        if hasattr(module, "get_output_embeddings"):
            _patch_again(module, old)

    return wrapper


def _make_stock(module: nn.Module) -> dict[str, Any]:
    """Remove what the old patch kept on the module, and return it."""
    state = vars(module)
    ours = [name for name in state if name.startswith(_STATE) or name in (modules.REPLICATE, "__getstate__")]
    old = {name: state.pop(name) for name in ours + [name for name in state if _is_record(state[name])]}
    for slot in {"forward", modules.ACCELERATE_FORWARD} & old.keys():
        state[slot] = old.get(_INNER) or types.MethodType(type(module).forward, module)
    if "forward" in old and old.get(_INNER) is None:
        del state["forward"]
    return old


def _patch_again(model: nn.Module, old: dict[str, Any]) -> None:
    """A model whose head stayed stock has no state of its own, and is known by the report of its layers."""
    kept = vars(old[_STATE]) if _STATE in old else {}
    report: Any = kept.get("report") or next((_reports[each] for each in model.modules() if each in _reports), None)
    is_outermost = report is not None and (kept or report.model == type(model).__name__)
    if not is_outermost and _UNDO not in old:
        return
    from logitless.hf.options import PatchOptions
    from logitless.hf.patching import patch_with

    for module in model.modules():
        _reports.pop(module, None)
    options = PatchOptions(
        head=bool(kept),
        layers=frozenset(kept.get("layer_kinds", report.fused_layers if report else ())),
        strict=bool(kept) and report.strict,
        precision=report.precision if kept else "exact",
        logits_in_eval=kept.get("logits_in_eval", False),
        token_scaling=kept.get("scales_in_training", False),
        cross_entropy=getattr(old.get(modules.LOSS_FUNCTION), "__name__", None) == "loss_from_logits",
        guards=_UNDO in old,
    )
    patch_with(model, options, report)
