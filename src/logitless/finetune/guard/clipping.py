"""Let a guard see the gradients before they are clipped.

Trainer calls its callbacks after clipping, when the norm is gone and one NaN has spread to every parameter. It has no
earlier hook, so accelerate's method is wrapped, once for the process. With no guard at work it goes straight through.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from accelerate import Accelerator

watching: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch_clipping(guard: Any) -> None:
    watching.add(guard)
    original = Accelerator.clip_grad_norm_
    if getattr(original, "wrapped_by_logitless", False):
        return

    @functools.wraps(original)
    def clip_grad_norm_(self: Any, parameters: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        if watching and not hasattr(parameters, "grad"):
            parameters = list(parameters)
            for each in list(watching):
                each.before_clipping(parameters)
        return original(self, parameters, *args, **kwargs)

    vars(clip_grad_norm_)["wrapped_by_logitless"] = True
    Accelerator.clip_grad_norm_ = clip_grad_norm_
