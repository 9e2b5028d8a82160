"""Giving a call back to TRL's own head, where that is safe."""

from typing import Any

from logitless.hf.errors import UnsupportedModelError
from logitless.hf.state import state_of


def leave_to_trl(model: Any, reason: str) -> None:
    require_no_adapter(model, reason)
    state_of(model).report.fall_back(f"{reason}; TRL's own head runs instead")


def require_no_adapter(model: Any, reason: str) -> None:
    """TRL's trainers refuse an adapter on the head, which their head would ignore. For a patched model they do not."""
    parts = model.get_output_embeddings().modules()
    if any(cls.__name__ == "BaseTunerLayer" for part in parts for cls in type(part).__mro__):
        raise UnsupportedModelError(
            f"TRL's own head would ignore the adapter on this head, and must be used as {reason}"
        )
