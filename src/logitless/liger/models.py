"""Liger's ways of patching a model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from logitless.hf import Report
from logitless.hf.apply import find_model
from logitless.integrations.switches import SWITCHES, check_switches, switch_on
from logitless.liger.families import for_every_model
from logitless.liger.signatures import signature


@functools.cache
def function_for(name: str) -> Callable[..., Report | None] | None:
    """`apply_liger_kernel_to_<name>`, or None if transformers has no such model type."""
    model_type = next((each for each in CONFIG_MAPPING if each.replace("-", "_") == name), None)
    if model_type is None:
        return None
    parameters = signature(name)

    def apply(*args: Any, **kwargs: Any) -> Report | None:
        """Patch `model` and return its report. Without one, patch every model of this family, now and from now on."""
        given = dict(parameters.bind(*args, **kwargs).arguments)
        model = given.pop("model", None)
        action = functools.partial(switch_on, switches=_with_defaults(name, given), logits_in_eval=True)
        if model is not None:
            return action(model)
        for_every_model(model_type, action)
        return None

    apply.__name__ = apply.__qualname__ = f"apply_liger_kernel_to_{name}"
    apply.__signature__ = parameters  # type: ignore[attr-defined]
    return apply


def _apply_liger_kernel(model_type: str, **kwargs: Any) -> None:
    apply = function_for(model_type.replace("-", "_"))
    if apply is None:
        raise ValueError(f"transformers has no model type {model_type!r}: use _apply_liger_kernel_to_instance")
    apply(**kwargs)


def _apply_liger_kernel_to_instance(model: nn.Module, **kwargs: Any) -> Report:
    """Patch this model alone. As in Liger, it still returns logits in evaluation mode unless told to skip them."""
    return switch_on(model, _with_defaults(find_model(model).config.model_type, kwargs), logits_in_eval=True)


def _with_defaults(model_type: str, given: dict[str, Any]) -> dict[str, bool]:
    parameters = signature(model_type).parameters
    switches = {name: parameters[name].default for name in SWITCHES}
    # To ask for one loss is to do without the other.
    for asked, other in itertools.permutations(("cross_entropy", "fused_linear_cross_entropy")):
        if given.get(asked):
            switches[other] = False
    return check_switches(switches | check_switches(given))


class AutoLigerKernelForCausalLM(AutoModelForCausalLM):
    """`AutoModelForCausalLM` that takes Liger's switches too, and patches the model that it makes."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        # Not through super(): a repository's own code is found by the class's name.
        return _make(AutoModelForCausalLM.from_pretrained, pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _make(AutoModelForCausalLM.from_config, config, **kwargs)


def _make(maker: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    switches = check_switches({name: kwargs.pop(name) for name in SWITCHES if name in kwargs})
    made = maker(*args, **kwargs)
    _apply_liger_kernel_to_instance(made[0] if isinstance(made, tuple) else made, **switches)
    return made
