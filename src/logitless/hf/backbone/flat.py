"""Running a backbone on one flat row of tokens, and giving its outputs the shape that the caller expects."""

import functools
import inspect
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf.backbone.attention import ATTEND, FlatAttention, Formula
from logitless.hf.backbone.tokens import Integers, TokenPlan
from logitless.ops.layers.attention.sequences import Sequences, take_rows, upload

RUN = "logitless_run"
"""A keyword that the model passes on to its backbone. Its value is called with the backbone and its inputs by name."""
NO_MASK = (1, 1, 0, 0)
"""The shape of the mask in a flat call. transformers passes a mask of four axes on as it is, and builds none. And
being empty, it makes any attention fail that would use it and so let the sequences see each other."""


def forward(backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in front of a backbone's forward."""
    run = kwargs.pop(RUN, None)
    if run is None:
        return binding.call_inner(backbone, *args, **kwargs)
    cls: Any = type(backbone)
    return run(backbone, dict(zip(_parameter_names(cls)[: len(args)], args, strict=True), **kwargs))


@functools.cache
def _parameter_names(cls: Any) -> list[str]:
    return list(inspect.signature(cls.forward).parameters)[1:]


class FlatBatch:
    """A token plan on the device, and the value of `RUN` in an unpadded call. `positions` is [rows, width]."""

    def __init__(
        self, plan: TokenPlan, positions: Integers, formulas: dict[nn.Module, Formula], device: torch.device
    ) -> None:
        parts = [plan.sources, positions.ravel()[plan.sources], plan.slots.ravel()]
        parts += [] if plan.keys is None else [plan.keys]
        on_device = upload(torch.from_numpy(np.concatenate(parts)), device).split(list(map(len, parts)))
        self.sources, self.positions, slots, *keys = on_device
        self.slots = slots.view(plan.slots.shape)
        sequences = Sequences(plan.query_lengths, plan.key_lengths, keys[0] if keys else None, device)
        self.attend: Any = FlatAttention(sequences, formulas)

    def __call__(self, backbone: nn.Module, inputs: dict[str, Any]) -> Any:
        return self.expand(binding.call_inner(backbone, **self.flatten(inputs)), {})

    def flatten(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the backbone's inputs for the flat row."""
        name = "inputs_embeds" if inputs.get("input_ids") is None else "input_ids"
        device = inputs[name].device
        return inputs | {
            name: inputs[name].flatten(0, 1).index_select(0, self.sources.to(device))[None],
            "position_ids": self.positions.to(device)[None],
            "attention_mask": torch.empty(NO_MASK, dtype=torch.bool, device=device),
            "use_cache": False,
            ATTEND: self.attend,
        }

    def expand(self, value: Any, done: dict[int, tuple[Tensor, Tensor]]) -> Any:
        """Give each tensor in `value` that has a row for each slot a row for each position, with zeros for padding."""
        if isinstance(value, dict):
            for name, each in list(value.items()):
                value[name] = self.expand(each, done)
        elif type(value) in (tuple, list):
            return type(value)(self.expand(each, done) for each in value)
        elif torch.is_tensor(value) and value.ndim > 1:
            if id(value) not in done:  # The last hidden states are returned twice.
                done[id(value)] = value, self._expand_tensor(value)
            return done[id(value)][1]
        return value

    def _expand_tensor(self, flat: Tensor) -> Tensor:
        count = len(self.sources)
        if flat.ndim > 2 and flat.shape[:2] == (1, count):
            rows, slots = flat.squeeze(0), self.slots
        elif len(flat) == count:  # As router logits are.
            rows, slots = flat, self.slots.flatten()
        else:
            return flat
        return take_rows(F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, 1)), slots.to(flat.device), padding=count)
