"""The same checks, for samples that someone has tokenised for a trainer of their own."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from logitless.finetune.checks.embeddings import EmbeddingCheck, check_positions
from logitless.finetune.checks.report import PREVIEWS, CheckReport, Preview
from logitless.finetune.checks.tables import empty_model, live_embeddings, stored_embeddings
from logitless.finetune.checks.zero_faults import check_deepspeed
from logitless.finetune.data.formats.tokens import MASKS, check_ending, tokens_sample
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.data.samples import Sample
from logitless.finetune.data.usage import Usage
from logitless.finetune.errors import RowError, brief
from logitless.finetune.findings import Findings, Place
from logitless.finetune.model.pretrained import Pretrained
from logitless.finetune.parallel.engines import read_deepspeed_file

REMEDY = (
    "After resize_token_embeddings, give the row a value of its own and of ordinary size. "
    "Under LoRA, list its id in trainable_token_indices."
)
COLUMNS = ("input_ids", "labels", *MASKS)


def check_samples(
    samples: Iterable[Mapping[str, Any]],
    tokenizer: Any,
    model: Any,
    *,
    max_length: int | None = None,
    args: Any = None,
    name: str = "samples",
) -> CheckReport:
    """Find what would ruin training on `samples`, which are read once and not kept.

    Each has `input_ids`, and may have `labels`, `attention_mask` and TRL's masks, as lists, arrays or tensors. A batch
    counts as its rows, so a DataLoader will do, and shows what its collator does. `model` is the model as it will
    train, adapters included, or a hub name or folder, of which only the embeddings are read. `max_length` is where your
    trainer cuts from the right. `args` are its TrainingArguments, for their DeepSpeed config. A finding's line is an
    index.
    """
    if max_length is not None and (type(max_length) is not int or max_length < 2):
        raise ValueError(f"max_length must be a whole number from 2 on, not {max_length!r}.")
    if isinstance(model, str | os.PathLike):
        source = Pretrained(os.fspath(model), f"cannot load the model {os.fspath(model)!r}")
        model = empty_model(source)
        embeddings = stored_embeddings(model, source)
    elif hasattr(model, "get_input_embeddings"):
        embeddings = live_embeddings(model)
    else:
        raise TypeError(f"model must be a transformers or peft model, a hub name or a folder, not {brief(model)}.")
    reader = Reader(Vocabulary(tokenizer), max_length)
    for index, row in enumerate(row for batch in samples for row in rows_of(batch)):
        reader.read(row, Place(name, index, "index"))
    findings, vocabulary = reader.findings, reader.vocabulary
    if not reader.totals["targets"]:
        findings.error("no-data", Place(name), "there are no target tokens.", "See the other findings.")
    EmbeddingCheck(embeddings, model, reader.usage.first, vocabulary, findings, REMEDY).run()
    check_positions(model, reader.usage.longest, Place(name), findings)
    if settings := getattr(args, "deepspeed", None):
        place = Place("the DeepSpeed config" if isinstance(settings, dict) else str(settings))
        settings = settings if isinstance(settings, dict) else read_deepspeed_file(Path(settings))
        check_deepspeed(settings, vars(args), None, lambda _: place, findings)
    summary = ", ".join(f"{count:,} {what}" for what, count in reader.totals.items())
    markers = list(vocabulary.family.triple)
    return CheckReport(findings.listed(), [f"Checked {summary}"], reader.previews, {"train": reader.totals}, markers)


def rows_of(batch: Any) -> list[dict[str, Any]]:
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        found = list(batch) if isinstance(batch, Mapping) else batch
        raise TypeError(f"each sample must be a mapping with 'input_ids', but one has {brief(found)}.")
    given = {key: batch[key] for key in COLUMNS if batch.get(key) is not None}
    row = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in given.items()}
    ids = row.get("input_ids")
    if isinstance(ids, list) and ids and isinstance(ids[0], list):
        return [dict(zip(row, values, strict=True)) for values in zip(*row.values(), strict=True)]
    return [row]


class Reader:
    def __init__(self, vocabulary: Vocabulary, max_length: int | None) -> None:
        self.vocabulary, self.max_length = vocabulary, max_length
        self.findings, self.usage = Findings(), Usage()
        self.previews: list[Preview] = []
        self.totals = {"samples": 0, "tokens": 0, "targets": 0}

    def read(self, row: dict[str, Any], place: Place) -> None:
        try:
            sample = tokens_sample(row, place, self.vocabulary, self.findings)
        except RowError as error:
            self.findings.error("broken-row", place, str(error), "Correct the sample, or remove it.")
            return
        if sample is None:
            return
        check_ending(sample, place, self.vocabulary, self.findings)
        if not sample.targets:
            self.findings.warn("no-target", place, "every label is -100.", "Unmask its answer, or remove it.")
        sample = self.cut(sample, place)
        self.usage.add(sample, place)
        for key, count in (("samples", 1), ("tokens", len(sample)), ("targets", sample.targets)):
            self.totals[key] += count
        if len(self.previews) < PREVIEWS:
            self.previews.append(Preview.of(sample, str(place), self.vocabulary.tokenizer))

    def cut(self, sample: Sample, place: Place) -> Sample:
        kept = sample.take(slice(self.max_length))
        if lost := sample.targets - kept.targets:
            self.findings.warn(
                "cut-from-the-right",
                place,
                f"truncating its {len(sample):,} tokens to {self.max_length:,} loses {lost:,} of its "
                f"{sample.targets:,} targets, the end token among them.",
                "Raise max_length, or cut the context and keep the middle or the answer.",
                lost_tokens=len(sample) - len(kept),
            )
        return kept
