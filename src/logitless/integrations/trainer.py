"""transformers' Trainer: `use_liger_kernel=True` and `liger_kernel_config`, served by logitless."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from logitless.compat import wrapping as seams
from logitless.compat.wrapping import rebound
from logitless.integrations.switches import switch_on


def replace_liger() -> None:
    """Any Trainer made from now on with `use_liger_kernel=True` patches its model with logitless."""
    module = seams.require("transformers.trainer", "Trainer")
    if getattr(module.Trainer.__init__, "replaces_liger", False):
        return
    # Newer releases turn to Liger as training starts, and older ones in the constructor.
    in_constructor = not hasattr(module, "apply_liger_kernel")
    if not in_constructor:
        module.apply_liger_kernel = _apply
    elif not hasattr(module, "is_liger_kernel_available"):
        raise seams.moved("transformers", "its Trainer has neither apply_liger_kernel nor is_liger_kernel_available")
    module.Trainer.__init__ = _patching_at_once(module.Trainer.__init__, in_constructor)
    module.Trainer.call_model_init = _patching_new_models(module.Trainer.call_model_init)


def _apply(model: Any, kernel_config: Mapping[str, Any] | None) -> None:
    switch_on(model, kernel_config or {})


def _patching_at_once(original: Callable[..., None], in_constructor: bool) -> Callable[..., None]:
    """Not only in `train`, or `evaluate` on its own would build the logits."""

    @functools.wraps(original)
    def construct(self: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
        hide = in_constructor and args is not None and args.use_liger_kernel
        with rebound(args, "use_liger_kernel", False) if hide else contextlib.nullcontext():
            original(self, model, args, *more, **kwargs)
        if self.args.use_liger_kernel:
            _apply(self.model, self.args.liger_kernel_config)

    construct.replaces_liger = True  # type: ignore[attr-defined]
    return construct


def _patching_new_models(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_model_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(self, *args, **kwargs)
        if self.args.use_liger_kernel:
            _apply(model, self.args.liger_kernel_config)
        return model

    return call_model_init
