"""TRL's distillation loss, computed inside the call of the student's head.

TRL runs both backbones itself and hands their hidden states and head weights to one function, which is replaced for
the length of a patched student's step. The teacher takes no gradient, so its weight is used as TRL hands it over.
"""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitless.compat.wrapping import rebound
from logitless.hf.head import sharding
from logitless.hf.head.call import Request
from logitless.hf.head.loss import depend_on_placeholder
from logitless.hf.head.transform import LogitTransform
from logitless.hf.scores import answered, open_call
from logitless.hf.state import patched_within, state_of
from logitless.hf.trainers.trl import internals
from logitless.hf.trainers.trl.fallback import leave_to_trl, require_no_adapter
from logitless.ops.checks import IGNORE_INDEX
from logitless.ops.head.dispatch import Result, project
from logitless.ops.head.labels import Targets
from logitless.ops.head.objective import LossOptions
from logitless.ops.head.types import Head, Teacher

_LOSS, _GATHER = "_chunked_divergence_loss", "maybe_gather_lm_head_ctx"
_OF_EACH = ("hidden_states", "lm_head_weight", "lm_head_bias", "logit_scale", "final_logit_softcapping")
_PARAMETERS = {
    *("completion_mask", "beta", "num_items_in_batch", "temperature"),
    *(f"{who}_{name}" for who in ("student", "teacher") for name in _OF_EACH),
}
_WIDTH = "vocab_size"
"""From TRL 1.21 on, how many of a padded head's rows are scored."""


def in_head(module: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the `compute_loss` of the trainer that `module` defines."""

    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        student = patched_within(self.model)
        if student is None:
            require_no_adapter(self.accelerator.unwrap_model(self.model), "the model is not patched")
            return original(self, *args, **kwargs)
        try:
            divergence = _Divergence(student, module)
        except internals.UnknownInternals as error:
            leave_to_trl(student, str(error))
            return original(self, *args, **kwargs)
        with rebound(module, _LOSS, divergence), _with_a_bias(student.get_output_embeddings()):
            loss = original(self, *args, **kwargs)
        if not divergence.called:
            leave_to_trl(student, str(internals.UnknownInternals(f"the trainer did not call {_LOSS}")))
        return loss

    return compute_loss


@contextlib.contextmanager
def _with_a_bias(head: Any) -> Iterator[None]:
    """TRL reads the head's `bias` only to pass it on, and a head with trainable tokens has no such attribute."""
    lacking = not hasattr(head, "bias")
    if lacking:
        vars(head)["bias"] = None
    try:
        yield
    finally:
        if lacking:
            del vars(head)["bias"]


@dataclass(frozen=True)
class _Request(Request):
    teacher: Teacher | None = None

    def answer(self, head: Head, targets: Targets, placeholder: Tensor, fp8: bool) -> Result:
        assert self.teacher is not None
        head = dataclasses.replace(head, temperature=self.teacher.head.temperature)
        divisor = self.divisor.to(head.hidden.device).reshape(()) if isinstance(self.divisor, Tensor) else self.divisor
        return project(
            head,
            targets,
            self.options,
            teacher=self.teacher,
            divisor=divisor,
            outputs=self.outputs,
            placeholder=placeholder,
            fp8=fp8,
        )


class _Divergence:
    """Stands in for TRL's function: returns the loss, the sum of the student's entropies, and the number of tokens."""

    def __init__(self, student: Any, module: Any) -> None:
        self.student, self.called = student, False
        self.theirs = _require(module, _LOSS)
        self.gather = _require(sys.modules.get("trl.trainer.utils"), _GATHER)
        self.signature = inspect.signature(self.theirs)
        internals.require_same(f"the parameters of {_LOSS}", self.signature.parameters.keys() - {_WIDTH}, _PARAMETERS)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        self.called = True
        given = self.signature.bind(*args, **kwargs)
        given.apply_defaults()
        if reason := self._unsupported_reason():
            leave_to_trl(self.student, reason)
            return self.theirs(*args, **kwargs)
        with self.gather(given.arguments["teacher_lm_head_weight"], given.arguments["teacher_lm_head_bias"]):
            answer = self._compute(given.arguments)
        if answer is None:
            require_no_adapter(self.student, "the head could not be fused")
        return answer or self.theirs(*args, **kwargs)

    def _unsupported_reason(self) -> str | None:
        if (getattr(self.student, "tp_size", None) or 1) > 1:
            return "a divergence needs the whole vocabulary, and the student is tensor parallel"
        return state_of(self.student).examine().unsupported_reason

    def _compute(self, given: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return None if the head declines, which it has then reported."""
        counted = given["completion_mask"] != 0
        teacher = Teacher(_teacher_head(given), given["beta"])
        request = _Request(LossOptions(), given["num_items_in_batch"], ("entropy",), teacher)
        call = open_call(self.student, state_of(self.student), request, torch.where(counted, 0, IGNORE_INDEX), {})
        # The model's own code does not run between TRL's hidden states and this loss, so TRL's account of it holds.
        call.transform = LogitTransform(
            given["student_logit_scale"], given["student_final_logit_softcapping"], given.get(_WIDTH)
        )
        placeholder = answered(call, self.student.get_output_embeddings(), given["student_hidden_states"])
        if call.result is None:
            return None
        call.transform = LogitTransform()  # Nor does it run on the placeholder.
        loss = depend_on_placeholder(call, call.result.value, placeholder)
        return loss, call.result.outputs["entropy"].detach().sum(), counted.sum()


def _teacher_head(given: dict[str, Any]) -> Head:
    hidden, weight, bias = (given[f"teacher_{name}"] for name in _OF_EACH[:3])
    # Under FSDP2's mixed precision the weight at rest is the fp32 master copy.
    weight = sharding.whole(weight.detach()).to(hidden.dtype)
    return Head(
        hidden.detach(),
        weight,
        None if bias is None else sharding.whole(bias.detach()),
        scale=given["teacher_logit_scale"],
        softcap=given["teacher_final_logit_softcapping"],
        temperature=given["temperature"],
        width=given.get(_WIDTH),
    )


def _require(module: Any, name: str) -> Callable[..., Any]:
    if not hasattr(module, name):
        raise internals.UnknownInternals(f"{name} has moved")
    return getattr(module, name)
