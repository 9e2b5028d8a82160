"""What is kept on a patched model, and the one way to find its head and tail."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from logitless.hf import binding
from logitless.hf.head import modules as head
from logitless.hf.head.loss import loss_function
from logitless.hf.head.probe import probe, tail_settings
from logitless.hf.head.transform import Tail
from logitless.hf.report import Report, UnsupportedModelError

STATE = "_logitless"
# These wrap a model's forward without reading its logits.
_WRAPPERS = ("accelerate.", "deepspeed.", "torch.", "transformers.", "trl.")


@dataclass
class State:
    """Kept on a patched model."""

    report: Report
    on_unpickle: Callable[[], None]
    """What `patch` does for the whole process, which a model that is unpickled in a new one has not been through."""
    positional: tuple[str, ...] = ()
    """The forward's parameters that can be given by position."""
    tail: Tail | str = ""
    """The last probe's result, or its reason for refusing."""
    probed_with: list[Any] | None = None
    had_loss_function: bool = False
    keep_logits: bool = False
    """Set on nn.DataParallel's replicas, whose threads cannot see the caller's wish."""
    layer_kinds: frozenset[str] = frozenset()
    adapters: tuple[int, ...] = ()
    """Those that the model had when its layers were swapped."""
    logits_were_asked_for: bool = False
    """Whether any call has passed `skip_logits=False`."""
    logits_in_eval: bool = False
    """Whether `skip_logits` defaults to False in evaluation mode, as it does in Liger."""
    scales_in_training: bool = False
    """Whether `use_token_scaling` defaults to True in training mode."""

    def shifts_labels(self) -> bool:
        """False for a model whose loss takes its labels as aligned, as an encoder-decoder's does."""
        return isinstance(self.tail, str) or self.tail.shifts

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.on_unpickle()


def is_patched(model: nn.Module) -> bool:
    """This very module. Wrappers pass attributes through, so `hasattr` would not do."""
    return STATE in vars(model)


def state_of(model: nn.Module) -> State:
    return vars(model)[STATE]


def require_patched(model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    patched = patched_within(model)
    if patched is None:
        raise ValueError(f"this {type(model).__name__} is not patched: call logitless.patch(model) and read its report")
    return patched


def patched_within(model: nn.Module) -> Any:
    return next((module for module in model.modules() if is_patched(module)), None)


def positional_names(model: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def examine(model: Any, state: State) -> tuple[head.Parts, Tail]:
    """The model's head and tail as they are now: PEFT, FSDP and resizing replace the head after the patch."""
    if model.loss_function is not loss_function and model.loss_function is not ForCausalLMLoss:
        name = getattr(model.loss_function, "__name__", type(model.loss_function).__name__)
        raise UnsupportedModelError(f"its loss function is {name}, not ForCausalLMLoss")
    module = model.get_output_embeddings()
    parts = head.take_apart(module)
    if not torch.compiler.is_compiling():
        if source := binding.foreign_forward(model, _WRAPPERS, outer=False):
            raise UnsupportedModelError(f"its forward was replaced by code from {source}")
        now = tail_settings(model)
        if now != state.probed_with:
            try:
                state.tail = probe(model, module, parts.linears[-1])
            except UnsupportedModelError as error:
                state.tail = str(error)
            state.probed_with = now
    if isinstance(state.tail, str):
        raise UnsupportedModelError(state.tail)
    if not torch.compiler.is_compiling():
        state.report.head = ", ".join([*parts.terms(), *state.tail.terms()])
    return parts, state.tail
