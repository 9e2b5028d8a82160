"""Let a guard see the gradients before they are clipped.

Trainer calls its callbacks after clipping, when the norm is gone and one NaN has spread to every parameter. It has no
earlier hook, so its own method and accelerate's are wrapped, once for the process: Trainer clips gradients that lie on
several meshes without accelerate, and its earlier versions have no such method. With no guard at work both go straight
through.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from accelerate import Accelerator

from logitless.compat.trainer import call_before_clipping
from logitless.compat.wrapping import wrap_once

watching: "weakref.WeakSet[Any]" = weakref.WeakSet()


def tell_guards(parameters: list[Any]) -> None:
    for each in list(watching):
        each.before_clipping(parameters)


def watch_clipping(guard: Any) -> None:
    watching.add(guard)
    call_before_clipping(lambda model: tell_guards(list(model.parameters()) if watching else []))
    wrap_once(Accelerator, "clip_grad_norm_", telling_guards)


def telling_guards(original: Callable[..., Any]) -> Callable[..., Any]:
    def clip(self: Any, parameters: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        if watching and not hasattr(parameters, "grad"):
            parameters = list(parameters)
            tell_guards(parameters)
        return original(self, parameters, *args, **kwargs)

    return clip
