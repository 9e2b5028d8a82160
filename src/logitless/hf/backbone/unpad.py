"""Deciding for each fused call whether it runs on one flat row, and reporting why if it does not."""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F

from logitless.compat import modules
from logitless.hf import binding
from logitless.hf.backbone import attention, flat
from logitless.hf.backbone.batch import Batch, Form, read_batch, tokens_of
from logitless.hf.backbone.probe import Recipe, probe
from logitless.hf.backbone.watching import Layout
from logitless.hf.errors import Unsupported
from logitless.hf.head.call import Call
from logitless.hf.hooks import Trust, origin, require_unhooked
from logitless.hf.snapshot import Memo, Snapshot
from logitless.hf.state import State

# A batch without padding or packing has torch's fastest attention, which is worth more than a short shared prompt.
LEAST_SAVED = 1 / 8


def unpad(model: Any, state: State, call: Call, inputs: dict[str, Any]) -> None:
    """Add to a fused call's `inputs` what makes the backbone compute each real token once, if that is exact."""
    report, flat_batch = state.report, None
    if not call.modules:
        return
    if torch.compiler.is_compiling():
        if state.options.unpads:
            report.count_compiled_call()
        return
    try:
        if state.options.unpads and (flat_batch := _flat_batch(model, call, inputs, state.memo)) is not None:
            inputs[flat.RUN] = flat_batch
            call.layout = None if inputs.get("input_ids") is None else Layout(inputs["input_ids"], flat_batch.slots)
    except Unsupported as error:
        report.count(report.padded_calls, str(error))
    report.count_tokens(call.aligned.numel(), None if flat_batch is None else len(flat_batch.sources))


def _flat_batch(model: Any, call: Call, inputs: dict[str, Any], memo: Memo) -> flat.FlatBatch | None:
    """Return None for a batch with nothing to skip. Such a call must stay cheap, so the model is examined last."""
    if modules.is_replica(model):
        raise Unsupported("the model is a replica of nn.DataParallel")
    batch = read_batch(inputs, call.aligned, call.ignore_index)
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
    sdpa = snapshot.item(vars(F), "scaled_dot_product_attention")
    if not isinstance(sdpa, types.BuiltinFunctionType):  # As under context parallelism.
        raise Unsupported(f"scaled_dot_product_attention was replaced by code from {origin(sdpa)}")
    exempt = {model, *model.get_output_embeddings().modules()}
    for name, module in model.named_modules():
        snapshot.contents(modules.children(module))
        if module not in exempt:
            require_unhooked(module, name, Trust.ANY_SHAPE, snapshot)


def find_recipe(model: Any, form: Form, memo: Memo, into: Snapshot | None = None) -> Recipe:
    attention.install()
    known = find_recipe(model, form._replace(packed=False, mask=True), memo, into) if form.packed else None
    # Whether a packed row's samples see each other depends on the cache, which checkpointing may switch off.
    with_gradients = form.packed and torch.is_grad_enabled()
    return memo.get(
        ("unpad", form, model.training, with_gradients),
        functools.partial(probe, model, form, known, with_gradients),
        into,
    )


def require_same_keys(batch: Batch, recipe: Recipe) -> None:
    """Refuse the batches in which the stock model's queries see other keys than the plan gives them."""
    if recipe.shortest_window < batch.real.shape[1] and batch.has_holes():
        raise Unsupported("padding between real tokens counts towards the sliding window")
    if recipe.uses_flash and batch.starts is not None:
        restarts = batch.positions == batch.positions.min()
        if len(restarts) > 1 or not restarts[0, 0] or (restarts != batch.starts)[0, 1:].any():
            raise Unsupported("flash attention parts packed samples only in a single row, at the lowest position")
