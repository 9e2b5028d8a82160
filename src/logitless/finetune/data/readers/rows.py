"""Read a file of rows with the reader that its name calls for."""

from collections.abc import Iterator
from pathlib import Path

from logitless.finetune.data.documents import Document, Schema
from logitless.finetune.data.readers.arrow import read_arrow, read_parquet
from logitless.finetune.data.readers.json_rows import read_json
from logitless.finetune.data.readers.tables import read_csv
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings
from logitless.finetune.text_files import suffix_of

CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".arrow", ".feather")
PARQUET_SUFFIXES = (".parquet", ".pq")
# These hold nothing but rows, whereas a .json or .csv file may be a project's settings or results.
SHARD_SUFFIXES = (".jsonl", ".ndjson", *PARQUET_SUFFIXES, *ARROW_SUFFIXES)
ROW_SUFFIXES = (*SHARD_SUFFIXES, *CSV_SUFFIXES, ".json")
UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".7z", ".rar", ".pkl", ".pickle", ".sqlite", ".lz4")
CONVERT = "Unpack it, or save its rows as JSON Lines, CSV or Parquet."


def read_rows(path: Path, schema: Schema, findings: Findings) -> Iterator[Document]:
    suffix = suffix_of(path)
    if suffix in UNREAD_SUFFIXES:
        raise InputError(f"{path}: a {suffix} file cannot be read. {CONVERT}")
    if suffix in CSV_SUFFIXES:
        return read_csv(path, schema, findings)
    if suffix in ARROW_SUFFIXES:
        return read_arrow(path)
    return read_parquet(path) if suffix in PARQUET_SUFFIXES else read_json(path)
