"""Estimate a run's peak of GPU memory at its worst batch, and say whether that fits a card."""

import dataclasses
import json
import sys
import types
from pathlib import Path
from typing import Any

import torch

from logitless.finetune.checks.batch_tokens import most_tokens, read_sizes
from logitless.finetune.checks.unpadding import require_unpadding
from logitless.finetune.config import Config
from logitless.finetune.data.build import SPLITS
from logitless.finetune.findings import Findings
from logitless.finetune.model.load import weight_dtype
from logitless.finetune.model.quantize import stored_quantization
from logitless.finetune.parallel.engines import deepspeed_settings, launched_processes
from logitless.hf.apply import find_model
from logitless.hf.backbone.memory.budget import in_units, parse_budget
from logitless.hf.backbone.memory.card import host_room
from logitless.hf.backbone.memory.estimate import (
    CONTEXT,
    Resident,
    estimate,
    plan_within,
    uniform,
    weight_bytes,
)
from logitless.hf.backbone.memory.planner import Action, Plan
from logitless.hf.backbone.memory.sizes import CallShape
from logitless.hf.backbone.memory.stack import Stack
from logitless.hf.errors import Unsupported
from logitless.hf.head.examine import examine
from logitless.hf.head.probe import CallKind
from logitless.hf.report import Report
from logitless.hf.snapshot import Memo

# Words in the name of an optimizer, and its state's bytes for each weight. The rest have two moments, as Adam does.
_STATE_BYTES = {"sgd": 0, "adafactor": 0, "lomo": 0, "4bit": 1, "lion_8bit": 1, "8bit": 2, "lion": 4, "32bit": 8}


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    """Sizes are in bytes."""

    rows: int
    length: int
    kept: int
    """The peak with nothing recomputed."""
    recomputed: int
    """The peak with every layer recomputed."""
    card: int | None
    peak: int
    """The peak as the run is configured, on that card."""
    needed: int
    """The card that this takes, with CUDA's own memory and the allocator's gaps."""
    fits: bool | None
    layers: int
    layers_recomputed: int
    layers_offloaded: int
    host: int
    """The host memory that offloading takes."""
    tokens: int
    """The most that the decoder computes of the `rows` x `length`."""
    padded_reason: str | None
    """Why that is all of them, though unpadding would leave fewer."""

    def lines(self, limit: str) -> list[str]:
        """`limit` names what the run has to fit."""
        batch = f"GPU memory, estimated for {self.rows} x {self.length:,} tokens"
        if self.tokens < self.rows * self.length:
            batch += f", of which at most {self.tokens:,} are computed"
        first = f"{batch}: {in_units(self.kept)} with nothing recomputed, {in_units(self.recomputed)} with every layer"
        padded = [f"  Rows are counted at full length: {self.padded_reason}."] if self.padded_reason else []
        return [first, *padded, self._verdict(limit)]

    def _verdict(self, limit: str) -> str:
        plan = f"{self.layers_recomputed} of {self.layers} layers recomputed"
        if self.layers_offloaded:
            plan += f", {self.layers_offloaded} offloaded to {in_units(self.host)} of host memory"
        if self.fits is None:
            return f"  This run: {in_units(self.peak)}, with {plan}. --card 24GiB says whether a card will do."
        if self.fits:
            return f"  It fits {limit}: {in_units(self.peak)}, with {plan}."
        return f"  It does not fit {limit}, with {plan}."


def check_memory(
    config: Config, training: dict[str, Any], model: Any, data: Path, card: int | None, findings: Findings
) -> tuple[MemoryEstimate | None, list[str]]:
    """Return the estimate and the lines that tell of it.

    `model` has no weights, and is given the run's dtypes. `data` is the folder of the built samples.
    """
    try:
        found = _estimate(config, training, model, data, card)
    except Unsupported as error:
        return None, [f"GPU memory is not estimated, as {error}"]
    budget, needed = parse_budget(config.memory_budget), found.needed
    if isinstance(budget, int) and (found.card is None or budget < found.card - CONTEXT):
        limit, needed = f"`memory: {in_units(budget)}`", needed - CONTEXT
    else:
        limit = f"a card of {in_units(found.card or 0)}"
    if found.fits is False:
        message = f"a batch of {found.rows} x {found.length:,} tokens takes {in_units(needed)}, more than {limit}."
        findings.warn("out-of-memory", config.place, message, _remedy(config, found))
    return found, found.lines(limit)


def _card_here(training: dict[str, Any]) -> int | None:
    has_card = torch.cuda.is_available() and not training.get("use_cpu")
    return torch.cuda.get_device_properties(0).total_memory if has_card else None


def _estimate(config: Config, training: dict[str, Any], model: Any, data: Path, card: int | None) -> MemoryEstimate:
    model, stored = find_model(model), stored_quantization(model.config)
    if config.engine != "auto" or training.get("fsdp") or deepspeed_settings(config):
        raise Unsupported("the run is sharded")
    if training.get("torch_compile"):
        raise Unsupported("the run is compiled, and so gets no memory plan")
    if not config.patch or stored not in (None, "nf4", "fp4"):
        raise Unsupported(f"the weights are stored as {stored}" if config.patch else "`patch` is off")
    if reason := examine(model, CallKind(), Memo(), Report(type(model).__name__)).unsupported_reason:
        raise Unsupported(f"the head is not fused: {reason}")
    dtypes = _give_dtypes(config, training, model)
    stack = Stack(model, is_quantized=bool(config.quantize or stored), attention=config.attn_implementation)
    call, padded_reason = _worst_call(config, training, model, stack, data, dtypes)
    resident = _resident(stack, model, str(training.get("optim", "fused")).lower())
    kept, recomputed = (
        estimate(stack, call, resident, uniform(stack, each)) for each in (Action.KEEP, Action.RECOMPUTE)
    )
    # A card that is named may be in another machine, whose host memory is not known.
    host, card = (sys.maxsize, card) if card else (host_room(0), _card_here(training))
    budget = parse_budget(config.memory_budget)
    limits = ([] if card is None else [card - CONTEXT]) + ([budget] if isinstance(budget, int) else [])
    limit = min(limits, default=None)
    run = estimate(stack, call, resident, _own_plan(training, stack))
    if budget is not None and limit is not None:
        run = estimate(stack, call, resident, plan_within(stack, call, resident, limit, host))
    fits = None if limit is None else run.needed <= limit
    counts = len(stack.layers), run.plan.layers_with(Action.KEEP_ATTENTION), run.plan.layers_with(Action.OFFLOAD)
    host = counts[-1] * stack.sizes(call).layers[0].input
    batch, peaks = (call.positions // call.width, call.width), (kept.peak, recomputed.peak)
    needed = run.needed + CONTEXT
    return MemoryEstimate(*batch, *peaks, card, run.peak, needed, fits, *counts, host, call.tokens, padded_reason)


def _worst_call(
    config: Config, training: dict[str, Any], model: Any, stack: Stack, data: Path, dtypes: tuple[int, bool]
) -> tuple[CallShape, str | None]:
    """Return a call that no batch exceeds, and the reason if its rows are full only for want of unpadding."""
    size, has_pairs = training.get("per_device_train_batch_size", 8), config.task == "dpo"
    if config.packing:
        return _full_call(config, training, size, config.max_length, *dtypes), None
    trained, held = (read_sizes(data / f"{split}.arrow", has_pairs) for split in SPLITS)
    full = _full_call(config, training, size * (1 + has_pairs), max(trained.longest, held.longest, 1), *dtypes)
    # A weighted source begins anew within an epoch, and with several processes a short batch is filled with repeats.
    may_repeat, has_graphs = config.is_weighted or len(trained.real) < size, bool(config.graphs)
    bounds = most_tokens(trained, size, may_repeat, has_graphs), most_tokens(held, size, False, has_graphs)
    computed, real = map(max, *bounds)
    if computed in (0, full.tokens):
        return full, None
    if full.item != 2:
        return full, "attention in fp32 has no kernel for rows of different lengths"
    try:
        require_unpadding(config, training, model, stack, has_copies=trained.has_copies or may_repeat)
    except Unsupported as error:
        return full, str(error)
    return full._replace(tokens=computed, gathered=real), None


def _full_call(
    config: Config, training: dict[str, Any], rows: int, length: int, stream: int, autocast: bool
) -> CallShape:
    tokens, fp8 = rows * length, config.precision != "exact"
    accumulates = training.get("gradient_accumulation_steps", 1) > 1
    return CallShape(tokens, tokens, length, stream, 2 if autocast else stream, autocast, fp8, accumulates)


def _own_plan(training: dict[str, Any], stack: Stack) -> Plan:
    """Return what Trainer's checkpointing does. Its settings have two names, of which the newer one counts."""
    if not training.get("activation_checkpointing", training.get("gradient_checkpointing")):
        return uniform(stack, Action.KEEP)
    options = training.get("activation_checkpointing_kwargs") or training.get("gradient_checkpointing_kwargs") or {}
    try:
        every = int((json.loads(options) if isinstance(options, str) else options).get("every_n_layers", 1))
        return Plan(tuple(Action.KEEP if index % every else Action.RECOMPUTE for index in range(len(stack.layers))))
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise Unsupported(f"the checkpointing options {options} do not say which layers are recomputed") from error


def _give_dtypes(config: Config, training: dict[str, Any], model: Any) -> tuple[int, bool]:
    """Return the bytes of an entry of the hidden states, and whether autocast is on, on a card that has bf16."""
    is_chosen = config.dtype not in ("auto", "bfloat16") or "bf16" in training or "fp16" in training
    bf16 = bool(training.get("bf16", not is_chosen))
    dtype = weight_dtype(config, types.SimpleNamespace(bf16=bf16, fsdp=None))
    for name, each in model.named_parameters():
        each.data = each.data.to(torch.float32 if "lora_" in name else dtype)
    return dtype.itemsize, bf16 or bool(training.get("fp16"))


def _resident(stack: Stack, model: Any, optimizer: str) -> Resident:
    count, gradients = sum(each.numel() for each in stack.trained), sum(each.nbytes for each in stack.trained)
    state = next((size * count for word, size in _STATE_BYTES.items() if word in optimizer), 2 * gradients)
    # Unfused, AdamW takes the root of every second moment at once.
    update = gradients if optimizer == "adamw_torch" else 0
    return Resident(weight_bytes(model, stack), gradients, state, update, gradients if launched_processes() > 1 else 0)


def _remedy(config: Config, found: MemoryEstimate) -> str:
    remedies = ["lower max_length" if found.rows == 1 else "lower per_device_train_batch_size or max_length"]
    if config.memory_budget is None:
        remedies.append("leave recomputation to `memory: auto`")
    remedies += ["add `lora`"] if config.lora is None else [] if config.quantize else ["add `quantize: nf4`"]
    return f"To make it fit, {', or '.join(remedies)}."
