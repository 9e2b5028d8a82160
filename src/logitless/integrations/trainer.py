"""transformers' Trainer: `use_liger_kernel=True` and `liger_kernel_config`, served by logitless."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from logitless.compat import wrapping
from logitless.integrations.switches import check_options, switch_on

_options: dict[str, Any] = {}


def replace_liger(**options: Any) -> None:
    """Any Trainer made from now on with `use_liger_kernel=True` patches its model, with these options of `patch`."""
    global _options
    _options = check_options(options)
    module = wrapping.require("transformers.trainer", "Trainer")
    # Newer releases turn to Liger as training starts, and older ones in the constructor.
    in_constructor = not hasattr(module, "apply_liger_kernel")
    if not in_constructor:
        module.apply_liger_kernel = _apply
    elif not hasattr(module, "is_liger_kernel_available"):
        raise wrapping.moved("transformers", "its Trainer has neither apply_liger_kernel nor is_liger_kernel_available")
    wrapping.wrap_once(module.Trainer, "__init__", functools.partial(_patching_at_once, in_constructor))
    wrapping.wrap_once(module.Trainer, "call_model_init", _patching_new_models)
    wrapping.wrap_once(module.Trainer, "prediction_step", _without_skip_logits)


def _apply(model: Any, kernel_config: Mapping[str, Any] | None) -> None:
    switch_on(model, kernel_config or {}, options=_options)


def _patching_at_once(in_constructor: bool, original: Callable[..., None]) -> Callable[..., None]:
    """Not only in `train`, or `evaluate` on its own would build the logits."""

    def construct(self: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
        hide = in_constructor and args is not None and args.use_liger_kernel
        with wrapping.rebound(args, "use_liger_kernel", False) if hide else contextlib.nullcontext():
            original(self, model, args, *more, **kwargs)
        if self.args.use_liger_kernel:
            _apply(self.model, self.args.liger_kernel_config)

    return construct


def _patching_new_models(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_model_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(self, *args, **kwargs)
        if self.args.use_liger_kernel:
            _apply(model, self.args.liger_kernel_config)
        return model

    return call_model_init


def _without_skip_logits(original: Callable[..., Any]) -> Callable[..., Any]:
    """Trainer adds Liger's `skip_logits=True` in evaluation. A patched model knows better whether it has labels."""

    def prediction_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.args.use_liger_kernel or "skip_logits" in inputs:
            return original(self, model, inputs, *args, **kwargs)
        compute_loss = self.compute_loss

        def without_keyword(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            return compute_loss(model, {key: inputs[key] for key in inputs if key != "skip_logits"}, *args, **kwargs)

        with wrapping.rebound(self, "compute_loss", without_keyword):
            return original(self, model, inputs, *args, **kwargs)

    return prediction_step
