"""The wrapper around a patched model's own forward: it sees the labels, and sets up the call."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from logitless.compat.modules import is_replica
from logitless.hf import binding, peft
from logitless.hf.backbone.memory.calls import within_budget
from logitless.hf.backbone.prepare import plan_backbone
from logitless.hf.context import during, local
from logitless.hf.errors import UnsupportedModelError
from logitless.hf.head.call import Call, Request, next_tokens
from logitless.hf.head.examine import Verdict
from logitless.hf.head.loss import require_one_reader
from logitless.hf.head.modules import follow
from logitless.hf.head.outputs import SkippedLogits, require_no_placeholder, with_fields
from logitless.hf.head.probe import call_kind
from logitless.hf.head.transform import WAY_OUT, LogitTransform
from logitless.hf.layers.kinds import swap_layers
from logitless.hf.report import Report
from logitless.hf.state import STATE, State, state_of
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions


class Smoothing:
    """Trainer's label smoothing. It replaces the model's whole loss, auxiliary terms included.

    Not a dataclass: FSDP looks inside those, and would round the divisor to its compute dtype.
    """

    def __init__(self, epsilon: float, divisor: Any) -> None:
        self.epsilon, self.divisor = epsilon, divisor
        self.applied = False


@dataclass
class _Keywords:
    """The keywords that a patched forward takes beyond the model's own."""

    skip_logits: bool | None = None
    return_token_accuracy: bool = False
    trainer_smoothing: Smoothing | None = None
    return_predicted_tokens: bool = False
    use_token_scaling: bool = False


def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    state: State | None = model.__dict__.get(STATE)
    if state is None or not state.report.fused:
        return binding.call_inner(model, *args, **kwargs)
    if not torch.compiler.is_compiling():
        _follow_adapters(model, state)
    if (scoring := kwargs.pop("scoring", None)) is not None:
        return scoring.run(model, state, args, kwargs)  # See scores.py.
    options = _Keywords(
        kwargs.pop("skip_logits", None),
        kwargs.pop("return_token_accuracy", False),
        kwargs.pop("trainer_smoothing", None),
        kwargs.pop("return_predicted_tokens", False),
        kwargs.pop("use_token_scaling", state.options.token_scaling and model.training),
    )
    if options.skip_logits is not None and not isinstance(options.skip_logits, bool):
        raise TypeError(f"skip_logits must be True, False or None, not {options.skip_logits!r}")
    if options.skip_logits is False:
        state.logits_were_asked_for = True
    named = state.name_arguments(args)
    inputs = {**named, **kwargs}
    if inputs.get("labels") is None and inputs.get("shift_labels") is None:
        if options.skip_logits:
            raise ValueError("skip_logits=True needs labels or shift_labels: without them there are only logits")
        state.was_called_without_labels = True
        return _run(model, None, args, kwargs)
    if len(inputs) != len(args) + len(kwargs):
        return _run(model, None, args, kwargs)  # An argument too many or given twice: let the forward say so.
    call = _prepare(model, state, options, inputs)
    if call is None:
        if options.use_token_scaling:
            raise UnsupportedModelError(f"use_token_scaling=True cannot reach the loss of this {state.report.model}")
        return _run(model, None, args, kwargs)
    as_tuple = _asks_for_tuple(model, inputs)
    plan_backbone(model, state, call, inputs)
    output = _finish(_run(model, call, (), inputs), call, options)
    return output.to_tuple() if as_tuple else output


def _follow_adapters(model: Any, state: State) -> None:
    # Not during a reference pass, which may come between a checkpointed forward and its recomputation.
    may_change = torch.is_grad_enabled() and not is_replica(model)
    if may_change and state.options.layers and peft.adapters_of(model) != state.adapters:
        state.adapters = peft.adapters_of(model)
        swap_layers(model, state.options.layers, state.report)


def _on_replica(replica: Any) -> None:
    state = vars(replica).get(STATE)
    if state is not None:
        vars(replica)[STATE] = state = copy.copy(state)
        state.keep_logits = local.keep_logits


forward.on_replica = _on_replica  # type: ignore[attr-defined]


def _run(model: Any, call: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    run = (
        binding.call_inner
        if local.call is None and call is None
        else functools.partial(during, call, binding.call_inner)
    )
    return within_budget(model, state_of(model), call, run, args, kwargs)


def _asks_for_tuple(model: Any, inputs: dict[str, Any]) -> bool:
    """Have the forward return named fields in any case."""
    asked = inputs.get("return_dict")
    if model.config.return_dict if asked is None else asked:
        return False
    inputs["return_dict"] = True
    return True


def _prepare(model: Any, state: State, options: _Keywords, inputs: dict[str, Any]) -> Call | None:
    """Plan the call, and edit `inputs` for it. None leaves the whole call to the stock model."""
    keep = local.keep_logits or state.keep_logits or (state.options.logits_in_eval and not model.training)
    keep = keep if options.skip_logits is None else not options.skip_logits
    if inputs.get("fused_lm_head"):
        verdict = Verdict("TRL's own head was asked for")
    else:
        verdict = state.examine(call_kind(model, inputs))
    if keep:
        state.report.count_call_with_logits()
    elif verdict.unsupported_reason is not None:
        state.report.fall_back(verdict.unsupported_reason)
    if verdict.transform is None:
        return None
    call = _describe(state.report, verdict.transform, options, inputs)
    if call.preshifted and verdict.gets_shift_labels:
        inputs["shift_labels"], call.gives_shift_labels = call.aligned, True
    return call if keep or verdict.unsupported_reason else fusing(call, model, verdict)


def fusing(call: Call, model: Any, verdict: Verdict) -> Call:
    """Have the head of `model` answer the call, and start reading the labels from the device."""
    call.modules = [follow(model, path) for path in verdict.switched]
    call.watched_head = None if verdict.watched_head is None else follow(model, verdict.watched_head)
    call.targets = Targets(call.aligned, ignore_index=call.ignore_index)
    return call


def _describe(report: Report, transform: LogitTransform, options: _Keywords, inputs: dict[str, Any]) -> Call:
    passed = {name: inputs[name] for name in transform.passed_on if inputs.get(name) is not None}
    ignore_index, count = passed.get("ignore_index", IGNORE_INDEX), passed.get("num_items_in_batch")
    # Our loss function supplies shift_labels itself, since not every forward passes them on.
    labels, aligned = inputs.get("labels"), inputs.pop("shift_labels", None)
    for name, value in (("labels", labels), ("shift_labels", aligned)):
        if value is not None and not torch.is_tensor(value):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if labels is None:
        labels = inputs["labels"] = aligned  # Without labels a stock forward computes no loss.
    assert labels is not None
    preshifted = aligned is not None
    if aligned is None:
        aligned = next_tokens(labels, ignore_index) if transform.shifts else labels
    return Call(report, transform, _request(options, count), labels, aligned, preshifted, ignore_index, count)


def _request(options: _Keywords, count: Any) -> Request:
    smoothing = options.trainer_smoothing or Smoothing(0.0, count)
    outputs = ("predicted",) if options.return_token_accuracy or options.return_predicted_tokens else ()
    if not options.use_token_scaling:
        return Request(LossOptions(label_smoothing=smoothing.epsilon), smoothing.divisor, outputs)
    if smoothing.epsilon:
        raise ValueError(f"use_token_scaling=True cannot be combined with label_smoothing_factor={smoothing.epsilon}")
    return Request(LossOptions("none"), count, outputs, token_scaling=True)


def _finish(output: Any, call: Call, options: _Keywords) -> Any:
    fields: dict[str, Any] = {}
    if call.result is not None:
        if call.loss is None:
            raise RuntimeError(f"logitless: the forward ran the head but not the loss. {WAY_OUT}")
        if call.watched_head is not None:
            require_no_placeholder(output)
        require_one_reader(call, output.loss)
        fields["logits"] = SkippedLogits()
    elif call.modules:
        call.decline("the forward did not call its head")
    if options.trainer_smoothing is not None and call.loss is not None:
        fields["loss"], options.trainer_smoothing.applied = call.loss, True
    if call.request.outputs:
        fields |= _predictions(call, output, options)
    return with_fields(output, **fields) if fields else output


def _predictions(call: Call, output: Any, options: _Keywords) -> dict[str, torch.Tensor]:
    predicted = (output.logits.argmax(-1) if call.result is None else call.result.outputs["predicted"]).flatten()
    aligned = call.aligned.flatten().to(predicted.device)
    counted, fields = aligned != call.ignore_index, {}
    if options.return_token_accuracy:
        fields["token_accuracy"] = ((predicted == aligned) & counted).sum() / counted.sum().clamp(min=1)
    if options.return_predicted_tokens:
        fields["predicted_tokens"] = torch.where(counted, predicted, -1)
    return fields
