"""Patching and unpatching one model. Nothing here changes the process."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from logitless.hf import binding, guards, peft
from logitless.hf.backbone.memory.report import MemoryReport
from logitless.hf.errors import FallbackWarning, UnsupportedModelError
from logitless.hf.forward import forward
from logitless.hf.head.examine import examine
from logitless.hf.head.loss import install_loss
from logitless.hf.head.probe import CallKind
from logitless.hf.layers.kinds import restore_layers, swap_layers
from logitless.hf.options import PatchOptions
from logitless.hf.report import Report
from logitless.hf.state import STATE, State, is_patched, state_of


def apply(model: nn.Module, options: PatchOptions, restore: Callable[..., Any], report: Report | None = None) -> Report:
    """Patch the transformers model inside `model`. With the `report` of an earlier patch, its head is not refused."""
    target, is_restored = find_model(model), report is not None
    before = vars(target).get(STATE)
    state = State(target, options, before.report if before else report or Report(type(target).__name__), restore)
    state.logged = before and before.logged
    reason = _head_unsupported_reason(model, state) if options.head else "head=False"
    if reason is None or (is_restored and options.head):
        _fuse_head(target, state)
    else:
        if options.head:
            _refuse(state, reason)
        remove(target)
        state.report.head = state.report.head if is_restored else reason
    swap_layers(target, options.layers, state.report)
    state.adapters = peft.adapters_of(target)
    if options.cross_entropy or state.report.fused:
        install_loss(target).uses_cross_entropy = options.cross_entropy
    if options.guards:
        guards.install(target, state.report)
    if state.report.fused or state.report.fused_layers or options.cross_entropy or options.guards:
        vars(target).update({STATE: state, "__reduce_ex__": functools.partial(_reduce, target)})
        binding.mark(target)
    return state.report


def remove(model: nn.Module) -> None:
    """Return a transformers model to stock."""
    if STATE in vars(model):
        report = state_of(model).report
        report.fused, report.head, report.expected_route, report.precision = False, "unpatched", None, "exact"
        report.unpad, report.graphs, report.memory = False, False, None
        report.recorded_sizes, report.graph_bytes = [], 0
    restore_layers(model)
    for module in model.modules():
        if module is model or not is_patched(module):  # A model inside it may have a fused head of its own.
            binding.unbind(module)


def find_model(model: nn.Module) -> Any:
    """Find the outermost transformers model inside any wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    found: list[Any] = []
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not any(module in outer.modules() for outer in found):
            found.append(module)
    if len(found) > 1:
        found = [module for module in found if module.get_output_embeddings() is not None] or found
    if not found:
        raise TypeError(f"model must be or contain a transformers model, and {type(model).__name__} does not")
    if len(found) > 1:
        names = ", ".join(type(module).__name__ for module in found)
        raise ValueError(f"{type(model).__name__} holds several models ({names}): pass the one that is meant")
    return found[0]


def _head_unsupported_reason(outermost: nn.Module, state: State) -> str | None:
    if any(type(module).__name__ == "CPTEmbedding" for module in outermost.modules()):
        return "PEFT's context-aware prompt tuning computes its own loss from the logits"
    return examine(state.model, CallKind(), state.memo, state.report).unsupported_reason


def _fuse_head(model: Any, state: State) -> None:
    binding.bind(model, forward)
    report = state.report
    report.fused, report.strict, report.precision = True, state.options.strict, state.options.precision
    report.unpad, report.graphs = state.options.unpads, state.options.graphs
    report.memory = None if state.options.memory is None else MemoryReport(state.options.memory)
    report.recorded_sizes, report.graph_bytes = [], 0


def _refuse(state: State, reason: str) -> None:
    if state.options.strict:
        raise UnsupportedModelError(f"{state.report.model} cannot be fused: {reason}")
    warnings.warn(
        f"logitless: the head of {state.report.model} stays stock, as {reason}", FallbackWarning, stacklevel=5
    )


def _reduce(model: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickle or copy a patched model as the stock model, its options and its report."""
    state = state_of(model)
    options = {**dataclasses.asdict(state.options), "head": state.report.fused, "precision": state.report.precision}
    return state.restore, (type(model), options, state.report), binding.stock_state(model)
