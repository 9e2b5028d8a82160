"""Wrapping TRL's trainer classes, once each. A trainer whose model is not patched runs as it did."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from logitless.compat.wrapping import rebound
from logitless.hf import patch
from logitless.hf.state import patched_within, state_of
from logitless.hf.trainers.trl import distillation
from logitless.hf.trainers.trl.forward import connect, outermost_head

_SCORING = {"SFTTrainer", "DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer"}
# Where a trainer starts to call its models. They may have been patched at any time before.
_ENTRIES = ("train", "evaluate", "predict", "_precompute_ref_logps")


def adopt(cls: Any) -> None:
    if vars(cls).get("_adopted_by_logitless"):
        return
    cls._adopted_by_logitless = True
    if cls.__name__ in {*_SCORING, "DistillationTrainer"} and cls.__module__.startswith("trl.trainer."):
        cls.__init__ = _allowing_adapters(cls.__init__, sys.modules[cls.__module__])
        if cls.__name__ == "DistillationTrainer":
            distillation.adopt(cls)
    for name in _ENTRIES:
        # An entry that the class inherits from TRL's base trainer has been wrapped there.
        if hasattr(cls, name) and (name in vars(cls) or not hasattr(getattr(cls, name), "connects_logitless")):
            setattr(cls, name, _connecting(cls, name))


def _allowing_adapters(original: Callable[..., None], module: Any) -> Callable[..., None]:
    """The constructor refuses a head that is an instance of `BaseTunerLayer`. Nothing is an instance of `()`."""

    @functools.wraps(original)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        model = args[0] if args else kwargs.get("model")
        # The cast replaces the head's forward with one that would ignore an adapter, so there the refusal stands.
        casts = any(getattr(each, "cast_lm_head_to_fp32", False) is True for each in (*args, *kwargs.values()))
        allowed = _patched(model) is not None and not casts and hasattr(module, "BaseTunerLayer")
        with rebound(module, "BaseTunerLayer", ()) if allowed else contextlib.nullcontext():
            original(self, *args, **kwargs)
        _connect_models(self)

    return construct


def _connecting(cls: Any, name: str) -> Callable[..., Any]:
    own = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def enter(self: Any, *args: Any, **kwargs: Any) -> Any:
        _connect_models(self)
        # An inherited method is looked up on each call, since other libraries replace Trainer's.
        return getattr(super(cls, self), name)(*args, **kwargs) if own is None else own(self, *args, **kwargs)

    enter.connects_logitless = True  # type: ignore[attr-defined]
    return enter


def _connect_models(trainer: Any) -> None:
    policy, reference = _patched(trainer.model), getattr(trainer, "ref_model", None)
    kinds = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.trainer.")}
    if policy is not None and (kinds & _SCORING or outermost_head(policy) is not None):
        report = state_of(policy).report
        plain_sft = "SFTTrainer" in kinds and getattr(trainer.args, "loss_type", None) == "nll"
        connect(policy, uniform_upstream=plain_sft)
        if plain_sft and (trainer.label_smoother is not None or trainer.compute_loss_func is not None):
            report.fall_back("SFTTrainer's label smoothing or compute_loss_func reads the logits")
        if isinstance(reference, nn.Module) and _patched(reference) is None:
            # With the policy's layers it rounds as the policy does, so that equal weights give a log-ratio of 0.
            patch(reference, layers=state_of(policy).layer_kinds, strict=report.strict)
    reference = _patched(reference)
    if reference is not None and (kinds & _SCORING or outermost_head(reference) is not None):
        connect(reference)


def _patched(model: Any) -> Any:
    return patched_within(model) if isinstance(model, nn.Module) else None
