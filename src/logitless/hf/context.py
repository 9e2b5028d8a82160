"""What this thread is in the middle of. A ContextVar would do as well, but torch.compile cannot trace one."""

import threading
from collections.abc import Callable
from typing import Any


class MlpTiles:
    """What a recomputed layer asks of its joined MLP, and what that answers."""

    def __init__(self, tokens: int | None) -> None:
        self.tokens = tokens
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
        self.tiles: MlpTiles | None = None


local = _Local()


def during(call: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `function` with `call` as the thread's current call."""
    outer, local.call = local.call, call
    try:
        return function(*args, **kwargs)
    finally:
        local.call = outer
