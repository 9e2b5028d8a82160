"""From Liger's switches to a patch. Every way of switching from Liger ends here."""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from logitless.hf import Report, UnsupportedModelError, patch
from logitless.hf.head.call import next_tokens
from logitless.hf.layers.kinds import report_of
from logitless.hf.patching import find_model, on_unpatch
from logitless.hf.state import is_patched, state_of
from logitless.integrations import guards
from logitless.ops.head.cross_entropy import cross_entropy

LAYERS = ("rope", "rms_norm", "swiglu", "geglu")
# Each of these only picks another kernel for the same function, so the stock layer gives the same result.
_WITHOUT_KERNEL = ("layer_norm", "relu_squared", "rms_norm_gated")
SWITCHES = {
    "fused_linear_cross_entropy": True,
    "cross_entropy": False,
    **dict.fromkeys(LAYERS, True),
    **dict.fromkeys(_WITHOUT_KERNEL, False),
}
"""With their defaults."""

_LOGGED = "_logitless_logged"


def check_switches(switches: Mapping[str, Any]) -> dict[str, bool]:
    """None counts as off, which is how trainers pass a key that the config leaves out."""
    for name, value in switches.items():
        if name not in SWITCHES:
            raise TypeError(f"{name}={value!r} is not supported; the switches are {', '.join(SWITCHES)}")
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if switches.get("cross_entropy") and switches.get("fused_linear_cross_entropy"):
        raise ValueError("cross_entropy=True builds the logits and fused_linear_cross_entropy=True does not: pick one")
    return {name: bool(value) for name, value in switches.items()}


def switch_on(
    model: nn.Module, switches: Mapping[str, Any], *, logits_in_eval: bool = False, token_scaling: bool = False
) -> Report:
    """Patch what the switches ask for, log the report, and watch the first step. One that is off undoes nothing."""
    given = check_switches(switches)
    on = {**SWITCHES, "fused_linear_cross_entropy": not given.get("cross_entropy"), **given}
    target = find_model(model)
    was_fused = is_patched(target) and state_of(target).report.fused
    # Once anything has fused a model's evaluation, it stays fused.
    logits_in_eval = logits_in_eval and (not was_fused or state_of(target).logits_in_eval)
    head = was_fused or (on["fused_linear_cross_entropy"] and target.get_output_embeddings() is not None)
    if head and vars(target).get("_loss_function") is loss_from_logits:
        target.loss_function = ForCausalLMLoss
    layers = {kind for kind in LAYERS if on[kind]} | _layers_so_far(target)
    before = state_of(target).report if was_fused else None
    kept: dict[str, Any] = {} if before is None else {"strict": before.strict, "precision": before.precision}
    report = patch(model, head=head, layers=layers, **kept)
    if report.fused:
        state = state_of(target)
        state.logits_in_eval = logits_in_eval
        state.scales_in_training |= token_scaling
        guards.watch_first_step(target, report)
    elif token_scaling:
        raise UnsupportedModelError(f"token scaling needs the fused head, and that stays stock: {report.head}")
    guards.refuse_stray_keywords(target)
    notes = [f"{name} stays stock, as there is no kernel for it" for name in _WITHOUT_KERNEL if on[name]]
    if on["cross_entropy"] and not report.fused:
        notes.append(_use_cross_entropy(target))
    elif on["cross_entropy"]:
        notes.append("cross_entropy has no effect, as the head is already fused")
    report.notes += [note for note in notes if note not in report.notes]
    _log_once(target, report)
    return report


def _layers_so_far(model: Any) -> set[str]:
    if is_patched(model):
        return set(state_of(model).layer_kinds)
    report = report_of(model)
    return set() if report is None else set(report.fused_layers)


def _use_cross_entropy(model: Any) -> str:
    if model.loss_function not in (ForCausalLMLoss, loss_from_logits):
        return "cross_entropy stays stock, as the model's loss function is not ForCausalLMLoss"
    model.loss_function = loss_from_logits
    return "the model's loss function is logitless.cross_entropy, on its logits"


def loss_from_logits(
    logits: torch.Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> torch.Tensor:
    """ForCausalLMLoss without its fp32 copy of the logits."""
    aligned = next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
    count = num_items_in_batch
    loss = cross_entropy(
        logits.reshape(-1, vocab_size),
        aligned.flatten().to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if count is None else "sum",
    )
    return loss if count is None else loss / (count.to(loss.device) if torch.is_tensor(count) else count)


def _log_once(model: Any, report: Report) -> None:
    """On the first rank, and again only if the patch has changed."""
    summary = (report.head, report.layers, tuple(report.notes))
    if vars(model).get(_LOGGED) != summary and os.environ.get("RANK", "0") == "0":
        print(report, file=sys.stderr, flush=True)  # Trainers drop other libraries' INFO records.
    if _LOGGED not in vars(model):
        on_unpatch(model, functools.partial(delattr, model, _LOGGED))
    vars(model)[_LOGGED] = summary
