"""Measure a model's loss and token accuracy on data that is read and encoded as for training, without logits."""

import dataclasses
import glob
import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

import logitless
from logitless.finetune.after.saved import Loading, Saved
from logitless.finetune.checks.embeddings import check_positions
from logitless.finetune.config import may_be_hub_data
from logitless.finetune.data.encoding import encode_all
from logitless.finetune.data.readers.sources import open_source
from logitless.finetune.data.samples import Sample
from logitless.finetune.errors import InputError, counted
from logitless.finetune.findings import Findings, Place
from logitless.finetune.tasks.sft import Collator


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`loss` and `accuracy` are means over all targets. The accuracy is the share that the model ranks first."""

    model: str
    data: str
    loss: float
    accuracy: float
    samples: int
    tokens: int
    targets: int
    findings: Findings
    pairs: int = 0
    chosen_wins: float | None = None  # The share of the pairs whose chosen answer has the lower mean loss.

    @property
    def perplexity(self) -> float:
        return float(torch.tensor(self.loss, dtype=torch.float64).exp())

    def lines(self) -> list[str]:
        sizes = f"{counted(self.samples, 'sample')}, {counted(self.tokens, 'token')}, {self.targets:,} of them targets"
        pairs = counted(self.pairs, "pair")
        return [
            *map(str, self.findings.listed()),
            f"Model: {self.model}",
            f"Data: {self.data}, {sizes}",
            *(f"  {note}" for note in self.findings.notes()),
            f"Loss {self.loss:.4f}  perplexity {self.perplexity:.2f}  token accuracy {self.accuracy:.2%}",
            *([f"The chosen answer has the lower loss in {self.chosen_wins:.2%} of {pairs}"] if self.pairs else []),
        ]

    def as_json(self) -> str:
        found = {"findings": [each.as_json() for each in self.findings.listed()], "notes": self.findings.notes()}
        return json.dumps({"ok": True, **vars(self), "perplexity": self.perplexity, **found}, indent=2)


def evaluate(loading: Loading, data: str, batch_tokens: int, assignments: Sequence[str] = ()) -> Evaluation:
    if batch_tokens < 1:
        raise InputError(f"--batch-tokens must be at least 1, not {batch_tokens}.")
    path = os.path.expanduser(data)
    if not (may_be_hub_data(data) or os.path.exists(path) or glob.glob(path, recursive=True)):
        raise InputError(f"the data {os.path.abspath(data)} does not exist.")
    saved, findings = Saved(loading, assignments, data), Findings()
    name, samples, pairs = read_samples(saved, findings)
    refuse_errors(findings)
    model = saved.load()
    check_fit(model, [*samples, *pairs.values()], Place(name), findings)
    refuse_errors(findings)
    logitless.patch(model, layers=False)
    scores = score(model, list(batches([*samples, *pairs.values()], batch_tokens)), saved.tokenizer.pad_token_id or 0)
    loss, correct = (sum(scores[sample][at] for sample in samples) for at in range(2))
    if not math.isfinite(total := sum(each[0] for each in scores.values())):
        raise InputError(f"the loss is {total}: the model has diverged, or overflows. Try --dtype float32.")
    tokens, targets = sum(map(len, samples)), sum(sample.targets for sample in samples)
    wins = sum(scores[one][0] / one.targets < scores[other][0] / other.targets for one, other in pairs.items())
    means, sizes = (loss / targets, correct / targets), (len(samples), tokens, targets)
    return Evaluation(
        saved.describe(), name, *means, *sizes, findings, len(pairs), wins / len(pairs) if pairs else None
    )


def read_samples(saved: Saved, findings: Findings) -> tuple[str, list[Sample], dict[Sample, Sample]]:
    """Return the data's name, its samples to learn from, and for each that is a pair's chosen one the rejected one.

    Of data with splits, they are those for evaluation.
    """
    config, vocabulary = saved.config, saved.vocabulary
    (source,) = open_source(config, config.sources[0].path, findings, is_eval=True)
    samples, pairs = [], {}
    for encoded in encode_all(source.documents(findings), config, vocabulary, findings):
        if encoded.has_markers and vocabulary.missing:
            raise InputError(
                f"{source.name} gives fill-in-the-middle samples, and the model has no marker such as "
                f"{vocabulary.missing[0]}. To evaluate source files as plain text, pass --set fim.rate=0."
            )
        if encoded.is_pair and encoded.samples:
            pairs[encoded.samples[0]] = encoded.samples[1]
        samples += encoded.samples[:1] if encoded.is_pair else encoded.samples
    if not any(sample.targets for sample in samples):
        findings.error("no-data", Place(source.name), "there are no target tokens here.", "Give rows with an answer.")
    return source.name, samples, pairs


def check_fit(model: Any, samples: list[Sample], place: Place, findings: Findings) -> None:
    rows = model.config.get_text_config().vocab_size
    if (largest := max(max(sample.input_ids.max(), sample.labels.max()) for sample in samples)) >= rows:
        message = f"a sample has the token {largest}, but the model has only {rows} rows."
        findings.error("id-out-of-range", place, message, "Tokenise the data with this model's tokenizer.")
    check_positions(model, max(map(len, samples)), place, findings)


def refuse_errors(findings: Findings) -> None:
    """A loss over only the rows that happened to be readable would pass for that of the whole data."""
    if errors := [finding for finding in findings.listed() if finding.severity == "error"]:
        first = errors[0]
        raise InputError(
            f"nothing was evaluated, because of {counted(len(errors), 'error')} in the data. "
            f"The first: {first.place}: {first.message} {first.fix}"
        )


def batches(samples: list[Sample], tokens: int) -> Iterator[list[Sample]]:
    """Group samples of like length, the longest first, so that little is padding and a lack of memory shows at once."""
    ordered, start = sorted(samples, key=len, reverse=True), 0
    while start < len(ordered):
        size = max(1, tokens // len(ordered[start]))
        yield ordered[start : start + size]
        start += size


@torch.no_grad()
def score(model: Any, groups: list[list[Sample]], pad_id: int) -> dict[Sample, tuple[float, int]]:
    """Return for each sample the sum of its targets' losses, and the number of them that the model ranks first."""
    console, results = Console(stderr=True), dict[Sample, tuple[float, int]]()
    for group in track(groups, "Evaluating", console=console, transient=True, disable=not console.is_terminal):
        rows = [{"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()} for sample in group]
        batch = {name: tensor.to(model.device) for name, tensor in Collator(pad_id)(rows).items()}
        scores = logitless.token_scores(model, **batch, outputs=("is_top1",), use_cache=False)
        assert scores.log_probs is not None and scores.is_top1 is not None and scores.mask is not None
        losses = -scores.log_probs.where(scores.mask, 0.0).cpu().double().sum(1)
        correct = scores.is_top1.logical_and(scores.mask).sum(1)
        results.update(zip(group, zip(losses.tolist(), correct.tolist(), strict=True), strict=True))
    return results
