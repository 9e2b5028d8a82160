"""From Liger's switches to a patch. Every way of switching from Liger ends here."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from logitless.hf import Report, UnsupportedModelError
from logitless.hf.apply import find_model
from logitless.hf.layers.kinds import KINDS
from logitless.hf.options import PatchOptions
from logitless.hf.patching import options_of, patch, patch_with
from logitless.hf.state import State, is_patched, state_of

# Each of these only picks another kernel for the same function, so the stock layer gives the same result.
_WITHOUT_KERNEL = ("layer_norm", "relu_squared")
SWITCHES = {
    "fused_linear_cross_entropy": True,
    "cross_entropy": False,
    **dict.fromkeys(KINDS, True),
    **dict.fromkeys((*_WITHOUT_KERNEL, "rms_norm_gated"), False),
}
"""With their defaults."""


def check_switches(switches: Mapping[str, Any]) -> dict[str, bool]:
    """None counts as off, which is how trainers pass a key that the config leaves out."""
    for name, value in switches.items():
        if name not in SWITCHES:
            raise TypeError(f"{name}={value!r} is not supported; the switches are {', '.join(SWITCHES)}")
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if switches.get("cross_entropy") and switches.get("fused_linear_cross_entropy"):
        raise ValueError("cross_entropy=True builds the logits and fused_linear_cross_entropy=True does not: pick one")
    checked = {name: bool(value) for name, value in switches.items()}
    # Liger's switch for MLPs covers the experts too.
    return {"experts": checked["swiglu"], **checked} if "swiglu" in checked else checked


def check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check the names of options for `patch` before a model is loaded. It checks their values itself."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"logitless takes a mapping of patch's options, such as {{graphs: true}}, not {options!r}")
    known = [each.name for each in inspect.signature(patch).parameters.values() if each.kind is each.KEYWORD_ONLY]
    for name, value in (options or {}).items():
        if name not in known:
            raise TypeError(f"logitless has no option {name}: {value!r}; the options are {', '.join(known)}")
    return dict(options or {})


def switch_on(
    model: nn.Module,
    switches: Mapping[str, Any],
    *,
    logits_in_eval: bool = False,
    token_scaling: bool = False,
    why_no_head: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Patch what the switches ask for, log the report, and watch the first step. One that is off undoes nothing.

    `options` are those of `patch`, and have the last word.
    """
    given = check_switches(switches)
    on = {**SWITCHES, "fused_linear_cross_entropy": not given.get("cross_entropy"), **given}
    target, switched = find_model(model), _switched(model, on, logits_in_eval, token_scaling)
    report = patch_with(model, switched)
    if options:
        report = patch(model, **{"head": switched.head, "layers": switched.layers, **options})
    if why_no_head is not None and not (report.fused or switched.head):
        report.head = why_no_head
    if token_scaling and not report.fused:
        raise UnsupportedModelError(f"token scaling needs the fused head, and that stays stock: {report.head}")
    notes = [f"{name} stays stock, as there is no kernel for it" for name in _WITHOUT_KERNEL if on[name]]
    if on["rms_norm_gated"] and "rms_norm" not in state_of(target).options.layers:
        notes.append("rms_norm_gated stays stock, as it follows rms_norm")
    notes += [_cross_entropy_note(target, report)] if on["cross_entropy"] else []
    report.notes += [note for note in notes if note not in report.notes]
    _log_once(state_of(target))
    return report


def _switched(model: nn.Module, on: Mapping[str, bool], logits_in_eval: bool, token_scaling: bool) -> PatchOptions:
    """Add the switches that are `on` to the options that the model has."""
    target, before = find_model(model), options_of(model)
    was_fused = is_patched(target)
    head = was_fused or (on["fused_linear_cross_entropy"] and target.get_output_embeddings() is not None)
    return dataclasses.replace(
        before,
        head=head,
        layers=before.layers | {kind for kind in KINDS if on[kind]},
        strict=before.strict and was_fused,
        precision=before.precision if was_fused else "exact",
        # Once anything has fused a model's evaluation, it stays fused.
        logits_in_eval=logits_in_eval and (not was_fused or before.logits_in_eval),
        token_scaling=before.token_scaling or token_scaling,
        cross_entropy=not head and (before.cross_entropy or on["cross_entropy"]),
        guards=True,
    )


def _cross_entropy_note(model: Any, report: Report) -> str:
    if report.fused:
        return "cross_entropy has no effect, as the head is already fused"
    if not getattr(model.loss_function, "is_causal", bool)():
        return "cross_entropy stays stock, as the model's loss function is not ForCausalLMLoss"
    return "the model's loss function is logitless.cross_entropy, on its logits"


def _log_once(state: State) -> None:
    """Print on the first rank, and again only if the patch has changed."""
    summary = (state.report.head, state.report.layers, tuple(state.report.notes))
    if state.logged != summary and os.environ.get("RANK", "0") == "0":
        print(state.report, file=sys.stderr, flush=True)  # Trainers drop other libraries' INFO records.
    state.logged = summary
