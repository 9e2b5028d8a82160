"""Put names to a bad step: its samples, its parameters and the checkpoint to go back to."""

import bisect
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from logitless.compat.modules import without_wrappers
from logitless.finetune.errors import brief, printable
from logitless.finetune.guard.batches import Suspect, most_suspect
from logitless.finetune.guard.gradients import Gradients

MOST_NAMED = 5
KEY_LENGTH = 2
PAIR_NUMBER = "pair_number"  # The column by which a data set of preference pairs is known.
SEARCH_SECONDS = 60


class GuardError(RuntimeError):
    """Raised on every rank, before the update of `step`."""

    def __init__(self, message: str, step: int = 0, samples: Any = (), parameters: Any = ()) -> None:
        super().__init__(message)
        self.step: int = step
        self.samples: list[str] = list(samples)
        self.parameters: list[str] = list(parameters)


def incident(
    reason: str,
    step: int,
    gradients: Gradients,
    suspects: list[Suspect],
    dataset: Any,
    tokenizer: Any,
    checkpoint: str | None,
) -> GuardError:
    everyone = from_all_ranks(suspects)
    blamed = most_suspect(everyone)
    named = blamed[:MOST_NAMED]
    samples = [describe(each, name, tokenizer) for each, name in zip(named, find(named, dataset), strict=True)]
    parameters = worst_parameters(gradients)
    lines = [
        f"The guard stopped training at step {step}, before its update: {reason}.",
        *listing(f"Samples at fault, {len(blamed)} of the step's {len(everyone)}:", samples, len(blamed)),
        *listing("Parameters at fault:", [f"{name}: {what}" for name, what in parameters], len(parameters)),
        f"The last good checkpoint is {checkpoint}." if checkpoint else "No checkpoint had been saved.",
    ]
    return GuardError(printable("\n".join(lines)), step, samples, [name for name, _ in parameters])


def listing(heading: str, items: list[str], total: int) -> list[str]:
    more = [f"  and {total - MOST_NAMED:,} more"] if total > MOST_NAMED else []
    return [heading, *(f"  {item}" for item in items[:MOST_NAMED]), *more] if items else []


def from_all_ranks(suspects: list[Suspect]) -> list[Suspect]:
    if not (dist.is_available() and dist.is_initialized()):
        return suspects
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, suspects)
    return [each for ranks in gathered for each in ranks]


def worst_parameters(gradients: Gradients) -> list[tuple[str, str]]:
    """List those that are not finite, or else those that make up nine tenths of the squared norm."""
    names = [without_wrappers(name) for name in gradients.names]
    if spoilt := (~gradients.squares.isfinite()).nonzero().flatten().tolist():
        return [(names[index], "its gradient is not finite") for index in spoilt]
    squares, order = torch.sort(gradients.squares, descending=True)
    count = int((squares.cumsum(0) < 0.9 * squares.sum()).sum()) + 1
    return [(names[index], f"gradient norm {gradients.squares[index].sqrt():.3g}") for index in order[:count].tolist()]


def describe(suspect: Suspect, name: str | None, tokenizer: Any) -> str:
    def spelt(ids: list[int]) -> str:
        return brief(tokenizer.decode(ids) if hasattr(tokenizer, "decode") else ids)

    name = name or f"the sample that begins {spelt(suspect.ids[:16])}"
    if (at := suspect.position) is None:
        return name
    cause = ", whose embedding is near zero" if suspect.has_zero_row else ""
    return f"{name}: worst at position {at}, the token {spelt(suspect.ids[at : at + 1])}{cause}"


def find(suspects: list[Suspect], dataset: Any) -> list[str | None]:
    """A batch does not say where it came from, so its rows are looked up by their tokens. The longest match wins."""
    best: list[tuple[int, str | None]] = [(0, None)] * len(suspects)
    starts = {tuple(each.ids[:KEY_LENGTH]) for each in suspects}
    deadline = time.monotonic() + SEARCH_SECONDS
    for index, row in enumerate(itertools.takewhile(lambda _: time.monotonic() < deadline, rows_of(dataset))):
        if tuple(int(token) for token in row["input_ids"][:KEY_LENGTH]) not in starts:
            continue
        for part, (number, each) in itertools.product(batch_rows(row), enumerate(suspects)):
            # The batch's row may be padded, or be the first shard of a longer sample.
            ids = part["input_ids"]
            shared = min(len(ids), len(each.ids))
            if shared > best[number][0] and ids[:shared] == each.ids[:shared]:
                best[number] = shared, source_of(part, each.position) or f"sample {index} of the training set"
    return [name for _, name in best]


def batch_rows(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return what a stored row becomes in a batch: itself, or the two sides of a pair that `logitless train` stored."""
    ids = row["input_ids"].tolist() if hasattr(row["input_ids"], "tolist") else list(row["input_ids"])
    if PAIR_NUMBER not in row:
        return [{**row, "input_ids": ids}]
    end, source = row["lengths"][0], row["source"][: len(row["source"]) // 2 - 1]  # It is there twice.
    return [
        {"input_ids": part, "source": f"{source} ({role})"}
        for role, part in (("chosen", ids[:end]), ("rejected", ids[end:]))
    ]


def source_of(row: Mapping[str, Any], position: int | None) -> str | None:
    """A row that `logitless train` has packed lists the sources and the lengths of its samples."""
    source, lengths = row.get("source"), row.get("lengths", ())
    if not isinstance(source, str):
        return None
    sources = source.split("; ")
    if position is None or not hasattr(lengths, "__len__") or not 1 < len(sources) == len(lengths):
        return source
    starts = [0, *itertools.accumulate(lengths[:-1])]
    number = bisect.bisect_right(starts, position) - 1
    return f"{sources[number]} (packed from position {starts[number]})"


def rows_of(dataset: Any) -> Iterator[Mapping[str, Any]]:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return iter(())  # A stream cannot be read again.
    if "input_ids" in getattr(dataset, "column_names", ()):
        wanted = [name for name in ("input_ids", "source", "lengths", PAIR_NUMBER) if name in dataset.column_names]
        return iter(dataset.select_columns(wanted).with_format("numpy"))
    rows = (dataset[index] for index in range(len(dataset)))
    return itertools.takewhile(lambda row: isinstance(row, Mapping) and "input_ids" in row, rows)
