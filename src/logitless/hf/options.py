"""What a patch is asked to do. A pickled model stores these fields by name."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from logitless.hf.layers.kinds import KINDS
from logitless.ops.checks import asks_for_fp8


@dataclass(frozen=True)
class PatchOptions:
    head: bool = True
    layers: frozenset[str] = frozenset(KINDS)
    strict: bool = False
    precision: str = "exact"
    unpad: bool | None = None
    graphs: bool = False
    memory: int | str | None = None
    """Bytes or "auto"."""
    # The rest are set only through Liger's switches.
    logits_in_eval: bool = False
    """Whether `skip_logits` defaults to False in evaluation mode."""
    token_scaling: bool = False
    """Whether `use_token_scaling` defaults to True in training mode."""
    cross_entropy: bool = False
    """Whether a stock head's loss is `logitless.cross_entropy`."""
    guards: bool = False
    """Whether the hooks of `guards.py` are on the backbone."""

    def __post_init__(self) -> None:
        for name in ("head", "strict", "graphs"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.unpad, bool | None):
            raise TypeError(f"unpad must be True, False or None, not {self.unpad!r}")
        if asks_for_fp8(self.precision, has_decoder=True) and not self.head:
            raise ValueError(f"precision={self.precision!r} is for the fused head, and head=False leaves that stock")

    @property
    def unpads(self) -> bool:
        return bool(self.layers or self.graphs) if self.unpad is None else self.unpad


def chosen_kinds(layers: Any) -> frozenset[str]:
    if isinstance(layers, bool):
        return frozenset(KINDS if layers else ())
    if isinstance(layers, str | dict) or not isinstance(layers, Collection):
        raise TypeError(f"layers must be True, False or a list of kinds, not {layers!r}")
    for kind in layers:
        if kind not in KINDS:
            raise ValueError(f"unknown kind of layer {kind!r}: choose from {', '.join(KINDS)}")
    return frozenset(layers)
