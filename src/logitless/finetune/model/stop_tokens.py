"""Find the tokens at which the data teaches the model to stop, so that the saved model stops there too."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from logitless.finetune.data.samples import IGNORE

LINE_BREAKS = ("\n", "\n\n")


def taught_stops(labels: Iterable[np.ndarray], candidates: Collection[int], tokenizer: Any) -> list[int]:
    """Return the candidates that end answers. Each of `labels` is [tokens]: whole samples, one after another.

    An answer is an unbroken stretch of targets. A token that more often stands inside an answer which another one
    ends, as the end of a reasoning channel does, is no stop.
    """
    breaks = [ids[-1] for text in LINE_BREAKS if (ids := tokenizer.encode(text, add_special_tokens=False))]
    votes: Counter[int] = Counter()
    for block in labels:
        is_kept = (block != IGNORE) & ~np.isin(block, breaks)
        tokens, answers = block[is_kept], np.cumsum(block == IGNORE)[is_kept]
        last = tokens[np.searchsorted(answers, answers, side="right") - 1]
        counts = np.isin(tokens, list(candidates)) & np.isin(last, list(candidates))
        _, token, end = np.unique(np.stack([answers[counts], tokens[counts], last[counts]]), axis=1)
        votes.update(token[token == end].tolist())
        votes.subtract(token[token != end].tolist())
    return sorted(token for token, count in votes.items() if count > 0)


def stops_of(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def add_stops(model: Any, ids: Iterable[int]) -> list[int]:
    """Add `ids` to the tokens at which `generate` stops, and return those that are new."""
    known = stops_of(model)
    if new := [index for index in ids if index not in known]:
        model.generation_config.eos_token_id = [*known, *new]
    return new
