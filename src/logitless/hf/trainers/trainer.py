"""What transformers' Trainer needs from a patched model, with no flag to set.

Trainer has no hook for these needs, so three of its methods are wrapped, once for the process. For a model that is not
patched they go straight to the original.
"""

import inspect
from collections.abc import Callable
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from logitless.compat.wrapping import for_each_subclass, wrap_once
from logitless.hf.context import local
from logitless.hf.forward import Smoothing
from logitless.hf.state import patched_within, state_of
from logitless.hf.trainers.trl.trainers import adopt
from logitless.ops.checks import IGNORE_INDEX

try:
    from transformers.trainer import Trainer
except ImportError:  # It imports every optional package that is installed. If one is broken, nobody can use Trainer.
    Trainer = None

# Before transformers 5 the smoother took the mean of each micro-batch.
_SMOOTHER_TAKES_COUNT = "num_items_in_batch" in inspect.signature(LabelSmoother.__call__).parameters
_NO_LABELS = (
    "a training step gave the model no labels (pass it `labels` and use `output.loss`, or compute your own loss from "
    "logitless.token_scores)"
)
_BYPASSED = (
    "a training step went around the patch, since other code took over the model's forward (switch off that "
    "library's fused loss, or for Liger call replace_liger)"
)


def install() -> None:
    if Trainer is not None:
        wrap_once(Trainer, "prediction_step", _keeping_logits)
        wrap_once(Trainer, "compute_loss", _smoothing_in_head)
        wrap_once(Trainer, "training_step", _noticing_bypass)
        # TRL goes around a patched forward. Importing it to hook it would cost seconds for those who do not use it.
        for_each_subclass(Trainer, adopt)


def _keeping_logits(original: Callable[..., Any]) -> Callable[..., Any]:
    """`compute_metrics` and `predict` get logits. A keyword would not reach the model past a custom `compute_loss`."""

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        before = local.keep_logits
        local.keep_logits = before or not prediction_loss_only
        try:
            return original(self, model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            local.keep_logits = before

    return prediction_step


def _noticing_bypass(original: Callable[..., Any]) -> Callable[..., Any]:
    """The model cannot report a call that never reaches it, nor tell one without labels from inference."""

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = patched_within(self.model)
        # nn.DataParallel's replicas keep to themselves that they were asked for logits.
        if model is None or self.args.n_gpu > 1:
            return original(self, *args, **kwargs)
        state = state_of(model)
        report, before = state.report, state.report.fused_calls
        state.was_called_without_labels = False
        loss = original(self, *args, **kwargs)
        explained = state.logits_were_asked_for or report.fallbacks.keys() - {_NO_LABELS, _BYPASSED}
        if report.fused and report.fused_calls == before and not explained:
            report.fall_back(_NO_LABELS if state.was_called_without_labels else _BYPASSED)
        return loss

    return training_step


def _smoothing_in_head(original: Callable[..., Any]) -> Callable[..., Any]:
    """To smooth labels Trainer takes them out of the batch and reads logits. Leave them in, for the head to do it."""

    def compute_loss(
        self: Any, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None, **kwargs: Any
    ) -> Any:
        if not _head_can_smooth(self, model, inputs):
            return original(self, model, inputs, return_outputs, num_items_in_batch, **kwargs)
        smoother, self.label_smoother = self.label_smoother, None
        smoothing = Smoothing(smoother.epsilon, num_items_in_batch if _SMOOTHER_TAKES_COUNT else None)
        try:
            inputs = {**inputs, "trainer_smoothing": smoothing}
            result = original(self, model, inputs, return_outputs, num_items_in_batch, **kwargs)
        finally:
            self.label_smoother = smoother
        if not smoothing.applied:
            raise RuntimeError(
                "logitless: the labels were not smoothed, since other code has taken over the patched model's forward. "
                "Call logitless.unpatch(model), or do without the other library's fused loss."
            )
        return result

    return compute_loss


def _head_can_smooth(trainer: Any, wrapped: Any, inputs: Any) -> bool:
    """Decide, and report the calls whose labels Trainer takes away, which the model could not tell from inference."""
    if (trainer.label_smoother is None and trainer.compute_loss_func is None) or "labels" not in inputs:
        return False
    model = patched_within(wrapped)
    if model is None or _under_sequence_parallelism(trainer):
        return False
    state = state_of(model)
    reason = _unsupported_reason(trainer, model, inputs)
    if reason is not None:
        if not local.keep_logits:
            state.report.fall_back(reason)
        return False
    if type(model).__name__ not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        state.report.note(
            f"Trainer's own label smoothing would not shift the labels of a {type(model).__name__}, a name that "
            "it does not know as a causal LM. The patched model shifts them, as its own loss does."
        )
    return True


def _under_sequence_parallelism(trainer: Any) -> bool:
    """There Trainer leaves the labels in the batch and does not smooth them."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    ulysses = getattr(config, "sp_backend", None) == "deepspeed" and getattr(config, "sp_enabled", False)
    return ulysses and trainer.model.training


def _unsupported_reason(trainer: Any, model: Any, inputs: Any) -> str | None:
    smoother = trainer.label_smoother
    if trainer.compute_loss_func is not None:
        return "Trainer's compute_loss_func reads the logits (a `compute_loss` on logitless.token_scores would not)"
    if trainer.args.n_gpu > 1:
        return "under nn.DataParallel Trainer smooths the labels of all replicas together"
    if type(smoother) is not LabelSmoother or smoother.ignore_index != IGNORE_INDEX:
        return "Trainer has a label smoother of its own"
    if "shift_labels" in inputs or "ignore_index" in inputs:
        return "Trainer's label smoother disregards the batch's shift_labels and ignore_index"
    # A module of the user's around the model may read the logits, or not pass our keyword on.
    outer = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if model is not outer and not hasattr(outer, "peft_config"):
        return f"Trainer smooths the labels of {type(outer).__name__}, which only contains the patched model"
    reason, transform, *_ = state_of(model).examine()
    is_aligned = transform is not None and not transform.shifts
    return reason or ("Trainer's label smoother shifts labels that this model takes as aligned" if is_aligned else None)
