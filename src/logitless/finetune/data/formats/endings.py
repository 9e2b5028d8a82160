"""End a sample with a token that stops the model, once, and find the tokens with which samples end."""

from collections.abc import Container, Iterable

import numpy as np

from logitless.finetune.data.formats.chat.template import end_tokens, inner_tokens
from logitless.finetune.data.formats.tokens import END_WINDOW
from logitless.finetune.data.formats.vocabulary import Vocabulary, joined
from logitless.finetune.data.samples import Sample
from logitless.ops.checks import IGNORE_INDEX


def without_end(text: str, vocabulary: Vocabulary) -> str:
    end = vocabulary.tokenizer.eos_token
    return text.rstrip().removesuffix(end) if end and text.rstrip().endswith(end) else text


def ended(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    end = vocabulary.infill_end if vocabulary.triple[2] in ids else vocabulary.end
    has_end = end_of(ids, end_tokens(vocabulary), vocabulary) is not None
    return ids if end is None or has_end else joined(ids, [end])


def end_of(ids: np.ndarray, ends: Container[int | None], vocabulary: Vocabulary) -> int | None:
    """Return the one of `ends` that `ids` end with, before any line break that a chat template has put after it."""
    for token in reversed(ids[-END_WINDOW:].tolist()):
        if token in ends:
            return token
        if vocabulary.with_controls.decode([token], skip_special_tokens=False).strip():
            break
    return None


def stops_in(samples: Iterable[Sample], vocabulary: Vocabulary, max_length: int) -> set[int]:
    """Return the end tokens that the samples' targets end with. A window or a cut row may end anywhere."""
    stops = set()
    for sample in samples:
        end = end_of(sample.labels[sample.labels != IGNORE_INDEX], vocabulary.endings, vocabulary)
        is_window = len(sample) == max_length and end not in end_tokens(vocabulary)
        if end is not None and not is_window and end not in inner_tokens(vocabulary):
            stops.add(end)
    return stops
