"""What a patch fused, what it left stock, and what has happened on the calls since."""

import contextlib
import itertools
import re
import threading
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from logitless.compat.compiler import runs_while_tracing
from logitless.hf.backbone.memory.budget import in_units
from logitless.hf.backbone.memory.report import MemoryReport
from logitless.hf.errors import FallbackWarning, UnsupportedModelError
from logitless.ops.head.routes import Choice, why_exact

_LOCK = threading.Lock()
_FP8_OUTCOMES = {None: "fp8 is asked for", True: "fp8", False: "exact, though fp8 is asked for"}
_KEYS = itertools.count()
_REPORTS: weakref.WeakValueDictionary[int, "Report"] = weakref.WeakValueDictionary()
LayerCounts = list[tuple[dict[str, int], str, int]]
"""Amounts to add to entries of the layers' counts."""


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
    layer_precisions: dict[str, int] = field(default_factory=dict)
    """Under `"fp8-all"`, how many calls of projections ran in FP8, and how many stayed exact, for each reason."""
    stock_layer_names: dict[str, list[str]] = field(default_factory=dict)
    """For each key of `stock_layers`, the layers' names in the model."""
    calls_with_logits: int = 0
    """How many uncompiled calls with labels built the logits because they were asked for."""
    skipped_logits_bytes: int = 0
    """The size of all the logits that were not built, in the head's dtype. A stock loss also copies them to fp32."""
    largest_skipped_logits_bytes: int = 0
    """The same for the largest call, which is what sets the peak of memory."""
    unpad: bool = False
    """Whether fused calls are to skip padding and compute a shared prompt once."""
    tokens_given: int = 0
    """The positions of all uncompiled fused calls, padding included."""
    tokens_computed: int = 0
    """How many of those went through the decoder."""
    unpadded_calls: int = 0
    padded_calls: dict[str, int] = field(default_factory=dict)
    """How many calls could not be unpadded, for each reason. A compiled call counts only when it is compiled."""
    graphs: bool = False
    """Whether the decoder is to be replayed as CUDA graphs."""
    replayed_calls: int = 0
    eager_calls: dict[str, int] = field(default_factory=dict)
    """How many uncompiled fused calls were not replayed, for each reason."""
    recorded_sizes: list[int] = field(default_factory=list)
    """The token count of each recording that is kept now."""
    recording_seconds: float = 0.0
    graph_bytes: int = 0
    """The GPU memory that the recordings reserve."""
    memory: MemoryReport | None = None
    """What was recomputed and offloaded, if the patch was given `memory`."""

    def __post_init__(self) -> None:
        self._key = next(_KEYS)
        _REPORTS[self._key] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"memory": None}  # A pickle names no private class, and the patch makes a new one.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report(state["model"])), **state)  # An earlier release's has fewer fields.
        self.__post_init__()  # A copy counts its own calls.

    def __str__(self) -> str:
        rows = [*self._head_rows(), *self._layer_rows(), *self._unpad_rows(), *self._graph_rows()]
        rows += [*(self.memory.rows() if self.memory else ()), *self._call_rows()]
        rows += [("note", each) for each in self.notes]
        return "\n".join([f"logitless: {self.model}", *(f"  {name:9}{text}" for name, text in rows)])

    def _head_rows(self) -> list[tuple[str, str]]:
        state = (
            "stock" if not self.fused else "fell back so far" if self.fallbacks and not self.fused_calls else "fused"
        )
        rows = [("head", f"{state}: {self.head}")]
        if self.route is not None or (self.expected_route is not None and not self.fallbacks):
            rows.append(("route", f"{self.route or self.expected_route} ({self.route_reason})"))
        return rows + ([("backward", _FP8_OUTCOMES[self.ran_in_fp8])] if self.precision != "exact" else [])

    def _layer_rows(self) -> list[tuple[str, str]]:
        rows = [("layers", f"{self.layers} ({self.layer_route})" if self.layer_route else self.layers)]
        for reason, count in self.stock_layers.items():
            names = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in self.stock_layer_names.get(reason, ()))
            rows += [("", f"stock: {count} x {reason}"), *(("", f"  {name}") for name in names)]
        rows += [("", f"fell back: {count} x {reason}") for reason, count in self.layer_fallbacks.items()]
        rows += [("", f"not joined: {count} x {reason}") for reason, count in self.unjoined_calls.items()]
        return rows + [("matmuls", f"{count} x {outcome}") for outcome, count in self.layer_precisions.items()]

    def _unpad_rows(self) -> list[tuple[str, str]]:
        if not self.unpad or not (self.tokens_given or self.padded_calls):
            return [("unpad", "on" if self.unpad else "off")] if self.fused else []
        rows = [("unpad", f"computed {self.tokens_computed:,} of {self.tokens_given:,} tokens")]
        return rows + [("", f"not unpadded: {count} x {reason}") for reason, count in self.padded_calls.items()]

    def _graph_rows(self) -> list[tuple[str, str]]:
        calls = self.replayed_calls + sum(self.eager_calls.values())
        if not self.graphs or not calls:
            return [("graphs", "on")] if self.graphs else []
        text = f"replayed {self.replayed_calls} of {calls} calls"
        if self.recorded_sizes:
            text += f", from {len(self.recorded_sizes)} recordings in {in_units(self.graph_bytes)}"
        text += f"; recording took {self.recording_seconds:.1f} s" if self.recording_seconds else ""
        return [("graphs", text), *(("", f"eager: {count} x {reason}") for reason, count in self.eager_calls.items())]

    def _call_rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.fused_calls or self.fallbacks or self.calls_with_logits:
            asked = f", {self.calls_with_logits} built logits as asked" if self.calls_with_logits else ""
            rows.append(("calls", f"{self.fused_calls} fused, {sum(self.fallbacks.values())} fell back{asked}"))
        if self.skipped_logits_bytes:
            total, most = in_units(self.skipped_logits_bytes), in_units(self.largest_skipped_logits_bytes)
            rows.append(("saved", f"{total} of logits not built, up to {most} in one call"))
        return rows + [("fallback", f"{count} x {reason}") for reason, count in self.fallbacks.items()]

    def count_fused_call(self, carrier: torch.Tensor, row_bytes: int) -> torch.Tensor:
        """Count a call with a row of logits for each entry of `carrier`.

        Go on with the returned copy of `carrier`, or a compiled graph drops the count.
        """
        if torch.compiler.is_compiling():
            # Traced, `+= 1` would guard on the count and recompile at every call.
            return _count_in_graph(carrier, self._key, row_bytes)
        self._count_fused(carrier.numel() * row_bytes)
        return carrier

    def _count_fused(self, logits_bytes: int) -> None:
        with _LOCK:
            self.fused_calls += 1
            self.skipped_logits_bytes += logits_bytes
            self.largest_skipped_logits_bytes = max(self.largest_skipped_logits_bytes, logits_bytes)

    def count_tokens(self, given: int, computed: int | None = None) -> None:
        """Count a fused call's positions, and if it was unpadded, how many of them it computed."""
        with _LOCK:
            self.tokens_given += given
            self.tokens_computed += given if computed is None else computed
            self.unpadded_calls += computed is not None

    def count_compiled_call(self) -> None:
        _count_compiled_by_key(self._key)

    def count_call_with_logits(self) -> None:
        if not torch.compiler.is_compiling():
            with _LOCK:
                self.calls_with_logits += 1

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

    def count(self, counts: dict[str, int], key: str) -> None:
        """Add one to an entry of one of the tables. That gives no warning, since a slower path costs only time."""
        with _LOCK:
            counts[key] = counts.get(key, 0) + 1

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[LayerCounts]:
        """Take back the layers' calls within. Afterwards they are in the yielded list, for `add_layer_counts`."""
        tables = self.layer_calls, self.layer_fallbacks, self.joined_calls, self.unjoined_calls, self.layer_precisions
        copies, added = [dict(table) for table in tables], LayerCounts()
        try:
            yield added
        finally:
            for table, before in zip(tables, copies, strict=True):
                added += [(table, key, more) for key in table if (more := table[key] - before.get(key, 0))]
                table.clear()
                table.update(before)

    def add_layer_counts(self, counts: LayerCounts) -> None:
        with _LOCK:
            for table, key, more in counts:
                table[key] = table.get(key, 0) + more

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            warnings.warn(f"logitless: {text}", stacklevel=2)


@runs_while_tracing
def _note_by_key(key: int, text: str) -> None:
    _REPORTS[key].note(text)


@runs_while_tracing
def _count_compiled_by_key(key: int) -> None:
    _REPORTS[key].count(_REPORTS[key].padded_calls, "the call is compiled")


@torch.library.custom_op("logitless::count_fused_call", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _count_in_graph(carrier: torch.Tensor, key: int, row_bytes: int) -> torch.Tensor:
    if (report := _REPORTS.get(key)) is not None:
        report._count_fused(carrier.numel() * row_bytes)
    return carrier.clone()


@_count_in_graph.register_fake
def _(carrier: torch.Tensor, *_: int) -> torch.Tensor:
    return torch.empty_like(carrier)
