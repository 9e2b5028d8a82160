"""Make fill-in-the-middle samples, from a row's three parts or from a source file."""

import dataclasses
import random
from collections.abc import Iterator

import numpy as np

from logitless.finetune.data.documents import Document
from logitless.finetune.data.formats.vocabulary import Vocabulary, blocks, joined
from logitless.finetune.data.samples import Sample
from logitless.finetune.settings import Fim

# The three markers and the end token, and the tokens that cutting a text in two places can add.
OVERHEAD = 4 + 6
# More than any code averages, so that this many characters a token fill the room for them.
CHARACTERS_PER_TOKEN = 12


@dataclasses.dataclass(frozen=True)
class Parts:
    prefix: str
    middle: str
    suffix: str


def infill_sample(parts: Parts, vocabulary: Vocabulary, suffix_first: bool) -> Sample:
    """The parts are tokenised apart, as they are when an editor asks for a completion."""
    texts = [vocabulary.family.before_prefix + parts.prefix, parts.middle, parts.suffix]
    prefix, middle, suffix = vocabulary.pieces(texts)
    prefix_marker, suffix_marker, middle_marker = vocabulary.triple
    if suffix_first:
        context = joined(vocabulary.start, [prefix_marker, suffix_marker], suffix, [middle_marker], prefix)
    else:
        context = joined(vocabulary.start, [prefix_marker], prefix, [suffix_marker], suffix, [middle_marker])
    end = [] if vocabulary.infill_end is None else [vocabulary.infill_end]
    return Sample.trained_from(joined(context, middle, end), len(context))


def chunks(text: str, vocabulary: Vocabulary, fim: Fim, max_length: int) -> Iterator[str]:
    """Yield stretches of whole lines that fill a sample, or half of one if other files are to fill the rest."""
    size = max(1, (max_length // 2 if fim.level == "repo" else max_length) - OVERHEAD - len(vocabulary.start))
    for block in blocks(text):
        (encoded,) = vocabulary.continuing.encode_batch([block], add_special_tokens=False)
        starts = np.array([start for start, _ in encoded.offsets])
        start = 0
        while (beyond := int(np.searchsorted(starts, start)) + size) < len(starts):
            limit = max(int(starts[beyond]), start + 1)
            end = block.rfind("\n", start, limit) + 1 or limit
            yield block[start:end]
            start = end
        if start < len(block):
            yield block[start:]


def choose_middle(text: str, fim: Fim, rng: random.Random) -> Parts:
    cuts: list[int] | range = range(len(text) + 1)
    if rng.random() < fim.line_rate:
        cuts = sorted({0, len(text), *(at + 1 for at, char in enumerate(text) if char == "\n")})
    start, end = sorted(rng.sample(cuts, 2))
    return Parts(text[:start], text[start:end], text[end:])


class Repository:
    """Puts a file's sample after the repository's name and as much of the files before it as fits."""

    def __init__(self, document: Document, vocabulary: Vocabulary, max_length: int) -> None:
        assert document.file is not None
        self.vocabulary, self.max_length = vocabulary, max_length
        family, ids = vocabulary.family, vocabulary.marker_ids
        self.file_marker = ids[family.file]
        name, self.path = vocabulary.pieces([document.file.repository + "\n", document.file.path + "\n"])
        self.heading = joined([ids[family.repository]], name) if family.repository else joined([])
        self.others: list[tuple[np.ndarray, np.ndarray]] = []  # The nearest first.
        for file in reversed(document.earlier_files):
            if sum(len(text) for _, text in self.others) >= max_length:
                break
            path, text = vocabulary.pieces([file.path + "\n", file.text[: max_length * CHARACTERS_PER_TOKEN]])
            self.others.append((path, text))

    def around(self, sample: Sample) -> Sample:
        head = len(self.vocabulary.start)
        marker, rest = sample.input_ids[head : head + 1], sample.input_ids[head + 1 :]
        in_prefix = self.vocabulary.family.path_in_prefix
        own = joined([self.file_marker], *((marker, self.path) if in_prefix else (self.path, marker)), rest)
        room = self.max_length - head - len(self.heading) - len(own)
        others: list[np.ndarray] = []
        for path, text in self.others:
            if room <= 1 + len(path):
                break
            # A file's start, with its imports and first definitions, says most about it.
            others.insert(0, joined([self.file_marker], path, text)[:room])
            room -= len(others[0])
        ids = joined(self.vocabulary.start, self.heading, *others, own)
        return Sample.trained_from(ids, len(ids) - sample.targets)
