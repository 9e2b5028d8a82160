"""`patch` and `unpatch`."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from logitless.hf import binding
from logitless.hf.forward import forward
from logitless.hf.head import modules as heads
from logitless.hf.head.loss import loss_function
from logitless.hf.layers import kinds as swapping
from logitless.hf.report import FallbackWarning, Report, UnsupportedModelError
from logitless.hf.state import STATE, State, examine, positional_names
from logitless.hf.trainers import trainer
from logitless.ops.checks import asks_for_fp8
from logitless.ops.head.routes import choose_route

_UNDO = "_logitless_undo"


def patch(
    model: nn.Module,
    *,
    head: bool = True,
    layers: bool | Collection[str] = True,
    strict: bool = False,
    precision: str = "exact",
) -> Report:
    """Make this one model compute its loss without logits and run faster layers, in place, and report what was fused.

    `model` is a transformers model with an LM head, or a PEFT, DDP, FSDP, DeepSpeed or compiled wrapper of one. A head
    that cannot be fused stays stock, with one warning; with `strict` it raises UnsupportedModelError, now or on the
    call. `layers` may list some of "rms_norm", "rope", "swiglu", "geglu" and "lora". `precision="fp8"` runs most of
    the head's backward products in FP8, on calls that gain from it.
    Patching again brings the same report up to date.
    """
    for name, value in (("head", head), ("strict", strict)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if asks_for_fp8(precision) and not head:
        raise ValueError("precision='fp8' is for the fused head, and head=False leaves that stock")
    kinds, target = swapping.chosen_kinds(layers), find_model(model)
    report = swapping.report_of(target) or Report(type(target).__name__)
    state = vars(target).get(STATE) or State(report, trainer.install, positional_names(target))
    if head:
        _patch_head(model, target, state, strict)
    else:
        _leave_stock(target, state.report, "head=False")
    swapping.swap_layers(target, kinds, state.report)
    state.logits_in_eval = False
    state.report.precision, state.report.ran_in_fp8 = precision if state.report.fused else "exact", None
    state.layer_kinds, state.adapters = kinds, swapping.adapters_of(target)
    return state.report


def _patch_head(model: nn.Module, target: Any, state: State, strict: bool) -> None:
    try:
        _require_plain_wrappers(model)
        state.probed_with = None
        parts, _ = examine(target, state)
    except UnsupportedModelError as error:
        if strict:
            raise UnsupportedModelError(f"{state.report.model} cannot be fused: {error}") from error
        message = f"logitless: the head of {state.report.model} stays stock, as {error}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
        _leave_stock(target, state.report, str(error))
        return
    _install(target, state, parts)
    _foresee_route(state.report, parts)
    state.report.fused, state.report.strict = True, strict


def unpatch(model: nn.Module) -> None:
    """Return the model to stock. Does nothing to one that is not patched."""
    target = find_model(model)
    for undo in vars(target).pop(_UNDO, ()):
        undo()
    _restore(target)


def on_unpatch(model: nn.Module, undo: Callable[[], None]) -> None:
    """For what an integration adds to a model. `undo` is copied and pickled with it, so it cannot be a closure."""
    vars(model).setdefault(_UNDO, []).append(undo)


def _restore(target: Any) -> None:
    swapping.restore_layers(target)
    state = vars(target).pop(STATE, None)
    if state is None:
        return
    if vars(target).get("_loss_function") is loss_function:
        del vars(target)["_loss_function"]
        if state.had_loss_function:
            target.loss_function = ForCausalLMLoss
    for module in target.modules():
        if STATE not in vars(module):
            binding.unbind(module)
    state.report.fused, state.report.head, state.report.expected_route = False, "unpatched", None
    state.report.precision = "exact"


def find_model(model: nn.Module) -> Any:
    """The outermost transformers model inside any wrappers."""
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


def _require_plain_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ == "CPTEmbedding":
            raise UnsupportedModelError("PEFT's context-aware prompt tuning computes its own loss from the logits")


def _install(model: Any, state: State, parts: heads.Parts) -> None:
    if STATE not in vars(model):
        state.had_loss_function = "_loss_function" in vars(model)
    vars(model)[STATE] = state
    model.loss_function = loss_function
    binding.bind(model, forward)
    heads.bind(parts)
    trainer.install()


def _leave_stock(model: Any, report: Report, reason: str) -> None:
    _restore(model)
    report.head = reason


def _foresee_route(report: Report, parts: heads.Parts) -> None:
    # Only the weight's device and dtype are looked at, which every engine leaves in place.
    linear = parts.linears[-1]
    weight = getattr(linear, "weight", None)
    if report.route is None and torch.is_tensor(weight) and not weight.is_meta:
        choice = choose_route(weight.device, weight.dtype, linear.in_features, lora="lora" in parts.kinds)
        report.expected_route, report.route_reason = choice.name, choice.reason
