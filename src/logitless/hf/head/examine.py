"""The one answer to whether a call can be fused, from the model's head, forward and loss as they are now."""

import functools
from typing import Any, NamedTuple

import torch

from logitless.compat.modules import stored
from logitless.hf.errors import Unsupported
from logitless.hf.head import modules
from logitless.hf.head.loss import probe_loss
from logitless.hf.head.modules import Part, Path
from logitless.hf.head.probe import CallKind, ForwardProbe, takes
from logitless.hf.head.transform import LogitTransform
from logitless.hf.hooks import Trust, require_own_forward
from logitless.hf.report import Report
from logitless.hf.snapshot import Memo, Snapshot
from logitless.ops.head.routes import choose_route


class Verdict(NamedTuple):
    """Plain values only, so that torch.compile can take it as a constant."""

    unsupported_reason: str | None
    transform: LogitTransform | None = None
    """Known even for a head that stays stock, unless the forward or the loss is unknown too."""
    switched: tuple[Path, ...] = ()
    """The head's modules whose forward changes."""
    watched_head: Path | None = None
    """The head, if its output is to be a `Placeholder`."""
    gets_shift_labels: bool = False
    """Whether the forward is to see that keyword. The user's own code may act on it."""

    def refused(self, reason: str) -> "Verdict":
        return Verdict(self.unsupported_reason or reason, self.transform, (), None, self.gets_shift_labels)


def examine(model: Any, kind: CallKind, memo: Memo, report: Report) -> Verdict:
    """PEFT, FSDP and resizing replace the head after the patch, and users replace anything."""
    return memo.get(kind, functools.partial(_examine, model, kind, memo, report))


def _examine(model: Any, kind: CallKind, memo: Memo, report: Report, snapshot: Snapshot) -> Verdict:
    parts, reason, transform, is_foreign = list[Part](), None, None, False
    try:
        memo.get("loss", functools.partial(probe_loss, model), snapshot)
        path = modules.find_head(model, snapshot)
        try:
            parts = list(modules.take_apart(modules.follow(model, path), path, memo, snapshot))
        except Unsupported as error:
            reason = str(error)  # A call that builds the logits still needs the transform, for `shift_labels`.
        require_own_forward(model, "the model", Trust.LIBRARIES, snapshot, outer=False)
        transform, is_foreign = memo.get("forward", lambda notes: _probe(model, notes).fit(), snapshot)
        if reason is None and is_foreign:
            memo.get(("call", kind), lambda notes: _probe(model, notes).require_same(kind, transform), snapshot)
    except Unsupported as error:
        reason = reason or str(error)
    gets_shift_labels = is_foreign and takes(model, "shift_labels")
    if reason is not None or transform is None:
        return Verdict(reason, transform, gets_shift_labels=gets_shift_labels)
    report.head = ", ".join([*modules.describe(parts), *transform.terms()])
    _foresee_route(report, parts)
    return Verdict(None, transform, modules.bind(parts, is_foreign), path if is_foreign else None, gets_shift_labels)


def _probe(model: Any, snapshot: Snapshot) -> ForwardProbe:
    return ForwardProbe(model, modules.follow(model, modules.find_head(model, snapshot)), snapshot)


def _foresee_route(report: Report, parts: list[Part]) -> None:
    # Only the weight's device and dtype are looked at, which every engine leaves in place.
    weight = stored(parts[-1].module, "weight")
    if report.route is None and torch.is_tensor(weight) and not weight.is_meta:
        has_lora = any(part.kind == "lora" for part in parts)
        choice = choose_route(weight.device, weight.dtype, modules.first_linear(parts).in_features, lora=has_lora)
        report.expected_route, report.route_reason = choice.name, choice.reason
