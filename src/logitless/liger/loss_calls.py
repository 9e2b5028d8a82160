"""Liger's losses as functions and as `Function.apply`, each of which makes the loss's module and calls it."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from logitless.liger.cross_entropy import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss
from logitless.liger.distillation import LigerFusedLinearJSD, LigerFusedLinearKLDivLoss
from logitless.liger.log_probs import LigerVocabParallelCrossEntropy
from logitless.losses.checks import check_choice

# The parameters that no module has. These must be None, and the other has no effect.
_FIXED = ("size_average", "reduce", "ce_impl", "ce_mode", "jsd_impl", "jsd_mode")
_EXTRA = {**dict.fromkeys(_FIXED), "chunk_mem_const": 1}


def as_call(module: Any, name: str, order: str, **defaults: Any) -> Callable[..., Any]:
    """Make a function that takes the module's options and its forward's arguments, in this `order`."""
    options, inputs = (inspect.signature(each).parameters for each in (module, module.forward))
    known = {each.name: each.default for each in (*options.values(), *inputs.values())}
    # The calls' `input` and `weight` are the modules' `_input` and `lin_weight`.
    names = {each.removeprefix("lin").removeprefix("_"): each for each in known}
    inner = {each: names.get(each, each) for each in order.split()}
    kind, defaults = inspect.Parameter.POSITIONAL_OR_KEYWORD, known | _EXTRA | defaults
    signature = inspect.Signature([inspect.Parameter(each, kind, default=defaults[inner[each]]) for each in inner])
    usual = {each: defaults[inner[each]] for each in inner}

    def call(*args: Any, **kwargs: Any) -> Any:
        given = {inner[each]: value for each, value in (usual | signature.bind(*args, **kwargs).arguments).items()}
        for each in _FIXED:
            check_choice(each, given.get(each), (None,))
        loss = module(**{each: value for each, value in given.items() if each in options})
        return loss(**{each: value for each, value in given.items() if each in inputs})

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"Make a `{module.__name__}` and call it."
    vars(call)["__signature__"] = signature
    return call


def as_function(name: str, apply: Callable[..., Any]) -> Any:
    """Make a class with only `apply`, since the autograd node is the op's."""
    return type(name, (), {"apply": staticmethod(apply), "__doc__": apply.__doc__})


def _function(module: Any, name: str, order: str, **defaults: Any) -> Any:
    return as_function(name, as_call(module, "apply", order, **defaults))


def _cross_entropy_function(module: Any, name: str, order: str) -> Any:
    call = as_call(module, "apply", order)

    def apply(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the fields of `CrossEntropyOutput`, in order."""
        found = call(*args, **kwargs)
        return (found, None, None, None) if isinstance(found, Tensor) else tuple(vars(found).values())

    vars(apply)["__signature__"] = inspect.signature(call)
    return as_function(name, apply)


_TERMS = "ignore_index lse_square_scale label_smoothing reduction softcap return_z_loss"
_STATISTICS = "return_token_accuracy return_predicted_tokens"
_FUSED = f"weight target bias ce_weight {_TERMS} accum_dtype use_token_scaling {_STATISTICS}"
_HEADS = "student_input student_weight teacher_input teacher_weight"
_JSD = f"{_HEADS} shift_labels jsd_beta ignore_index temperature accum_dtype"

liger_cross_entropy = as_call(
    LigerCrossEntropyLoss,
    "liger_cross_entropy",
    "input target weight size_average ignore_index reduce reduction label_smoothing lse_square_scale softcap "
    f"return_z_loss {_STATISTICS} loss_dtype in_place",
)
LigerCrossEntropyFunction = _cross_entropy_function(
    LigerCrossEntropyLoss,
    "LigerCrossEntropyFunction",
    f"_input target weight {_TERMS} {_STATISTICS} loss_dtype in_place",
)
liger_fused_linear_cross_entropy = as_call(
    LigerFusedLinearCrossEntropyLoss, "liger_fused_linear_cross_entropy", f"input {_FUSED} chunk_mem_const"
)
LigerFusedLinearCrossEntropyFunction = _cross_entropy_function(
    LigerFusedLinearCrossEntropyLoss,
    "LigerFusedLinearCrossEntropyFunction",
    f"_input {_FUSED} ce_impl ce_mode chunk_mem_const",
)
liger_fused_linear_jsd = as_call(LigerFusedLinearJSD, "liger_fused_linear_jsd", _JSD, shift_labels=None)
LigerFusedLinearJSDFunction = _function(
    LigerFusedLinearJSD, "LigerFusedLinearJSDFunction", f"{_JSD} jsd_impl jsd_mode", shift_labels=None
)
liger_fused_linear_kl_div = as_call(
    LigerFusedLinearKLDivLoss,
    "liger_fused_linear_kl_div",
    "student_input student_weight target shift_labels reduction ignore_index temperature eps accum_dtype",
)
LigerFusedLinearKLDivFunction = as_function("LigerFusedLinearKLDivFunction", liger_fused_linear_kl_div)
LigerVocabParallelCEFunction = _function(
    LigerVocabParallelCrossEntropy,
    "LigerVocabParallelCEFunction",
    "vocab_parallel_logits target tp_group ignore_index label_smoothing label_smoothing_formula label_smoothing_mode",
)
