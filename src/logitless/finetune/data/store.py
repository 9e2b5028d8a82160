"""Samples on disk, as Arrow streams that datasets can map. Nothing here holds more than one block of them."""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitless.finetune.data.samples import Sample
from logitless.ops.checks import IGNORE_INDEX

TOKENS = pa.list_(pa.int32())
# `lengths` are those of the samples packed into a row. Trainer's grouping by length reads `length`.
SCHEMA = pa.schema(
    {
        "input_ids": TOKENS,
        "labels": TOKENS,
        "lengths": TOKENS,
        "length": pa.int64(),
        "source": pa.string(),
        "document": pa.int64(),
    }
)
TOKENS_PER_BLOCK = 2**20


@dataclasses.dataclass(frozen=True)
class Stored:
    sample: Sample
    source: str
    document: int


@dataclasses.dataclass
class Totals:
    rows: int = 0
    samples: int = 0
    tokens: int = 0
    targets: int = 0
    checksum: int = 0  # Tells a resumed run whether it has the same data.


class Writer:
    def __init__(self, stream: pa.ipc.RecordBatchStreamWriter) -> None:
        self.stream, self.totals = stream, Totals()
        self.waiting: list[Sequence[Stored]] = []
        self.waiting_tokens = 0

    def add(self, row: Sequence[Stored]) -> None:
        self.waiting.append(row)
        self.waiting_tokens += sum(len(each.sample) for each in row)
        if self.waiting_tokens >= TOKENS_PER_BLOCK:
            self.flush()

    def flush(self) -> None:
        rows, self.waiting, self.waiting_tokens = self.waiting, [], 0
        if not rows:
            return
        lengths = [[len(each.sample) for each in row] for row in rows]
        offsets = np.cumsum([0, *map(sum, lengths)], dtype=np.int32)
        ids = np.concatenate([each.sample.input_ids for row in rows for each in row])
        labels = np.concatenate([each.sample.labels for row in rows for each in row])
        columns = [
            *(pa.ListArray.from_arrays(offsets, values) for values in (ids, labels)),
            lengths,
            np.diff(offsets).astype(np.int64),
            ["; ".join(each.source for each in row) for row in rows],
            [row[0].document for row in rows],
        ]
        self.write(pa.record_batch(columns, schema=SCHEMA))

    def write(self, block: pa.RecordBatch) -> None:
        if not len(block):
            return
        ids, labels = (block[name].flatten().to_numpy() for name in ("input_ids", "labels"))
        self.totals.rows += len(block)
        self.totals.samples += len(pc.list_flatten(block["lengths"]))
        self.totals.tokens += len(ids)
        self.totals.targets += int(np.count_nonzero(labels != IGNORE_INDEX))
        self.totals.checksum = zlib.crc32(labels, zlib.crc32(ids, self.totals.checksum))
        self.stream.write_batch(block)


@contextlib.contextmanager
def writing(file: Path) -> Iterator[Writer]:
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, SCHEMA) as stream:
        writer = Writer(stream)
        yield writer
        writer.flush()


def read_blocks(file: Path) -> Iterator[pa.RecordBatch]:
    """Read, not mapped: mapped pages would count as this process's memory."""
    with pa.OSFile(str(file)) as source, pa.ipc.open_stream(source) as stream:
        yield from stream


def read_samples(file: Path) -> Iterator[Stored]:
    return (each for block in read_blocks(file) for each in stored_in(block))


def stored_in(block: pa.RecordBatch) -> Iterator[Stored]:
    """Yield each sample of a block, those of a packed row one by one."""
    ids, labels = (block[name].flatten().to_numpy() for name in ("input_ids", "labels"))
    start = 0
    for row in block.select(["lengths", "source", "document"]).to_pylist():
        sources = row["source"].split("; ", len(row["lengths"]) - 1)
        for length, source in zip(row["lengths"], sources, strict=True):
            yield Stored(Sample(ids[start : start + length], labels[start : start + length]), source, row["document"])
            start += length
