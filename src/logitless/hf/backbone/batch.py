"""Reading a call as the stock model would: which positions are real, and where its sequences begin."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitless.compat.autograd import functorch_is_active
from logitless.hf.backbone.tokens import Flags, Integers, TokenPlan, plan_tokens
from logitless.hf.errors import Unsupported

PER_POSITION = ("input_ids", "attention_mask", "position_ids")
EDGES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
"""What flattening collators add to a packed row. SDPA and eager attention ignore it, and go by the positions."""
_UNDERSTOOD = {*PER_POSITION, *EDGES, "inputs_embeds", "return_dict"}
FOR_THE_LOSS = {"labels", "shift_labels", "num_items_in_batch", "ignore_index"}
_KEEP_ALL = ("logits_to_keep", int, 0)
_CACHES = ("past_key_values", "cache", "cache_params")


class Form(NamedTuple):
    """All that a model's code can tell about a call without looking at sizes or values. Each form is probed once."""

    embeds: bool
    mask: bool
    positions: bool
    packed: bool
    switches: tuple[tuple[str, Any], ...]
    """The other keywords, such as `output_router_logits`."""


class Batch(NamedTuple):
    """A call's inputs on the host. The arrays are [rows, width]."""

    form: Form
    ids: Integers | None
    positions: Integers
    real: Flags
    starts: Flags | None
    """Where the positions of a packed row restart."""
    has_edges: bool = False

    def plan(self) -> TokenPlan:
        return plan_tokens(self.ids, self.positions, self.real, self.starts)

    def counted_positions(self) -> Integers:
        """Return the positions for a model that, if it is given none, counts only real tokens."""
        return np.maximum(self.real.cumsum(1) - 1, 0)

    def has_copies(self) -> bool:
        """Tell whether two rows are the same."""
        if self.ids is None:
            return False
        rows = [ids[real].tobytes() for ids, real in zip(self.ids, self.real, strict=True) if real.any()]
        return len(set(rows)) < len(rows)

    def shares_prefix(self, share: float) -> bool:
        """Tell whether two rows have the same ids over the first `share` of their width."""
        if self.ids is None:
            return False
        return len({row.tobytes() for row in self.ids[:, : int(share * self.ids.shape[1])]}) < len(self.ids)

    def has_holes(self) -> bool:
        """Tell whether some row has padding between real tokens."""
        return bool((np.diff(self.real, axis=1, prepend=False).sum(1) > 2).any())


def tokens_of(inputs: dict[str, Any]) -> Any:
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]


def require_no_cache(inputs: dict[str, Any]) -> None:
    if inputs.get("use_cache") or any(inputs.get(name) is not None for name in _CACHES):
        raise Unsupported("the call passes a cache or asks for one")


def read_batch(inputs: dict[str, Any], aligned: Tensor, ignore_index: int) -> Batch:
    """Bring a call to the host with one copy. `aligned` has a label for each position's hidden state."""
    switches = _switches(inputs)
    given = {name: inputs[name] for name in PER_POSITION if inputs.get(name) is not None}
    shape = _shape(inputs, given, aligned)
    if "attention_mask" in given:
        given["targets"] = aligned != ignore_index
    arrays = _to_host(given, shape, tokens_of(inputs).device)
    mask, positions = arrays.get("attention_mask"), arrays.get("position_ids")
    real = np.ones(shape, np.bool_) if mask is None else mask == 1
    if mask is not None and (mask != real).any():
        raise Unsupported("attention_mask holds other values than 0 and 1")
    if mask is not None and (arrays["targets"] > real).any():
        raise Unsupported("a label is predicted from a padded position")
    starts = None if positions is None else _restarts(positions, None if mask is None else real)
    form = Form("input_ids" not in given, mask is not None, positions is not None, starts is not None, switches)
    positions = np.broadcast_to(np.arange(shape[1]), shape) if positions is None else positions
    has_edges = any(inputs.get(name) is not None for name in EDGES)
    return Batch(form, arrays.get("input_ids"), positions, real, starts, has_edges)


def _switches(inputs: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    require_no_cache(inputs)
    switches = []
    for name, value in inputs.items():
        if value is None or name in _UNDERSTOOD or name in FOR_THE_LOSS or (name, type(value), value) == _KEEP_ALL:
            continue
        if name == "output_hidden_states" and isinstance(value, list | tuple | int):
            value = tuple(value) if isinstance(value, list) else value
        elif not isinstance(value, bool):
            raise Unsupported(f"the call passes {name}")
        switches.append((name, value))
    return tuple(sorted(switches))


def _shape(inputs: dict[str, Any], given: dict[str, Any], aligned: Tensor) -> tuple[int, int]:
    """Return [rows, width], having checked that each input is a plain tensor with a value for each position."""
    tokens, embeds = tokens_of(inputs), inputs.get("inputs_embeds") is not None
    if not torch.is_tensor(tokens) or tokens.ndim != 2 + embeds or not tokens.numel():
        raise Unsupported("the input is not one batch of ids or of embeddings")
    if torch.jit.is_tracing() or functorch_is_active() or (tokens.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise Unsupported("the call is being traced, transformed or recorded")
    rows, width = tokens.shape[:2]
    for name, each in (*given.items(), ("labels", aligned)):
        shapes = [(rows, width), (1, width)] if name == "position_ids" else [(rows, width)]
        if type(each) is not Tensor or each.is_meta or each.shape not in shapes:
            raise Unsupported(f"{name} is not a plain tensor with one value for each position")
        if name != "attention_mask" and each.is_floating_point():
            raise Unsupported(f"{name} holds no integers")
    return rows, width


def _to_host(given: dict[str, Tensor], shape: tuple[int, int], device: torch.device) -> dict[str, Integers]:
    if not given:
        return {}
    # A fraction in a mask must not be rounded to 0 or 1.
    whole = [
        torch.where(each == each.round(), each, 2) if each.is_floating_point() else each for each in given.values()
    ]
    stacked = torch.stack([each.to(device, torch.int64).expand(shape) for each in whole])
    return dict(zip(given, stacked.cpu().numpy(), strict=True))


def _restarts(positions: Integers, real: Flags | None) -> Flags | None:
    """Find where transformers lets a new sequence begin: without a mask, wherever positions do not go up by 1."""
    if real is None:
        starts = np.diff(positions, axis=1, prepend=positions[:, :1] - 1) != 1
        return starts if starts.any() else None
    highest = np.maximum.accumulate(np.where(real, positions, positions.min() - 1), axis=1)
    if (real[:, 1:] & (positions[:, 1:] <= highest[:, :-1])).any():
        raise Unsupported("position_ids restart, but an attention_mask switches the boundaries between samples off")
    return None
