"""Build the training and evaluation sets once, for `check` and `train` alike. Memory holds no sample for long."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers
import transformers

from logitless.finetune.config import Config
from logitless.finetune.data.cache import cached, make_private
from logitless.finetune.data.encoding import encode_all
from logitless.finetune.data.formats.encoder import Encoded
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.data.held_out import Index, Split, hold_out_of_each
from logitless.finetune.data.mixing import Portion, describe_mix
from logitless.finetune.data.packing import pack
from logitless.finetune.data.readers.sources import Source, Sources, open_sources
from logitless.finetune.data.store import Stored, Totals, Writer, read_blocks, read_samples, stored_in, writing
from logitless.finetune.data.usage import Usage, Uses
from logitless.finetune.errors import counted, printable
from logitless.finetune.findings import Finding, Findings, Place
from logitless.finetune.settings import Settings

SPLITS = ("train", "eval")
# The cache's key has every setting but these, which change no sample or enter the key by what they name.
NOT_IN_KEY = (
    *("model", "tokenizer", "data", "eval_data", "hub", "folder", "chat_template", "cache_dir", "trust_remote_code"),
    *("dtype", "patch", "guard", "engine", "sequence_parallel", "completions", "lora", "training", "precision"),
    *("repair_tokens", "unpad", "graphs", "memory", "quantize", "dpo", "base", "revision", "attn_implementation"),
)


@dataclasses.dataclass(frozen=True)
class Data:
    folder: Path
    totals: dict[str, Totals]
    uses: Uses
    longest: int
    has_markers: bool
    findings: list[Finding]
    notes: list[str]
    examples: dict[str, Stored]  # The first sample of each kind.
    stop_tokens: list[int]  # Those with which the samples end a turn or a text.
    portions: list[Portion]  # Of the training rows, in their order.
    has_pairs: bool  # Then each row is a chosen and a rejected sample.

    def dataset(self, split: str) -> Any:
        """Map a split into memory, or return None if it is empty."""
        from datasets import Dataset

        return Dataset.from_file(str(self.folder / f"{split}.arrow")) if self.totals[split].rows else None

    def samples(self, split: str) -> Iterator[Stored]:
        return read_samples(self.folder / f"{split}.arrow")

    def first_samples(self, split: str, count: int) -> list[Stored]:
        return list(itertools.islice(self.samples(split), count))

    def lines(self) -> list[str]:
        train, held_out = (summarise(self.totals[split], self.has_pairs) for split in SPLITS)
        return [f"Training data: {train}", *describe_mix(self.portions), f"Evaluation data: {held_out}"]


def summarise(totals: Totals, has_pairs: bool) -> str:
    packed = f" packed into {counted(totals.rows, 'row')}" if totals.rows < totals.samples else ""
    tokens = f"{counted(totals.tokens, 'token')}, {totals.targets:,} of them targets"
    size = counted(totals.rows, "pair") if has_pairs else f"{counted(totals.samples, 'sample')}{packed}"
    return f"{size}, {tokens}" if totals.samples else "none"


def build_data(config: Config, vocabulary: Vocabulary) -> Data:
    skipped = Findings()  # Not cached, since files that are not read do not enter the key.
    sources = open_sources(config, skipped)
    if config.cache_dir is None:
        make_private(config.cache_folder)  # Earlier releases left its entries open to other users.
    fingerprints = [[source.fingerprint() for source in each] for each in (sources.trained, sources.evaluated)]
    key = [*fingerprints, sources.needs_holding_out, *cache_key(config, vocabulary)]
    folder, was_cached = cached(config.cache_folder, key, Builder(config, vocabulary, sources).build)
    saved = json.loads((folder / "summary.json").read_text())
    places = [Place(*place) for place in saved["places"]]
    return Data(
        folder,
        {split: Totals(**totals) for split, totals in saved["totals"].items()},
        {role: {token: places[at] for token, at in uses} for role, uses in saved["uses"].items()},
        saved["longest"],
        saved["has_markers"],
        [*(Finding.from_json(finding) for finding in saved["findings"]), *skipped.listed()],
        [*skipped.notes(), *saved["notes"], f"Samples {'read from' if was_cached else 'cached in'} {folder}"],
        dict(zip(saved["kinds"], read_samples(folder / "examples.arrow"), strict=True)),
        saved["stop_tokens"],
        [Portion(entry.path, entry.weight, *size) for entry, size in zip(config.sources, saved["sizes"], strict=True)],
        config.task == "dpo",
    )


def cache_key(config: Config, vocabulary: Vocabulary) -> list[object]:
    """List all but the data and the code on which the samples and their findings depend."""
    tokenizer, name = vocabulary.tokenizer, vocabulary.tokenizer.name_or_path
    return [
        *(getattr(config, field.name) for field in dataclasses.fields(Settings) if field.name not in NOT_IN_KEY),
        config.data_seed,
        *(vocabulary.with_controls.to_str(), vocabulary.start, tokenizer.special_tokens_map, tokenizer.chat_template),
        os.path.realpath(name) if os.path.exists(name) else name,
        *(tokenizers.__version__, transformers.__version__),
    ]


class Builder:
    def __init__(self, config: Config, vocabulary: Vocabulary, sources: Sources) -> None:
        self.config, self.vocabulary, self.sources = config, vocabulary, sources
        self.findings, self.usage = Findings(), Usage()
        self.has_markers = False
        self.examples: dict[str, Stored] = {}
        self.stop_tokens: set[int] = set()
        self.document_count = 0
        self.unit = "prompt" if config.task == "dpo" else "sample"  # What is compared between the splits.
        self.sizes: list[tuple[int, int]] = []  # The rows and the targets of each source that are trained on.

    def build(self, folder: Path) -> None:
        trained, evaluated, needs_holding_out = self.sources
        files, whole = [folder / f"whole-{at}.arrow" for at in range(len(trained))], folder / "whole.arrow"
        indices = [self.encode(source, file) for source, file in zip(trained, files, strict=True)]
        splits, digests = hold_out_of_each(indices, needs_holding_out, self.config.eval_fraction, self.config.data_seed)
        with writing(folder / "train.arrow") as train, writing(folder / "eval.arrow") as held:
            for file, split in zip(files, splits, strict=True):
                self.split(file, split, train, held)
                file.unlink()
            for source in evaluated:
                self.check_overlap(digests, source, self.encode(source, whole), whole)
                self.copy(whole, held)
                whole.unlink()
        with writing(folder / "examples.arrow") as writer:
            for example in self.examples.values():
                writer.add([example])
        (folder / "summary.json").write_text(json.dumps(self.summary([train, held])))

    def encode(self, source: Source, file: Path) -> Index:
        index = Index()
        with writing(file) as writer:
            for encoded in encode_all(source.documents(self.findings), self.config, self.vocabulary, self.findings):
                self.store(encoded, index, writer)
        self.document_count += index.document_count
        if not index.document_count:
            message = "there are no target tokens here, so there is nothing to learn from."
            self.findings.error("no-data", Place(source.name), message, "See the other findings and the notes.")
        return index

    def store(self, encoded: Encoded, index: Index, writer: Writer) -> None:
        """Write a document's samples, each as a row of its own, but the two of a pair as one."""
        stored = []
        for sample, place, kind in zip(encoded.samples, encoded.places, encoded.kinds, strict=True):
            stored.append(Stored(sample, printable(str(place)), self.document_count + index.document_count))
            self.usage.add(sample, place)
            self.examples.setdefault(kind, stored[-1])
        if encoded.is_pair and stored:
            writer.add(stored)
            index.add_pair(encoded.samples)
        else:
            for each in stored:
                writer.add([each])
            index.add(encoded.samples, is_chat=any("chat" in kind for kind in encoded.kinds))
        self.has_markers |= encoded.has_markers
        self.stop_tokens |= encoded.stops

    def split(self, file: Path, split: Split, train: Writer, held: Writer) -> None:
        start, before = 0, dataclasses.replace(train.totals)
        for block in read_blocks(file):
            self.write(block.filter(split.train[start : start + len(block)]), train)
            self.write(block.filter(split.eval[start : start + len(block)]), held)
            start += len(block)
        train.flush()
        held.flush()
        self.sizes.append((train.totals.rows - before.rows, train.totals.targets - before.targets))
        if len(copies := np.flatnonzero(~(split.train | split.eval))):
            what = "left out of the held-out share, as the training data has a copy"
            self.findings.note(what, self.unit, source_at(file, copies[0]), len(copies))

    def check_overlap(self, trained: np.ndarray, source: Source, held: Index, file: Path) -> None:
        if len(copies := np.flatnonzero(np.isin(held.digests, trained))):
            message = (
                f"{len(copies):,} of the {counted(len(held.digests), f'evaluation {self.unit}')} are in the training "
                f"data too (first: {source_at(file, copies[0])}), so the evaluation loss rewards learning them by "
                "heart."
            )
            fix = "Remove them from one of the two, or set eval_fraction in place of eval_data."
            self.findings.warn("eval-overlap", Place(source.name), message, fix)

    def copy(self, file: Path, writer: Writer) -> None:
        for block in read_blocks(file):
            self.write(block, writer)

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
            "kinds": list(self.examples),
            "sizes": self.sizes,
            "stop_tokens": sorted(map(int, self.stop_tokens)),
            "findings": [finding.as_json() for finding in self.findings.listed()],
            "notes": self.findings.notes(),
        }


def source_at(file: Path, number: int) -> str:
    """Return the source of the first sample in the row of this number."""
    rows = (block.slice(at, 1) for block in read_blocks(file) for at in range(len(block)))
    return next(stored_in(next(itertools.islice(rows, int(number), None)))).source
