"""What this thread is in the middle of. A ContextVar would do as well, but torch.compile cannot trace one."""

import threading
from collections.abc import Callable
from typing import Any


class Recomputed:
    """What a layer that a memory plan recomputes asks of its attention and its joined MLP, and what that answers."""

    def __init__(self, tile: int | None = None, attention: Any = None) -> None:
        self.tile, self.attention = tile, attention
        """The most tokens that the MLP takes at a time, and any context that attention runs in."""
        self.whole_bytes, self.was_tiled = 0, False
        """The size of gate and up for all the tokens."""


class _Local(threading.local):
    def __init__(self) -> None:
        self.call: Any = None
        """The `Call` of the patched model that is running."""
        self.keep_logits = False
        """Set while a trainer needs real logits, as when it collects predictions."""
        self.is_probing = False
        self.attention: Any = None
        """The `Swap` of the attention layer that is running."""
        self.memory: Any = None
        """The planned call that is `Running`."""
        self.recomputed: Recomputed | None = None


local = _Local()


def during(call: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `function` with `call` as the thread's current call."""
    outer, local.call = local.call, call
    try:
        return function(*args, **kwargs)
    finally:
        local.call = outer
