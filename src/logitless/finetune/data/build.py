"""Build the training and evaluation sets once, for `check` and `train` alike. Memory does not grow with the data."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers
import transformers

from logitless.finetune.config import Config
from logitless.finetune.data.cache import cached
from logitless.finetune.data.encoding import encode_all
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.data.packing import pack
from logitless.finetune.data.readers.sources import Files, Source, open_sources
from logitless.finetune.data.store import Stored, Totals, Writer, read_blocks, stored_in, writing
from logitless.finetune.data.usage import Usage, Uses
from logitless.finetune.errors import InputError, counted, printable
from logitless.finetune.findings import Finding, Findings, Place

SPLITS = ("train", "eval")
DEFAULT_EVAL_FRACTION = 0.05
DEFAULT_EVAL_LIMIT = 500
# With fewer documents than this, one of them is too large a share to hold out whole.
FEWEST_DOCUMENTS_TO_SPLIT = 20
SETTINGS = ("max_length", "eval_fraction", "fim", "renames", "loss_on", "special_tokens", "packing", "data_seed")


@dataclasses.dataclass(frozen=True)
class Data:
    folder: Path
    totals: dict[str, Totals]
    uses: Uses
    longest: int
    has_markers: bool
    findings: list[Finding]
    notes: list[str]

    def dataset(self, split: str) -> Any:
        """Memory-mapped, or None if the split is empty."""
        from datasets import Dataset

        return Dataset.from_file(str(self.folder / f"{split}.arrow")) if self.totals[split].rows else None

    def first_samples(self, split: str, count: int) -> list[Stored]:
        blocks = read_blocks(self.folder / f"{split}.arrow")
        return list(itertools.islice((each for block in blocks for each in stored_in(block)), count))

    def lines(self) -> list[str]:
        train, held_out = (summarise(self.totals[split]) for split in SPLITS)
        return [f"Training data: {train}", f"Evaluation data: {held_out}"]


def summarise(totals: Totals) -> str:
    packed = f" packed into {counted(totals.rows, 'row')}" if totals.rows < totals.samples else ""
    tokens = f"{counted(totals.tokens, 'token')}, {totals.targets:,} of them targets"
    return f"{counted(totals.samples, 'sample')}{packed}, {tokens}" if totals.samples else "none"


def build_data(config: Config, vocabulary: Vocabulary) -> Data:
    sources, tokenizer = open_sources(config), vocabulary.tokenizer
    inputs = [
        *(source.fingerprint() for source in sources),
        *(getattr(config, name) for name in SETTINGS),
        *(vocabulary.with_controls.to_str(), vocabulary.start, tokenizer.special_tokens_map, tokenizer.chat_template),
        *(tokenizer.name_or_path, tokenizers.__version__, transformers.__version__),
    ]
    folder, was_cached = cached(config.cache_folder, inputs, Builder(config, vocabulary, sources).build)
    saved = json.loads((folder / "summary.json").read_text())
    places = [Place(*place) for place in saved["places"]]
    skipped = [note for source in sources if isinstance(source, Files) for note in source.skipped.notes()]
    return Data(
        folder,
        {split: Totals(**totals) for split, totals in saved["totals"].items()},
        {role: {token: places[at] for token, at in uses} for role, uses in saved["uses"].items()},
        saved["longest"],
        saved["has_markers"],
        [Finding.from_json(finding) for finding in saved["findings"]],
        [*skipped, *saved["notes"], f"Samples {'read from' if was_cached else 'cached in'} {folder}"],
    )


class Builder:
    def __init__(self, config: Config, vocabulary: Vocabulary, sources: list[Source]) -> None:
        self.config, self.vocabulary, self.sources = config, vocabulary, sources
        self.findings, self.usage = Findings(), Usage()
        self.has_markers = False

    def build(self, folder: Path) -> None:
        whole = folder / "whole.arrow"
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(writing(folder / f"{split}.arrow")) for split in SPLITS]
            for source, writer in zip(self.sources, writers, strict=False):
                documents, samples = self.encode(source, whole)
                if len(self.sources) == 2:
                    for block in read_blocks(whole):
                        self.write(block, writer)
                    continue
                for block, is_held in self.held_out(whole, documents, samples):
                    self.write(block.filter(~is_held), writers[0])
                    self.write(block.filter(is_held), writers[1])
        whole.unlink()
        (folder / "summary.json").write_text(json.dumps(self.summary(writers)))

    def encode(self, source: Source, file: Path) -> tuple[int, int]:
        """Returns how many documents gave samples, and how many samples they gave."""
        documents = 0
        with writing(file) as writer:
            for encoded in encode_all(source.documents(self.findings), self.config, self.vocabulary, self.findings):
                for sample, place in zip(encoded.samples, encoded.places, strict=True):
                    self.usage.add(sample, place)
                    writer.add([Stored(sample, printable(str(place)), documents)])
                documents += bool(encoded.samples)
                self.has_markers |= encoded.has_markers
        if not documents:
            message = "there are no target tokens here, so there is nothing to learn from."
            self.findings.error("no-data", Place(source.name), message, "See the other findings and the notes.")
        return documents, writer.totals.samples

    def held_out(self, file: Path, documents: int, samples: int) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Hold out whole documents, since the rest of a file gives away much of a window cut from it."""
        by_document = documents >= FEWEST_DOCUMENTS_TO_SPLIT
        total = documents if by_document else samples
        count = eval_count(total, self.config.eval_fraction)
        held = np.random.default_rng(self.config.data_seed).choice(total, count, replace=False)
        start = 0
        for block in read_blocks(file):
            groups = block["document"].to_numpy() if by_document else np.arange(start, start + len(block))
            start += len(block)
            yield block, np.isin(groups, held)

    def write(self, block: pa.RecordBatch, writer: Writer) -> None:
        if not self.config.packing:
            writer.write(block)
            return
        for row in pack(stored_in(block), self.config.max_length):
            writer.add(row)

    def summary(self, writers: list[Writer]) -> dict[str, Any]:
        first = self.usage.first
        places = dict.fromkeys(place for uses in first.values() for place in uses.values())
        numbers = {place: number for number, place in enumerate(places)}
        return {
            "totals": {split: vars(writer.totals) for split, writer in zip(SPLITS, writers, strict=True)},
            "places": [(place.file, place.line, place.unit) for place in places],
            "uses": {role: [(token, numbers[place]) for token, place in uses.items()] for role, uses in first.items()},
            "longest": self.usage.longest,
            "has_markers": self.has_markers,
            "findings": [finding.as_json() for finding in self.findings.listed()],
            "notes": self.findings.notes(),
        }


def eval_count(total: int, fraction: float | None) -> int:
    if fraction and total == 1:
        raise InputError(f"eval_fraction is {fraction}, but the data has only one sample. Add data, or set it to 0.")
    if fraction == 0 or total < 2:
        return 0
    wanted = min(DEFAULT_EVAL_FRACTION * total, DEFAULT_EVAL_LIMIT) if fraction is None else fraction * total
    return min(max(round(wanted), 1), total - 1)
