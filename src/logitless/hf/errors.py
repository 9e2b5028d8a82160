"""How a fast path refuses, and how the user hears of it."""


class Unsupported(Exception):
    """A fast path cannot stand in for the stock code. Whoever catches this runs that code and reports the message."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason} ({remedy})" if remedy else reason)


class Hooked(Unsupported):
    """The reason is other code around a call, which may be gone again when checkpointing repeats that call."""


class UnsupportedModelError(RuntimeError):
    """The head cannot be fused. Raised to the caller only under `strict=True`."""


class FallbackWarning(UserWarning):
    """A model, or one of its calls, runs the stock head and builds the logits."""
