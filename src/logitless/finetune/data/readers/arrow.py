"""Read Parquet and Arrow rows as the values that they were made from."""

import datetime
import decimal
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from logitless.finetune.data.documents import Document
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Place
from logitless.finetune.text_files import open_bytes

ROWS_PER_READ = 256
ARROW_FILE_MAGIC = b"ARROW1"  # Feather has it. The streams that datasets writes do not.


def read_parquet(path: Path) -> Iterator[Document]:
    try:
        with open_bytes(path) as raw, pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            yield from read_batches(file.iter_batches(ROWS_PER_READ, use_threads=False), str(path))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def read_arrow(path: Path) -> Iterator[Document]:
    try:
        with open_bytes(path) as raw:
            is_stream = raw.read(len(ARROW_FILE_MAGIC)) != ARROW_FILE_MAGIC
            raw.seek(0)
            reader = pa.ipc.open_stream(raw) if is_stream else pa.ipc.open_file(raw)
            batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            yield from read_batches(batches, str(path))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Arrow: {error}") from error


def read_batches(batches: Iterable[pa.RecordBatch | pa.Table], name: str) -> Iterator[Document]:
    number = 0
    for batch in batches:
        types = {field.name: field.type for field in batch.schema if not is_plain(field.type)}
        for start in range(0, len(batch), ROWS_PER_READ):
            for row in batch.slice(start, ROWS_PER_READ).to_pylist():
                number += 1
                row |= {key: restored(row[key], kind) for key, kind in types.items()}
                yield Document(Place(name, number, "row"), row)


def is_plain(kind: pa.DataType) -> bool:
    """Tell whether values need no restoring, which spares lists of token ids a call for each."""
    if hasattr(kind, "value_field"):
        return is_plain(kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_string(kind)


def restored(value: Any, kind: pa.DataType) -> Any:
    """Undo what storing JSON-like data in typed columns does to it."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        try:
            return json.loads(value)
        except (ValueError, RecursionError):  # datasets checks only the first values of such a column.
            return value
    if pa.types.is_struct(kind):
        # A struct has every key that any row has, with a null where this row had none.
        return {key: restored(each, kind[key].type) for key, each in value.items() if each is not None}
    if pa.types.is_map(kind):
        return {key: restored(each, kind.item_type) for key, each in value}
    if hasattr(kind, "value_field"):
        return [restored(each, kind.value_type) for each in value]
    if isinstance(value, datetime.date | datetime.time):  # Arrow's JSON reader makes a timestamp of "2024-05-17".
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, decimal.Decimal):
        return json.loads(str(value))
    return value
