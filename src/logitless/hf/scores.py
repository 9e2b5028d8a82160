"""Per-token scores from a patched model, computed inside its head's own call like the loss.

The model's forward runs without labels, as for inference. What it returns as logits is then the placeholder.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from logitless.hf import binding
from logitless.hf.backbone.memory.calls import within_budget
from logitless.hf.backbone.prepare import plan_backbone
from logitless.hf.context import during
from logitless.hf.forward import fusing
from logitless.hf.head import sharding
from logitless.hf.head.call import Call, Request, next_tokens, planned_scratch
from logitless.hf.head.loss import depend_on_placeholder
from logitless.hf.head.outputs import as_plain, require_no_placeholder
from logitless.hf.head.probe import call_kind
from logitless.hf.head.transform import LogitTransform
from logitless.hf.state import State, require_patched
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head.checks import checked_ids
from logitless.ops.head.dispatch import Result
from logitless.ops.head.labels import Targets
from logitless.ops.head.log_probs import score
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head


@dataclass
class TokenScores(ModelOutput):
    """Entry `t` scores `labels[:, t + 1]`, or `shift_labels[:, t]`. 0 where ignored, None if not asked for."""

    log_probs: Tensor | None = None
    mask: Tensor | None = None
    """True where the label counts."""
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    predicted: Tensor | None = None
    is_top1: Tensor | None = None
    score_log_probs: Tensor | None = None
    aux_loss: Tensor | None = None
    """With `router_logits`, what a mixture of experts returns when it is given `output_router_logits=True`."""
    router_logits: tuple[Tensor, ...] | None = None


def token_scores(
    model: nn.Module,
    *,
    outputs: Sequence[str] = (),
    temperature: float = 1.0,
    score_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    scratch_bytes: int | None = None,
    **inputs: Any,
) -> TokenScores:
    """Call a patched `model` on `inputs`, which hold `labels` or `shift_labels`, and score those without logits.

    Pass the outermost wrapper, the one that a training loop calls. The options are those of `linear_log_probs`;
    `score_ids` and `support_ids` are aligned with the labels and shifted with them.
    """
    require_patched(model)
    result = model(**inputs, scoring=Scoring(outputs, temperature, score_ids, support_ids, False, scratch_bytes))
    if not isinstance(result, TokenScores):
        raise TypeError(f"{type(model).__name__} returned a {type(result).__name__}, not the patched model's scores")
    return result


@dataclass(frozen=True)
class Scoring:
    """A request for scores. It travels through a model's wrappers as the keyword `scoring`."""

    outputs: Sequence[str] = ()
    temperature: float = 1.0
    score_ids: Tensor | None = None
    support_ids: Tensor | None = None
    uniform_upstream: bool = False
    scratch_bytes: int | None = None

    def run(self, model: Any, state: State, args: tuple[Any, ...], inputs: dict[str, Any]) -> TokenScores:
        named = state.name_arguments(args)
        if len(named | inputs) == len(args) + len(inputs):  # Or else the forward is left to say what is wrong.
            args, inputs = (), named | inputs
        labels, shifts = _take_labels(inputs, state)
        aligned = next_tokens(labels, IGNORE_INDEX) if shifts else labels
        scoring = dataclasses.replace(
            self,
            score_ids=_aligned_ids("score_ids", self.score_ids, labels, shifts),
            support_ids=_aligned_ids("support_ids", self.support_ids, labels, shifts),
        )
        call = open_call(model, state, _Request(LossOptions(), scoring=scoring), aligned, inputs)
        if inputs.get("return_dict") is False or not model.config.return_dict:
            inputs["return_dict"] = True
        plan_backbone(model, state, call, inputs)
        output = within_budget(model, state, call, functools.partial(answered, call, binding.call_inner), args, inputs)
        if call.watched_head is not None:
            require_no_placeholder(output)
        found = _collect(call, scoring, sharding.whole(as_plain(output.logits)))
        found["mask"] = aligned.to(found["log_probs"].device) != IGNORE_INDEX
        if shifts:
            # Copies, since FSDP's hook on an output that is a view would be lost to an edit in place.
            found = {
                name: each.narrow(labels.ndim - 1, 0, labels.shape[-1] - 1).clone() for name, each in found.items()
            }
        return TokenScores(**found, aux_loss=output.get("aux_loss"), router_logits=output.get("router_logits"))

    def score(self, head: Head, targets: Targets, placeholder: Tensor | None, fp8: bool = False) -> Result:
        score_ids, support_ids = (
            None if ids is None else ids.to(head.hidden.device) for ids in (self.score_ids, self.support_ids)
        )
        scores, placeholder, route = score(
            dataclasses.replace(head, temperature=self.temperature),
            targets,
            outputs=self.outputs,
            score_ids=score_ids,
            support_ids=support_ids,
            uniform_upstream=self.uniform_upstream,
            placeholder=placeholder,
            scratch_bytes=planned_scratch() if self.scratch_bytes is None else self.scratch_bytes,
            fp8=fp8,
        )
        names = (*self.outputs, *(() if score_ids is None else ("score_log_probs",)))
        return Result(scores.log_probs, placeholder, {name: getattr(scores, name) for name in names}, route)


@dataclass(frozen=True)
class _Request(Request):
    scoring: Scoring = Scoring()

    def answer(self, head: Head, targets: Targets, placeholder: Tensor, fp8: bool) -> Result:
        return self.scoring.score(head, targets, placeholder, fp8)


def _take_labels(inputs: dict[str, Any], state: State) -> tuple[Tensor, bool]:
    """Remove the labels as the model's loss reads them, and tell whether they are still to be shifted."""
    labels, aligned = inputs.pop("labels", None), inputs.pop("shift_labels", None)
    name, given = ("labels", labels) if aligned is None else ("shift_labels", aligned)
    if given is None:
        raise ValueError("scores need labels or shift_labels, given by name")
    if not torch.is_tensor(given):
        raise TypeError(f"{name} must be a tensor, not {type(given).__name__}")
    ignore_index = inputs.pop("ignore_index", None)
    if ignore_index is not None:
        if not isinstance(ignore_index, int) or isinstance(ignore_index, bool):
            raise TypeError(f"ignore_index must be an int, not {ignore_index!r}")
        given = torch.where(given == ignore_index, IGNORE_INDEX, given)
    return given, aligned is None and state.shifts_labels()


def _aligned_ids(name: str, ids: Tensor | None, labels: Tensor, shifts: bool) -> Tensor | None:
    if ids is None:
        return None
    if not torch.is_tensor(ids):
        raise TypeError(f"{name} must be a tensor, not {type(ids).__name__}")
    if ids.shape[:-1] != labels.shape:
        raise ValueError(
            f"{name} must have the labels' shape {tuple(labels.shape)} and one more axis, not {tuple(ids.shape)}"
        )
    return F.pad(ids[..., 1:, :], (0, 0, 0, 1), value=-1) if shifts else ids


def _collect(call: Call, scoring: Scoring, seen: Tensor) -> dict[str, Tensor]:
    """Return the scores by name. `seen` is what the model returned as its logits."""
    assert call.targets is not None
    if seen.shape[:-1] != call.aligned.shape:
        raise ValueError(f"the labels are {tuple(call.aligned.shape)}, but the model scores {tuple(seen.shape[:-1])}")
    result = call.result or _from_logits(scoring, seen, call.targets)
    if call.result is None:
        return {"log_probs": result.value, **result.outputs}
    # A loss may use any of the scores, and the engines' hooks on the placeholder must run whichever it is. Adding
    # to each one zero that depends on it takes a single check, and sends no gradient to a score that is left out.
    zero = depend_on_placeholder(call, result.value[..., :0].sum(), seen)
    found = {name: each + zero if each.requires_grad else each for name, each in result.outputs.items()}
    return {**found, "log_probs": result.value + zero}  # Also without gradients, or a compiled graph drops the check.


def _from_logits(scoring: Scoring, logits: Tensor, targets: Targets) -> Result:
    """The op picks chosen ids from a weight's rows, which logits do not have. So here they are gathered."""
    plain = dataclasses.replace(scoring, outputs=(*scoring.outputs, "logsumexp"), score_ids=None, support_ids=None)
    result = plain.score(Head(logits, None), targets, None)
    outputs = {name: result.outputs[name] for name in scoring.outputs}
    if scoring.support_ids is not None:
        support = checked_ids("support_ids", scoring.support_ids, Head(logits, None))
        labels = targets.labels.to(logits.device).clamp(min=0)[..., None]
        inside = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, labels, True)
        inside.scatter_(-1, torch.where(support < 0, labels, support), True)
        narrowed = Head(logits.masked_fill(~inside, -torch.inf), None)
        result = dataclasses.replace(plain, outputs=("logsumexp",)).score(narrowed, targets, None)
    if scoring.score_ids is not None:
        ids = checked_ids("score_ids", scoring.score_ids, Head(logits, None))
        picked = logits.gather(-1, ids.clamp(min=0)).to(result.value.dtype) / scoring.temperature
        wanted = (ids >= 0) & (targets.labels.to(ids.device) != IGNORE_INDEX)[..., None]
        outputs["score_log_probs"] = torch.where(wanted, picked - result.outputs["logsumexp"][..., None], 0)
    return Result(result.value, None, outputs, result.route)


def open_call(model: Any, state: State, request: Request, aligned: Tensor, inputs: dict[str, Any]) -> Call:
    """Plan a call in which the model's head answers `request`, or builds its logits if it cannot be fused."""
    verdict = state.examine(call_kind(model, inputs))
    call = Call(
        state.report, verdict.transform or LogitTransform(), request, aligned, aligned, True, IGNORE_INDEX, None
    )
    if verdict.unsupported_reason is not None:
        state.report.fall_back(verdict.unsupported_reason)
    return fusing(call, model, verdict)


def answered(call: Call, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, which must reach the head."""
    output = during(call, function, *args, **kwargs)
    if call.result is None and call.modules:
        raise RuntimeError(f"logitless: the forward of this {call.report.model} did not call its own head")
    return output
