"""Read the rows of a CSV file."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from logitless.finetune import text_files
from logitless.finetune.data.documents import ANSWERS, Document, Schema, normalised, plain_key
from logitless.finetune.data.readers.json_rows import list_field
from logitless.finetune.errors import InputError, RowError, brief, repeated
from logitless.finetune.findings import Findings, Place

DELIMITERS = ",;\t|"
LINES_BEFORE_HEADER = 20
FENCE = "```"
LIST_COLUMNS = ("messages", "tools", "history", "input_ids", "labels")
MESSAGE = re.compile(r"""\s*\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")
MESSAGES = re.compile(rf"\s*\[{MESSAGE.pattern}")
# How Python or numpy prints a list, and JSON does not.
PRINTED_LIST = re.compile(r"\s*\[[\[({\s]*('|array\()|\s*\[\s*-?\d+\s+-?\d")
# Python's parser takes about a hundred bytes for each character.
LONGEST_PRINTED_LIST = 2**21


def read_csv(path: Path, schema: Schema, findings: Findings) -> Iterator[Document]:
    csv.field_size_limit(max(csv.field_size_limit(), text_files.SIZE_LIMIT))
    if not any(line.strip() for line in text_files.read_lines(path)):
        return
    skipped, delimiter, header = find_header(path, schema)
    lines = text_files.read_lines(path)
    no_rows = []  # Joined files repeat their header, and a table copied from a chat has a fence around it.
    for number, line in enumerate(itertools.islice(lines, skipped), start=1):
        no_rows += [[FENCE]] if line.startswith(FENCE) else []
        if number < skipped and line.strip(DELIMITERS + " \n"):
            findings.note("skipped above the header", "line", Place(str(path), number))
    if is_spaced := len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        message = f"the header has a space after each {delimiter!r}, so every cell loses the spaces that it opens with."
        findings.warn("spaced-table", Place(str(path), skipped), message, "Quote any cell whose indentation matters.")
        header = [name.lstrip(" ") for name in header]
    columns = normalised(((name, name) for name in header if name.strip()), schema.renames)
    is_pair = schema.formats_with(columns)[0] == "pair"
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        place = Place(str(path), skipped + reader.line_num + 1)
        try:
            cells = next(reader)
            if any(cell.strip() for cell in cells) and cells != header and cells not in no_rows:
                yield Document(place, with_lists(fields_of(cells, header, delimiter), columns, is_pair, place))
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'not valid CSV ({error}). Write a " inside a quoted cell as "".'
            yield Document(place, problem=problem, may_hide_rows=True)
        except RowError as error:
            yield Document(place, problem=str(error), may_hide_rows=skipped + reader.line_num != place.line)


def find_header(path: Path, schema: Schema) -> tuple[int, str, list[str]]:
    """Find the line and the delimiter that give known columns. Sniffing would be misled by code in the rows."""
    lines = list(itertools.islice(text_files.read_lines(path), LINES_BEFORE_HEADER))
    tried = []
    for number, line in enumerate(lines, start=1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            header = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            keys = normalised(((name, True) for name in header), schema.renames)
            if schema.formats_with(keys):
                check_header(header, Place(str(path), number))
                return number, delimiter, header
            tried.append(keys)
    raise InputError(f"{path}, line 1: there is no header: {schema.unknown_fields(tried[0] if tried else [])}")


def check_header(header: list[str], place: Place) -> None:
    if twice := repeated(plain_key(name) for name in header if name.strip()):
        raise InputError(f"{place}: the column {brief(twice[0])} is given twice.")


def fields_of(cells: list[str], header: list[str], delimiter: str) -> dict[str, str]:
    if not all(map(text_files.is_text, cells)):
        raise RowError(text_files.NOT_TEXT)
    named = max(index for index, name in enumerate(header, start=1) if name.strip())
    if len(cells) < named or any(cells[named:]):
        raise RowError(
            f"there are {len(cells)} cells for {named} columns: {brief(cells)}. "
            f"Quote a cell that holds {delimiter!r} or a line break."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def with_lists(fields: dict[str, Any], columns: Mapping[str, str], is_pair: bool, place: Place) -> dict[str, Any]:
    """Parse the cells that hold lists. `columns` gives the file's name for each of our fields."""
    chats = [columns[key] for key in chat_fields({key: fields[name] for key, name in columns.items()}, is_pair)]
    fields |= {name: f"[{fields[name]}]" for name in chats if MESSAGE.match(fields[name])}
    for key, name in columns.items():
        if (key in LIST_COLUMNS or name in chats) and PRINTED_LIST.match(fields[name]):
            fields[name] = printed_as_json(fields[name], name, place)
    return fields | {name: list_field(fields, name) for name in chats}


def chat_fields(cells: Mapping[str, str], is_pair: bool) -> set[str]:
    """Name the fields that are usually text, and in this row are messages. One answer that quotes a chat stays text."""
    chats = {key for key in ("prompt", "completion") if MESSAGES.match(cells.get(key, ""))}
    if not is_pair:
        return chats if len(chats) == 2 else set()
    answers = {key for key in ANSWERS if MESSAGES.match(cells[key]) or MESSAGE.match(cells[key])}
    return chats | answers if chats or len(answers) == 2 or cells.get("messages") else set()


def printed_as_json(cell: str, column: str, place: Place) -> str:
    """Convert a list as `DataFrame.to_csv` writes it."""
    if len(cell) <= LONGEST_PRINTED_LIST:
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return json.dumps(ast.literal_eval(cell))
    raise InputError(
        f"{place}: {column!r} is a list as numpy or Python prints it, which cannot be read back: {brief(cell)}. Export "
        'the table as JSON Lines: `Dataset.to_json(path)`, or in pandas `to_json(path, orient="records", lines=True)`.'
    )
