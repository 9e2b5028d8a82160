"""Build the training and evaluation sets, memory-mapped so that they may exceed RAM, and pad their batches."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from logitless.finetune.config import Config
from logitless.finetune.documents import Document, read_documents
from logitless.finetune.errors import InputError, counted
from logitless.finetune.formats import encode
from logitless.finetune.samples import IGNORE
from logitless.finetune.tally import Tally

SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "length": pa.int64(),
        "targets": pa.int64(),
        "document": pa.int64(),
    }
)
SAMPLES_PER_WRITE = 1000
DEFAULT_EVAL_FRACTION = 0.05
DEFAULT_EVAL_LIMIT = 500
# With fewer documents than this, one of them is too large a share to hold out whole.
FEWEST_DOCUMENTS_TO_SPLIT = 20


@dataclasses.dataclass(frozen=True)
class Data:
    train: Dataset
    eval: Dataset | None
    largest_id: int
    longest: int
    notes: list[str]

    def lines(self) -> list[str]:
        held_out = "none" if self.eval is None else summarise(self.eval)
        return [f"Training data: {summarise(self.train)}", f"Evaluation data: {held_out}", *self.notes]


def build_data(config: Config, tokenizer: Any, *, output_dir: Path, scratch: Path, seed: int) -> Data:
    """The sets are backed by files in `scratch`, which has to outlive them."""
    tally = Tally()
    paths = [config.locate(path) for path in (config.data, config.eval_data) if path is not None]
    leave_out = frozenset(path.resolve() for path in (config.file, output_dir, *paths[1:]))
    sets = []
    for number, path in enumerate(paths):
        file = scratch / f"{number}.arrow"
        if not write_samples(read_documents(path, tally, leave_out), tokenizer, config.max_length, tally, file):
            raise InputError("\n  ".join([f"{path} has no target tokens, so nothing to learn from.", *tally.lines()]))
        sets.append(Dataset.from_file(str(file)))
    train, held_out = sets if len(sets) == 2 else hold_out(sets[0], config.eval_fraction, seed)
    return Data(
        train,
        held_out,
        largest_id=max(pc.max(pc.list_flatten(samples.data["input_ids"])).as_py() for samples in sets),
        longest=max(int(column(samples, "length").max()) for samples in sets),
        notes=[f"  {line}" for line in tally.lines()],
    )


def write_samples(documents: Iterable[Document], tokenizer: Any, max_length: int, tally: Tally, file: Path) -> int:
    rows: list[dict[str, Any]] = []
    written = 0
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, SCHEMA) as writer:
        for number, document in enumerate(documents):
            samples = encode(document, tokenizer, max_length, tally)
            if not samples:
                unit = "file" if document.is_file else "row"
                tally.note("skipped for having no text, completion or assistant's turn", unit, document.where)
            rows += [
                {**vars(each), "length": len(each), "targets": each.targets, "document": number} for each in samples
            ]
            written += len(samples)
            if len(rows) >= SAMPLES_PER_WRITE:
                writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
                rows = []
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
    return written


def hold_out(samples: Dataset, fraction: float | None, seed: int) -> tuple[Dataset, Dataset | None]:
    """Hold out whole documents, since the rest of a file gives away much of a window cut from it."""
    if fraction == 0 or (fraction is None and len(samples) == 1):
        return samples, None
    if len(samples) == 1:
        raise InputError(f"eval_fraction is {fraction}, but the data has only one sample. Add data, or set it to 0.")
    groups = column(samples, "document")
    if len(np.unique(groups)) < FEWEST_DOCUMENTS_TO_SPLIT:
        groups = np.arange(len(samples))
    names = np.unique(groups)
    wanted = min(DEFAULT_EVAL_FRACTION * len(names), DEFAULT_EVAL_LIMIT) if fraction is None else fraction * len(names)
    count = min(max(round(wanted), 1), len(names) - 1)
    is_held = np.isin(groups, np.random.default_rng(seed).permutation(names)[:count])
    train, held_out = (samples.select(np.flatnonzero(mask), keep_in_memory=True) for mask in (~is_held, is_held))
    return train, held_out


def column(samples: Dataset, name: str) -> np.ndarray:
    return samples.select_columns([name]).with_format("arrow")[:][name].to_numpy()


def summarise(samples: Dataset) -> str:
    tokens, targets = (int(column(samples, name).sum()) for name in ("length", "targets"))
    return f"{counted(len(samples), 'sample')}, {counted(tokens, 'token')}, {targets:,} of them targets"


def pad_batch(rows: list[dict[str, Any]], pad_id: int) -> dict[str, torch.Tensor]:
    """transformers' collators need a pad token, and giving the tokenizer one would change the saved tokenizer."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence([torch.tensor(row["labels"]) for row in rows], batch_first=True, padding_value=IGNORE),
    }
