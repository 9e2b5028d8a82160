"""Wrapping TRL's trainer classes, once each. A trainer whose model is not patched runs as it did."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from logitless.compat.wrapping import rebound, wrap_once
from logitless.hf.apply import apply
from logitless.hf.context import local
from logitless.hf.options import PatchOptions
from logitless.hf.state import patched_within, state_of
from logitless.hf.trainers.trl import distillation, internals, pairs
from logitless.hf.trainers.trl.forward import connect, outermost_head
from logitless.ops.checks import FP8_ALL

_SCORING = {"SFTTrainer", "DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer"}
# Where a trainer starts to call its models. They may have been patched at any time before.
_ENTRIES = ("train", "evaluate", "predict", "_precompute_ref_logps")


def adopt(cls: Any) -> None:
    if not cls.__module__.startswith("trl."):
        return
    if cls.__name__ in {*_SCORING, "DistillationTrainer"} and cls.__module__.startswith("trl.trainer."):
        module = sys.modules[cls.__module__]
        wrap_once(cls, "__init__", functools.partial(_allowing_adapters, module))
        if cls.__name__ == "DistillationTrainer":
            wrap_once(cls, "compute_loss", functools.partial(distillation.in_head, module))
    if cls.__name__ in pairs.READS and "concatenated_forward" in vars(cls) and internals.has_head():
        wrap_once(cls, "concatenated_forward", functools.partial(pairs.from_scores, cls))
    for name in filter(functools.partial(hasattr, cls), _ENTRIES):
        wrap_once(cls, name, _connecting)


def _allowing_adapters(module: Any, original: Callable[..., None]) -> Callable[..., None]:
    """The constructor refuses a head that is an instance of `BaseTunerLayer`. Nothing is an instance of `()`."""

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        model = args[0] if args else kwargs.get("model")
        # The cast replaces the head's forward with one that would ignore an adapter, so there the refusal stands.
        casts = any(getattr(each, "cast_lm_head_to_fp32", False) is True for each in (*args, *kwargs.values()))
        allowed = _patched(model) is not None and not casts and hasattr(module, "BaseTunerLayer")
        with rebound(module, "BaseTunerLayer", ()) if allowed and internals.has_head() else contextlib.nullcontext():
            original(self, *args, **kwargs)
        _connect_models(self)

    return construct


def _connecting(original: Callable[..., Any]) -> Callable[..., Any]:
    def enter(self: Any, *args: Any, **kwargs: Any) -> Any:
        needs_logits = _connect_models(self)
        with rebound(local, "keep_logits", True) if needs_logits else contextlib.nullcontext():
            return original(self, *args, **kwargs)

    return enter


def _connect_models(trainer: Any) -> bool:
    """Have the trainer's patched models answer for TRL's head. Return whether it will read their logits instead."""
    policy, reference = _patched(trainer.model), getattr(trainer, "ref_model", None)
    kinds = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.trainer.")}
    if not internals.has_head():
        return policy is not None and _reads_logits(trainer, policy)
    if policy is not None and (kinds & _SCORING or outermost_head(policy) is not None):
        state = state_of(policy)
        plain_sft = "SFTTrainer" in kinds and getattr(trainer.args, "loss_type", None) == "nll"
        connect(policy, uniform_upstream=plain_sft)
        if "SFTTrainer" not in kinds:
            note_noisy_ratios(policy)
        if plain_sft and (trainer.label_smoother is not None or trainer.compute_loss_func is not None):
            state.report.fall_back("SFTTrainer's label smoothing or compute_loss_func reads the logits")
        if isinstance(reference, nn.Module) and _patched(reference) is None:
            patch_reference(reference, policy)
    reference = _patched(reference)
    if reference is not None and (kinds & _SCORING or outermost_head(reference) is not None):
        connect(reference)
    return False


def patch_reference(reference: nn.Module, policy: nn.Module) -> None:
    """With the policy's layers a reference rounds as the policy does, so that equal weights give a log-ratio of 0."""
    state = state_of(policy)
    apply(reference, PatchOptions(layers=state.options.layers, strict=state.options.strict), state.restore)


def note_noisy_ratios(policy: nn.Module) -> None:
    if (report := state_of(policy).report).precision == FP8_ALL:
        report.note(
            f"precision={FP8_ALL!r} rounds the policy's matmuls and not those of a reference, a teacher or "
            "generation, so log-ratios are noisy even where the weights are equal: use 'fp8' or 'exact'"
        )


def _reads_logits(trainer: Any, policy: Any) -> bool:
    """A TRL from before it had a head of its own reads them, unless it believes that Liger has patched the model."""
    if getattr(trainer.args, "use_liger_kernel", False):
        return False
    remedy = f"upgrade to TRL {internals.TESTED}, or call replace_liger and set use_liger_kernel"
    state_of(policy).report.fall_back(f"the trainers of TRL {internals.version()} read the logits ({remedy})")
    return True


def _patched(model: Any) -> Any:
    return patched_within(model) if isinstance(model, nn.Module) else None
