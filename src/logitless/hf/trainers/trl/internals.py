"""Finding TRL's head among the wrappers of a model's forward, and reading what it was asked to compute.

None of this is TRL's public interface. So whatever differs from what is expected is refused: a new option would
otherwise be dropped without a word.
"""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from logitless.compat.wrapping import closure_of
from logitless.hf import binding
from logitless.hf.errors import Unsupported
from logitless.hf.hooks import origin

TESTED = "1.20 and 1.21"
_OPTIONS = {"model", "temperature", "cast_lm_head_to_fp32", "outputs"}
_KEYWORDS = {
    *("fused_lm_head", "labels", "shift_labels", "num_items_in_batch"),
    *("support_ids", "score_ids", "router_aux_loss_coef"),
}
_OUTPUTS = {"log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"}
_FIELDS = {*_OUTPUTS, "loss", "score_log_probs", "label_mask", "aux_loss"}


class UnknownInternals(Unsupported):
    """TRL is not built as expected."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} in TRL {version()}", f"logitless is tested with TRL {TESTED}")


def version() -> str:
    return getattr(sys.modules.get("trl"), "__version__", "of an unknown version")


def has_head() -> bool:
    """Tell whether the TRL in use is new enough to give models a head of its own."""
    return hasattr(sys.modules.get("trl.trainer.utils"), "add_fused_lm_head")


@dataclass(frozen=True)
class Settings:
    """What `add_fused_lm_head` was given."""

    temperature: float
    outputs: tuple[str, ...]
    in_fp32: bool
    output_class: type


def wrappers(model: Any) -> Iterator[Any]:
    """Yield the callables that a call of the model passes through, outermost first."""
    layer = vars(model).get("forward")
    while layer is not None:
        yield layer
        if owner(layer) not in (None, model):
            return
        layer = _beneath(layer, model)


def owner(layer: Any) -> Any:
    """Return the module that this callable runs, if it is bound to one."""
    if isinstance(layer, functools.partial):
        return next(iter(layer.args), None)
    return getattr(layer, "__self__", None)


def _beneath(layer: Any, model: Any) -> Any:
    if hasattr(layer, "__func__"):
        return layer.__func__
    if is_head(layer):
        return closure_of(layer).get("original_forward")
    if origin(layer) == binding.__name__:
        return vars(model).get(binding.INNER)
    return layer.beneath if hasattr(type(layer), "beneath") else getattr(layer, "__wrapped__", None)


def is_head(layer: Any) -> bool:
    return (
        isinstance(layer, types.FunctionType)
        and origin(layer).startswith("trl.")
        and "fused_lm_head" in _keywords(layer)
    )


def read(head: types.FunctionType) -> Settings:
    held, module = closure_of(head), head.__globals__
    installer, output_class = module.get("add_fused_lm_head"), module.get("FusedCausalLMOutput")
    if installer is None or not (isinstance(output_class, type) and dataclasses.is_dataclass(output_class)):
        raise UnknownInternals("add_fused_lm_head or FusedCausalLMOutput has moved")
    require_same("the options of add_fused_lm_head", set(inspect.signature(installer).parameters), _OPTIONS)
    require_same("the keywords of the fused forward", _keywords(head), _KEYWORDS)
    require_same("the fields of FusedCausalLMOutput", {each.name for each in dataclasses.fields(output_class)}, _FIELDS)
    needed = _OPTIONS - {"model"} | {"original_forward"}
    require_same("the variables of the fused forward", held.keys() & needed, needed)
    outputs = tuple(name for name in held["outputs"] if name in _OUTPUTS - {"log_probs"})
    return Settings(held["temperature"], outputs, held["cast_lm_head_to_fp32"], output_class)


def require_same(what: str, found: set[str], expected: set[str]) -> None:
    if found != expected:
        raise UnknownInternals(f"{what} differ by {', '.join(sorted(found ^ expected))}")


def _keywords(function: types.FunctionType) -> set[str]:
    return set(function.__kwdefaults__ or ())  # Its signature is disguised as that of the model's forward.
