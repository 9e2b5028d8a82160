"""Estimate a run's peak of GPU memory at its longest batch, and say whether that fits a card."""

import dataclasses
import sys
import types
from typing import Any

import torch

from logitless.finetune.config import Config
from logitless.finetune.findings import Findings, Place
from logitless.finetune.model.load import weight_dtype
from logitless.finetune.model.quantize import stored_quantization
from logitless.finetune.parallel.engines import deepspeed_settings, launched_processes
from logitless.hf.apply import find_model
from logitless.hf.backbone.memory.budget import in_units, parse_budget
from logitless.hf.backbone.memory.card import host_room
from logitless.hf.backbone.memory.estimate import (
    CONTEXT,
    Estimate,
    Resident,
    estimate,
    plan_within,
    uniform,
    weight_bytes,
)
from logitless.hf.backbone.memory.planner import Action
from logitless.hf.backbone.memory.sizes import CallShape
from logitless.hf.backbone.memory.stack import Stack
from logitless.hf.errors import Unsupported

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

    def lines(self, limit: str) -> list[str]:
        """`limit` names what the run has to fit."""
        batch = f"GPU memory, estimated for {self.rows} x {self.length:,} tokens"
        first = f"{batch}: {in_units(self.kept)} with nothing recomputed, {in_units(self.recomputed)} with every layer"
        plan = f"{self.layers_recomputed} of {self.layers} layers recomputed"
        if self.layers_offloaded:
            plan += f", {self.layers_offloaded} offloaded to {in_units(self.host)} of host memory"
        if self.fits is None:
            return [first, f"  This run: {in_units(self.peak)}, with {plan}. --card 24GiB says whether a card will do."]
        if self.fits:
            return [first, f"  It fits {limit}: {in_units(self.peak)}, with {plan}."]
        return [first, f"  It does not fit {limit}, with {plan}."]


def check_memory(
    config: Config, training: dict[str, Any], model: Any, longest: int, card: int | None, findings: Findings
) -> tuple[MemoryEstimate | None, list[str]]:
    """Return the estimate and the lines that tell of it. `model` has no weights, and is given the run's dtypes."""
    try:
        found = _estimate(config, training, model, longest, card)
    except Unsupported as error:
        return None, [f"GPU memory is not estimated, as {error}"]
    budget, needed = parse_budget(config.memory_budget), found.needed
    if isinstance(budget, int) and (found.card is None or budget < found.card - CONTEXT):
        limit, needed = f"`memory: {in_units(budget)}`", needed - CONTEXT
    else:
        limit = f"a card of {in_units(found.card or 0)}"
    if found.fits is False:
        message = f"a batch of {found.rows} x {found.length:,} tokens takes {in_units(needed)}, more than {limit}."
        findings.warn("out-of-memory", Place(str(config.file)), message, _remedy(config, found))
    return found, found.lines(limit)


def _card_here(training: dict[str, Any]) -> int | None:
    has_card = torch.cuda.is_available() and not training.get("use_cpu")
    return torch.cuda.get_device_properties(0).total_memory if has_card else None


def _estimate(config: Config, training: dict[str, Any], model: Any, longest: int, card: int | None) -> MemoryEstimate:
    model, stored = find_model(model), stored_quantization(model.config)
    if config.engine != "auto" or training.get("fsdp") or deepspeed_settings(config):
        raise Unsupported("the run is sharded")
    if training.get("torch_compile"):
        raise Unsupported("the run is compiled, and so gets no memory plan")
    if not config.patch or stored not in (None, "nf4", "fp4"):
        raise Unsupported(f"the weights are stored as {stored}" if config.patch else "`patch` is off")
    call = _longest_call(config, training, longest, *_give_dtypes(config, training, model))
    stack = Stack(model, is_quantized=bool(config.quantize or stored), attention=config.attn_implementation)
    resident = _resident(stack, model, str(training.get("optim", "fused")).lower())
    kept, recomputed = (
        estimate(stack, call, resident, uniform(stack, each)) for each in (Action.KEEP, Action.RECOMPUTE)
    )
    # A card that is named may be in another machine, whose host memory is not known.
    host, card = (sys.maxsize, card) if card else (host_room(0), _card_here(training))
    budget = parse_budget(config.memory_budget)
    limits = ([] if card is None else [card - CONTEXT]) + ([budget] if isinstance(budget, int) else [])
    limit = min(limits, default=None)
    run: Estimate = recomputed if training.get("gradient_checkpointing") else kept
    if budget is not None and limit is not None:
        run = estimate(stack, call, resident, plan_within(stack, call, resident, limit, host))
    fits = None if limit is None else run.needed <= limit
    counts = len(stack.layers), run.plan.layers_with(Action.KEEP_ATTENTION), run.plan.layers_with(Action.OFFLOAD)
    host = counts[-1] * stack.sizes(call).layers[0].input
    batch, peaks = (call.tokens // call.width, call.width), (kept.peak, recomputed.peak)
    return MemoryEstimate(*batch, *peaks, card, run.peak, run.needed + CONTEXT, fits, *counts, host)


def _longest_call(config: Config, training: dict[str, Any], longest: int, stream: int, autocast: bool) -> CallShape:
    rows = training.get("per_device_train_batch_size", 8) * (2 if config.task == "dpo" else 1)  # A pair is two rows.
    length = config.max_length if config.packing else max(longest, 1)
    tokens, fp8 = rows * length, config.precision != "exact"
    accumulates = training.get("gradient_accumulation_steps", 1) > 1
    return CallShape(tokens, tokens, length, stream, 2 if autocast else stream, autocast, fp8, accumulates)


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
    update = (
        gradients if optimizer == "adamw_torch" else 0
    )  # Unfused, it takes the root of every second moment at once.
    return Resident(weight_bytes(model, stack), gradients, state, update, gradients if launched_processes() > 1 else 0)


def _remedy(config: Config, found: MemoryEstimate) -> str:
    remedies = ["lower max_length" if found.rows == 1 else "lower per_device_train_batch_size or max_length"]
    if config.memory_budget is None:
        remedies.append("leave recomputation to `memory: auto`")
    remedies += ["add `lora`"] if config.lora is None else [] if config.quantize else ["add `quantize: nf4`"]
    return f"To make it fit, {', or '.join(remedies)}."
