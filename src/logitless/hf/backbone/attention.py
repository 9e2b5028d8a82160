"""Getting between a model's attention modules and their attention function, for the calls that ask for it.

A model looks its attention function up by the name in its config, which other threads, `generate` and saving also read.
So the name stays. Instead the function that is found looks for one keyword, which the model passes down with its other
keywords. Checkpointing keeps those, so a recomputation attends as its forward did. Without the keyword nothing changes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from logitless.compat.wrapping import wrap_once
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.ops.layers.attention import AttentionOptions, varlen_attention
from logitless.ops.layers.attention.sequences import Sequences

ATTEND = "logitless_attend"
"""The keyword. Its value is called with the stock attention function and then that function's arguments."""


def install() -> None:
    """Have every attention function that transformers hands out heed `ATTEND`."""
    if not hasattr(AttentionInterface, "get_interface"):
        raise Unsupported("this version of transformers has no AttentionInterface.get_interface")
    wrap_once(AttentionInterface, "get_interface", _heeding_keyword)


def _heeding_keyword(get_interface: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return functools.partial(_dispatch, get_interface(*args, **kwargs))

    return wrapper


def _dispatch(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    attend = kwargs.pop(ATTEND, None)
    function = stock if attend is None else functools.partial(attend, stock)
    if torch.compiler.is_compiling() or local.recomputed is None or local.recomputed.attention is None:
        return function(*args, **kwargs)
    with local.recomputed.attention:  # A memory plan keeps the output for the layer's recomputation.
        return function(*args, **kwargs)


class Formula(NamedTuple):
    """What the probe found out about one attention module."""

    kind: str
    """"sdpa", "eager" or "flash"."""
    window: int | None
    """That of the mask which the stock model gives it."""

    def attend(
        self, module: nn.Module, tensors: list[Tensor], sequences: Sequences, keywords: dict[str, Any]
    ) -> Tensor:
        """Run our op on [1, heads, tokens, size] queries, keys and values, and return [1, tokens, heads, size]."""
        eager = self.kind == "eager"  # transformers' SDPA has neither a soft-cap nor sinks, whatever it is passed.
        options = AttentionOptions(
            scale=keywords.get("scaling"),
            window=self.window,
            softcap=keywords.get("softcap") if eager else None,
            dropout=keywords.get("dropout", 0.0) if module.training or not eager else 0.0,
            eager=eager,
        )
        query, key, value = map(tokens_first, tensors)
        output = varlen_attention(query, key, value, sequences, options, keywords.get("s_aux") if eager else None)
        if sequences.flash_failure is not None and local.call is not None:
            local.call.report.note(sequences.flash_failure)
        return output[None].contiguous()  # Some models take a view of it.


def tokens_first(states: Tensor) -> Tensor:
    # Indexing the batch away would fill a new tensor in the backward pass.
    return states.squeeze(0).transpose(0, 1)


class FlatAttention:
    """The value of `ATTEND` in an unpadded call."""

    def __init__(self, sequences: Sequences, formulas: dict[nn.Module, Formula]) -> None:
        self.sequences, self.formulas = sequences, formulas

    def __call__(
        self, stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, None]:
        formula = self.formulas[module]
        if formula.kind != "flash":
            return formula.attend(module, [query, key, value], self.sequences, keywords), None
        rows = self.sequences.on(query.device)
        key, value = (each.transpose(0, 1)[None] for each in rows.gather(tokens_first(key), tokens_first(value)))
        keywords.pop("position_ids", None)  # The stock function would read them from the device, to find the rows.
        keywords.update(cu_seq_lens_q=rows.query_edges, max_length_q=rows.longest_query)
        keywords.update(cu_seq_lens_k=rows.key_edges, max_length_k=rows.longest_key)
        return stock(module, query, key, value, None, **keywords)
