"""What a patch fused, what it left stock, and what has happened on the calls since."""

import itertools
import threading
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from logitless.compat.compiler import runs_while_tracing
from logitless.ops.head.routes import Choice, why_exact

_LOCK = threading.Lock()
_FP8_OUTCOMES = {None: "fp8 is asked for", True: "fp8", False: "exact, though fp8 is asked for"}
_KEYS = itertools.count()
_REPORTS: weakref.WeakValueDictionary[int, "Report"] = weakref.WeakValueDictionary()


class UnsupportedModelError(RuntimeError):
    """The head cannot be fused. Raised to the caller only under `strict=True`."""


class FallbackWarning(UserWarning):
    """A model, or one of its calls, runs the stock head and builds the logits."""


@dataclass(eq=False)
class Report:
    """The outcome of `patch`. It stays live: the counts grow as the model is called."""

    model: str
    """The model's class name."""
    fused: bool = False
    """Whether calls with labels go through the fused head."""
    head: str = ""
    """What the fused head is made of, or why the head stays stock."""
    layers: str = ""
    """What became of the other layers."""
    strict: bool = False
    expected_route: str | None = None
    """The route for the head's device and dtype at the time of the patch."""
    route: str | None = None
    """The route that the last fused call took."""
    route_reason: str = ""
    fused_calls: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)
    """How many calls built the logits unasked, for each reason."""
    notes: list[str] = field(default_factory=list)
    """Where the patched model knowingly differs from the stock one."""
    fused_layers: dict[str, int] = field(default_factory=dict)
    """How many layers of each kind are swapped."""
    stock_layers: dict[str, int] = field(default_factory=dict)
    """How many were looked at and left, for each class and reason."""
    layer_route: str | None = None
    """Whether the swapped layers run Triton kernels, or why not. None before their first call."""
    layer_calls: dict[str, int] = field(default_factory=dict)
    layer_fallbacks: dict[str, int] = field(default_factory=dict)
    """How many calls of swapped layers went to the stock forward, for each reason."""
    joined_calls: dict[str, int] = field(default_factory=dict)
    """How many calls of MLPs and LoRA layers ran their projections within one op, for each kind."""
    unjoined_calls: dict[str, int] = field(default_factory=dict)
    """How many ran them one by one, for each reason."""
    precision: str = "exact"
    """As asked for, while the head is fused."""
    ran_in_fp8: bool | None = None
    """Whether the last call with gradients got FP8, if it asked. The notes say why any did not."""

    def __post_init__(self) -> None:
        self._key = next(_KEYS)
        _REPORTS[self._key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report(state["model"])), **state)  # An earlier release's has fewer fields.
        self.__post_init__()  # A copy counts its own calls.

    def __str__(self) -> str:
        rows = [("head", f"{'fused' if self.fused else 'stock'}: {self.head}")]
        if self.route is not None:
            rows.append(("route", f"{self.route} ({self.route_reason})"))
        elif self.expected_route is not None:
            rows.append(("route", f"{self.expected_route} if the head stays as it is now ({self.route_reason})"))
        rows += [("backward", _FP8_OUTCOMES[self.ran_in_fp8])] if self.precision == "fp8" else []
        rows.append(("layers", f"{self.layers} ({self.layer_route})" if self.layer_route else self.layers))
        rows += [("", f"stock: {count} x {reason}") for reason, count in self.stock_layers.items()]
        rows += [("", f"fell back: {count} x {reason}") for reason, count in self.layer_fallbacks.items()]
        rows += [("", f"not joined: {count} x {reason}") for reason, count in self.unjoined_calls.items()]
        if self.fused_calls or self.fallbacks:
            rows.append(("calls", f"{self.fused_calls} fused, {sum(self.fallbacks.values())} fell back"))
        rows += [("fallback", f"{count} x {reason}") for reason, count in self.fallbacks.items()]
        rows += [("note", note) for note in self.notes]
        return "\n".join([f"logitless: {self.model}", *(f"  {name:9}{text}" for name, text in rows)])

    def count_fused_call(self, carrier: torch.Tensor) -> torch.Tensor:
        """Count one call. Go on with the returned copy of `carrier`, or a compiled graph drops the count."""
        if torch.compiler.is_compiling():
            # Traced, `+= 1` would guard on the count and recompile at every call.
            return _count_in_graph(carrier, self._key)
        with _LOCK:
            self.fused_calls += 1
        return carrier

    @torch.compiler.disable
    def fall_back(self, reason: str) -> None:
        """Record a call that builds the logits, with one warning for each reason."""
        if self.strict:
            raise UnsupportedModelError(f"this call of {self.model} cannot be fused: {reason}")
        with _LOCK:
            count = self.fallbacks[reason] = self.fallbacks.get(reason, 0) + 1
        if count == 1:
            warnings.warn(f"logitless: a call of {self.model} is not fused, as {reason}", FallbackWarning, stacklevel=1)

    def record_route(self, route: Choice) -> None:
        self.route, self.route_reason = route.name, route.reason
        if route.fp8 or route.fp8_unsupported_reason:
            self.ran_in_fp8 = route.fp8
        if route.fp8_unsupported_reason:
            _note_by_key(self._key, why_exact(route))

    def count_layer_call(self, kind: str) -> None:
        with _LOCK:
            self.layer_calls[kind] = self.layer_calls.get(kind, 0) + 1

    def count_layer_fallback(self, reason: str) -> None:
        """No warning: the call is the stock one, and needs no more memory than the model always did."""
        with _LOCK:
            self.layer_fallbacks[reason] = self.layer_fallbacks.get(reason, 0) + 1

    def count_joining(self, kind: str, obstacle: str | None) -> None:
        counts, key = (self.unjoined_calls, f"{kind}: {obstacle}") if obstacle else (self.joined_calls, kind)
        with _LOCK:
            counts[key] = counts.get(key, 0) + 1

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            warnings.warn(f"logitless: {text}", stacklevel=2)


@runs_while_tracing
def _note_by_key(key: int, text: str) -> None:
    _REPORTS[key].note(text)


@torch.library.custom_op("logitless::count_fused_call", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _count_in_graph(carrier: torch.Tensor, key: int) -> torch.Tensor:
    report = _REPORTS.get(key)
    if report is not None:
        with _LOCK:
            report.fused_calls += 1
    return carrier.clone()


@_count_in_graph.register_fake
def _(carrier: torch.Tensor, key: int) -> torch.Tensor:
    return torch.empty_like(carrier)
