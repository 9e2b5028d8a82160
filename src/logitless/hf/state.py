"""What is kept on a patched model."""

import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from logitless.compat.compiler import add_guard, runs_while_tracing
from logitless.hf import binding
from logitless.hf.errors import Unsupported
from logitless.hf.head.examine import Verdict, examine
from logitless.hf.head.loss import LossFunction
from logitless.hf.head.probe import CallKind
from logitless.hf.head.transform import LogitTransform
from logitless.hf.hooks import require_no_mode
from logitless.hf.options import PatchOptions
from logitless.hf.report import Report
from logitless.hf.snapshot import Memo

STATE = binding.PREFIX
_KEYS = itertools.count()
_STATES: weakref.WeakValueDictionary[str, "State"] = weakref.WeakValueDictionary()


class State:
    def __init__(self, model: Any, options: PatchOptions, report: Report, restore: Callable[..., Any]) -> None:
        self.model = model
        """What is examined, also for nn.DataParallel's replicas."""
        self.options, self.report, self.memo = options, report, Memo()
        self.restore = restore
        """The function through which the model is pickled and copied."""
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        self.positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        self.adapters: tuple[int, ...] = ()
        """Those that the model had when its layers were swapped."""
        self.graphs: Any = None
        """The model's `Graphs`, from the first call that may use them."""
        self.memory: Any = None
        """The model's `Memory`, from the first call that is planned."""
        self.keep_logits = False
        """Set on nn.DataParallel's replicas, whose threads cannot see the caller's wish."""
        self.logits_were_asked_for = False
        self.was_called_without_labels = False
        self.logged: Any = None
        """What an integration last printed of the report."""
        self.key = str(next(_KEYS))  # Text, since torch.compile makes a number that changes symbolic.
        _STATES[self.key] = self

    def name_arguments(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Name the forward's positional arguments. torch 2.8 cannot trace a `zip` of unequal lengths."""
        return {name: args[at] for at, name in enumerate(self.positional[: len(args)])}

    def examine(self, kind: CallKind | None = None) -> Verdict:
        """Find out whether this kind of call can be fused now."""
        kind = kind or CallKind()
        if torch.compiler.is_dynamo_compiling():
            reason, transform, *rest = _examine_while_tracing(self.key, tuple(kind))
            verdict = Verdict(reason, None if transform is None else LogitTransform(*transform), *rest)
        else:
            verdict = _examine(self, kind)
        try:
            require_no_mode()
        except Unsupported as error:
            return verdict.refused(str(error))
        return verdict

    def shifts_labels(self) -> bool:
        """False for a model whose loss takes its labels as aligned, as an encoder-decoder's does."""
        transform = self.examine().transform
        return transform is None or transform.shifts


def _examine(state: State, kind: CallKind) -> Verdict:
    verdict = examine(state.model, kind, state.memo, state.report)
    if state.report.fused and not isinstance(state.model.loss_function, LossFunction):
        return Verdict(verdict.unsupported_reason or "its loss function was set after the patch (patch again)")
    return verdict


@runs_while_tracing
def _examine_while_tracing(key: str, kind: tuple[Any, ...]) -> tuple[Any, ...]:
    """The examination runs as real Python, and becomes a guard, so that another verdict compiles the call again."""
    verdict = _examine(_STATES[key], CallKind(*kind))
    if not add_guard(lambda: key in _STATES and _examine(_STATES[key], CallKind(*kind)) == verdict, "logitless' head"):
        verdict = verdict.refused("this torch cannot check the head before each compiled call")
    return verdict.unsupported_reason, verdict.transform and tuple(verdict.transform), *verdict[2:]


def state_by_key(key: str) -> State:
    return _STATES[key]


def state_of(model: nn.Module) -> State:
    return vars(model)[STATE]


def is_patched(model: nn.Module) -> bool:
    """Tell whether this very module's head is fused. Wrappers pass attributes through, so `hasattr` would not do."""
    return STATE in vars(model) and state_of(model).report.fused


def patched_within(model: nn.Module) -> Any:
    return next((module for module in model.modules() if is_patched(module)), None)


def require_patched(model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    patched = patched_within(model)
    if patched is None:
        raise ValueError(f"this {type(model).__name__} is not patched: call logitless.patch(model) and read its report")
    return patched
