"""Deciding for each fused call whether it runs on one flat row, and reporting why if it does not."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from logitless.compat import modules
from logitless.hf import binding, peft
from logitless.hf.backbone import attention, flat
from logitless.hf.backbone.batch import EDGES, PER_POSITION, Batch, Form, tokens_of
from logitless.hf.backbone.probe import Recipe, probe
from logitless.hf.backbone.watching import Layout
from logitless.hf.errors import Unsupported
from logitless.hf.head.call import Call
from logitless.hf.hooks import Trust, require_no_replica, require_stock_sdpa, require_unhooked
from logitless.hf.snapshot import Memo, Snapshot
from logitless.hf.state import State

# A batch without padding or packing has torch's fastest attention, which is worth more than a short shared prompt.
LEAST_SAVED = 1 / 8
MOST_PROBES_AT_ONCE, CALLS_PER_PROBE = 5, 64


def unpad(model: Any, state: State, call: Call, inputs: dict[str, Any], read: Callable[[], Batch]) -> None:
    """Add to a fused call's `inputs` what makes the backbone compute each real token once, if that is exact.

    `read` brings the call's batch to the host.
    """
    report, given = state.report, call.aligned.numel()
    if not call.modules:
        return
    if torch.compiler.is_compiling():
        if state.options.unpads:
            report.count_compiled_call()
        return
    try:
        flat_batch = _flat_batch(model, call, inputs, state.memo, read) if state.options.unpads else None
    except Unsupported as error:
        report.count(report.padded_calls, str(error))
        flat_batch = None
    if flat_batch is None:
        report.count_tokens(given)
        return

    def run(backbone: nn.Module, named: dict[str, Any]) -> Any:
        report.count_tokens(given, len(flat_batch.sources))
        return flat_batch(backbone, named)

    call.layout = None if inputs.get("input_ids") is None else Layout(inputs["input_ids"], flat_batch.slots)
    send_to_backbone(run, call, inputs)


def send_to_backbone(run: Callable[[nn.Module, dict[str, Any]], Any], call: Call, inputs: dict[str, Any]) -> None:
    """Have `run` take the backbone's call, provided that the model passes on the very inputs that were planned."""
    planned = {name: inputs.get(name) for name in PER_POSITION}

    def checked(backbone: nn.Module, named: dict[str, Any]) -> Any:
        for name, value in planned.items():
            # A model that embeds the ids itself has been probed doing so.
            if named.get(name) is not value and not (name == "input_ids" and named.get(name) is None):
                call.layout = None
                call.report.count(call.report.padded_calls, f"the model's forward makes its own {name}")
                call.report.count_tokens(call.aligned.numel())
                return binding.call_inner(backbone, **named)
        return run(backbone, {name: value for name, value in named.items() if name not in EDGES})

    inputs[flat.RUN] = checked


def _flat_batch(
    model: Any, call: Call, inputs: dict[str, Any], memo: Memo, read: Callable[[], Batch]
) -> flat.FlatBatch | None:
    """Return None for a batch with nothing to skip. Such a call must stay cheap, so the model is examined last."""
    require_no_replica(model)
    if len(call.aligned) == 1 and inputs.get("attention_mask") is None and inputs.get("position_ids") is None:
        return None  # Without waiting for the device.
    batch = read()
    if batch.real.all() and not batch.form.packed and not batch.shares_prefix(LEAST_SAVED):
        return None  # The GPU is idle since the read, so this spares it the wait for a plan.
    plan = batch.plan()
    saves_tokens = len(plan.sources) <= (1 - LEAST_SAVED) * batch.real.size or not batch.real.all()
    if not saves_tokens and not batch.form.packed:
        return None
    if inputs.get("output_attentions", model.config.output_attentions):
        raise Unsupported("the call asks for attention weights")
    memo.get("hooks in the backbone", functools.partial(_require_no_foreign_hooks, model))
    recipe = find_recipe(model, batch.form, memo)
    if not saves_tokens and recipe.uses_flash:
        return None  # Flash attention takes packed rows as they are.
    require_same_keys(batch, recipe)
    binding.bind(recipe.backbone, flat.forward)
    positions = batch.counted_positions() if recipe.counts_positions else batch.positions
    return flat.FlatBatch(plan, positions, recipe.formulas, tokens_of(inputs).device)


def _require_no_foreign_hooks(model: Any, snapshot: Snapshot) -> None:
    """A hook would be given the flat row. It may count on the batch's shape, as NEFTune's does, or mix positions."""
    require_stock_sdpa(snapshot)
    exempt = {model, *model.get_output_embeddings().modules()}
    for name, module in model.named_modules():
        snapshot.contents(modules.children(module))
        if module not in exempt and not modules.is_container(module):
            require_unhooked(module, name, Trust.ANY_SHAPE, snapshot)


@dataclass
class _Debt:
    """Probes that calls have not yet paid for. Something that changes in every step must not cost a probe in each."""

    probes: float = 0.0


def find_recipe(model: Any, form: Form, memo: Memo, into: Snapshot | None = None) -> Recipe:
    hidden_states = dict(form.switches).get("output_hidden_states", model.config.output_hidden_states)
    if hidden_states is not False and hidden_states is not None and torch.is_grad_enabled():
        # In the caller's shape they are copies, through which no gradient of the loss passes.
        raise Unsupported("the call has output_hidden_states and gradients")
    attention.install()
    known = find_recipe(model, form._replace(packed=False, mask=True), memo, into) if form.packed else None
    adapted, checkpointed = memo.get("switched modules", functools.partial(_switched_modules, model), into)
    # Whether a packed row's samples see each other depends on the cache, which checkpointing may switch off.
    with_gradients = form.packed and torch.is_grad_enabled()
    checkpointing = form.packed and tuple(each.gradient_checkpointing for each in checkpointed)
    key = form, model.training, with_gradients, checkpointing, peft.switches_of(adapted)
    debt = memo.get(("debt", *key), lambda _: _Debt())
    debt.probes = max(0.0, debt.probes - 1 / CALLS_PER_PROBE)

    def examine(snapshot: Snapshot) -> Recipe:
        if debt.probes > MOST_PROBES_AT_ONCE:
            snapshot.item(vars(debt), "probes")  # So this refusal lasts for one call.
            raise Unsupported("the model's code or settings keep changing, and each change would need a probe")
        debt.probes += 1
        return probe(model, form, known, with_gradients, snapshot)

    return memo.get(("unpad", *key), examine, into)


def _switched_modules(model: nn.Module, snapshot: Snapshot) -> tuple[list[Any], list[Any]]:
    """Find the modules with adapters and those with checkpointing. Trainers switch both back and forth."""
    found = list(model.modules())
    for module in found:
        snapshot.contents(modules.children(module))
    return list(filter(peft.has_switches, found)), [each for each in found if "gradient_checkpointing" in vars(each)]


def require_same_keys(batch: Batch, recipe: Recipe) -> None:
    """Refuse the batches in which the stock model's queries see other keys than the plan gives them."""
    if recipe.has_dropout and batch.has_copies():  # As R-Drop and SimCSE make them.
        raise Unsupported("some rows are copies of each other, and each needs its own dropout mask")
    if batch.has_edges and (recipe.uses_flash or not batch.form.packed):
        raise Unsupported("the call passes the samples' edges, as cu_seq_lens_q or seq_idx")
    if not batch.form.positions and batch.form.mask and batch.has_holes():
        # Under RoPE, the probe cannot tell a model that counts the columns from one that counts the real tokens.
        raise Unsupported("there is padding between real tokens, and no position_ids")
    if recipe.shortest_window < batch.real.shape[1] and batch.has_holes():
        raise Unsupported("padding between real tokens counts towards the sliding window")
    if recipe.uses_flash and batch.starts is not None:
        restarts = batch.positions == batch.positions.min()
        if len(restarts) > 1 or not restarts[0, 0] or (restarts != batch.starts)[0, 1:].any():
            raise Unsupported("flash attention parts packed samples only in a single row, at the lowest position")
