"""Read the rows of a CSV or Parquet file."""

import csv
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from logitless.finetune import text_files as decoding
from logitless.finetune.data.documents import Document, formats_with, normalised, plain_key, unknown_fields
from logitless.finetune.errors import InputError, RowError, brief, repeated
from logitless.finetune.findings import Findings, Place

DELIMITERS = ",;\t|"
LINES_BEFORE_HEADER = 20
ROWS_PER_READ = 256


def read_csv(path: Path, renames: Mapping[str, str], findings: Findings) -> Iterator[Document]:
    csv.field_size_limit(max(csv.field_size_limit(), decoding.SIZE_LIMIT))
    skipped, delimiter, header = find_header(path, renames)
    lines = decoding.read_lines(path)
    for number, line in enumerate(itertools.islice(lines, skipped), start=1):
        if number < skipped and line.strip(DELIMITERS + " \n"):
            findings.note("skipped above the header", "line", Place(str(path), number))
    if is_spaced := len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        message = f"the header has a space after each {delimiter!r}, so every cell loses the spaces that it opens with."
        findings.warn("spaced-table", Place(str(path), skipped), message, "Quote any cell whose indentation matters.")
        header = [name.lstrip(" ") for name in header]
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        place = Place(str(path), skipped + reader.line_num + 1)
        try:
            cells = next(reader)
            if any(cell.strip() for cell in cells) and cells != header:  # Joined files repeat their header.
                yield Document(place, fields_of(cells, header, delimiter))
        except StopIteration:
            return
        except csv.Error as error:
            yield Document(place, problem=f'not valid CSV ({error}). Write a " inside a quoted cell as "".')
        except RowError as error:
            yield Document(place, problem=str(error))


def find_header(path: Path, renames: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give known columns. Sniffing the rows would be misled by the code in them."""
    lines = list(itertools.islice(decoding.read_lines(path), LINES_BEFORE_HEADER))
    tried = []
    for number, line in enumerate(lines, start=1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            header = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            keys = normalised(((name, True) for name in header), renames)
            if formats_with(keys):
                check_header(header, Place(str(path), number))
                return number, delimiter, header
            tried.append(keys)
    raise InputError(f"{path}, line 1: there is no header: {unknown_fields(tried[0] if tried else [])}")


def check_header(header: list[str], place: Place) -> None:
    if twice := repeated(plain_key(name) for name in header if name.strip()):
        raise InputError(f"{place}: the column {brief(twice[0])} is given twice.")


def fields_of(cells: list[str], header: list[str], delimiter: str) -> dict[str, str]:
    if not all(map(decoding.is_text, cells)):
        raise RowError(decoding.NOT_TEXT)
    named = max(index for index, name in enumerate(header, start=1) if name.strip())
    if len(cells) < named or any(cells[named:]):
        raise RowError(
            f"there are {len(cells)} cells for {named} columns: {brief(cells)}. "
            f"Quote a cell that holds {delimiter!r} or a line break."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def read_parquet(path: Path) -> Iterator[Document]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(ROWS_PER_READ) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield Document(Place(str(path), number, "row"), row)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error
