"""Read JSON rows in bounded memory, whatever the file is called: one a line, in an array, or indented."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from logitless.finetune import text_files
from logitless.finetune.data.documents import Document
from logitless.finetune.errors import InputError, RowError, brief, repeated
from logitless.finetune.findings import Place

NESTING_LIMIT = 64
TOO_DEEP = f"a row may be nested at most {NESTING_LIMIT} deep."
BLOCK = 2**20
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# Files joined with `cat` keep their byte-order marks in the middle.
BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
# A comment, or the fence around rows that were copied from a chat. No row can start like one.
REMARK = re.compile(r"(//|#|```).*")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise RowError(f"the field {brief(repeated(key for key, _ in pairs)[0])} is given twice.")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)


def read_json(path: Path) -> Iterator[Document]:
    documents = parse_file(path)
    for first in itertools.islice(documents, 1):
        if is_whole_table(first.fields):
            raise InputError(
                f"{path} holds a whole table as one JSON object, with the keys {brief(list(first.fields))}. Write one "
                'object for each row: in pandas, `to_json(path, orient="records", lines=True)`.'
            )
        yield first
    yield from documents


def is_whole_table(fields: Mapping[str, Any]) -> bool:
    """Recognise pandas' orients `columns` (its default), `index`, `split` and `table`."""
    if "data" in fields and set(fields) <= {"data", "columns", "index", "schema"}:
        return isinstance(fields["data"], list) and ("columns" in fields or "schema" in fields)
    parts = list(fields.values())
    return any(parts) and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)


def parse_file(path: Path) -> Iterator[Document]:
    with text_files.open_text(path) as file:
        starts = (line.strip() for line in iter(lambda: file.readline(BLOCK), ""))
        first = next((line for line in starts if line and not REMARK.match(line)), "")
    if first == "{" or first.startswith("["):
        with text_files.open_text(path) as file:
            yield from Stream(file, str(path)).rows()
        return
    for number, line in enumerate(text_files.read_lines(path), start=1):
        if (row := line.lstrip("\ufeff").strip()) and not REMARK.match(row):
            yield read_line(row, Place(str(path), number))


def read_line(line: str, place: Place) -> Document:
    try:
        return Document(place, checked_row(parse(line.removesuffix(",")), line))
    except RowError as error:
        is_several = getattr(error.__cause__, "msg", None) == "Extra data"
        problem = str(error) if text_files.is_text(line) else text_files.NOT_TEXT
        return Document(place, problem=problem, may_hide_rows=is_several)


def parse(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise RowError(explain(error, text)) from error


def explain(error: Exception, text: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({cause_of(error)} at column {error.colno}): {brief(text)}."
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def cause_of(error: json.JSONDecodeError) -> str:
    """Name the two slips of hand-written JSON that the parser reports as something missing."""
    found = error.doc[error.pos : error.pos + 1]
    if found in ("}", "]") and error.doc[: error.pos].rstrip().endswith(","):
        return f"A comma before the closing {found}"
    return "A single quote in place of a double one" if found == "'" else error.msg.removesuffix(" at")


def checked_row(row: Any, text: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise RowError(f'a row must be one JSON object, such as {{"text": "..."}}, not {brief(row)}.')
    if not text_files.is_text(text):
        raise RowError(text_files.NOT_TEXT)
    check_nesting(row)
    if SURROGATE_ESCAPE.search(text) and not text_files.is_unicode(json.dumps(row, ensure_ascii=False)):
        raise RowError(f"a \\u escape is half of a surrogate pair, so it is no character: {brief(text)}.")
    return row


def check_nesting(row: dict[str, Any]) -> None:
    level: list[Any] = [row]
    for _ in range(NESTING_LIMIT):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inside for value in values if type(value) in (dict, list)]
        if not level:
            return
    raise RowError(TOO_DEEP)


def list_field(fields: Mapping[str, Any], key: str) -> list[Any]:
    """A table holds a list as JSON text."""
    value = fields.get(key, [])
    if isinstance(value, str) and (not value or value.lstrip().startswith("[")):
        text = value or "[]"
        value = checked_row({key: parse(text)}, text)[key]
    if not isinstance(value, list):
        raise RowError(f"{key!r} must be a list, not {brief(value)}.")
    return value


class Stream:
    """Rows that do not end with their lines. After a syntax error there is no telling where the next one starts."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file, self.name = file, name
        self.text, self.position, self.line = "", 0, 1

    def rows(self) -> Iterator[Document]:
        in_array = False
        while char := self.next_character():
            if char == ("]" if in_array else "["):
                in_array = not in_array
                self.advance(self.position + 1)
                continue
            place = Place(self.name, self.line)
            try:
                row, text = self.value()
            except RowError as error:
                problem = f"{error} The rest of the file was not read."
                yield Document(Place(self.name, self.line), problem=problem, may_hide_rows=True)
                return
            try:
                yield Document(place, checked_row(row, text))
            except RowError as error:
                yield Document(place, problem=str(error))
        if in_array:
            problem = "the array is not closed, so the file is cut short."
            yield Document(Place(self.name, self.line), problem=problem, may_hide_rows=True)

    def next_character(self) -> str:
        while True:
            gap = BETWEEN_ROWS.match(self.text, self.position)
            self.advance(gap.end() if gap else self.position)
            remark = REMARK.match(self.text, self.position)
            may_go_on = (remark.end() if remark else self.position + 2) >= len(self.text)
            if may_go_on and self.read_more():
                continue
            if not remark:
                return self.text[self.position : self.position + 1]
            self.advance(remark.end())

    def value(self) -> tuple[Any, str]:
        while True:
            try:
                row, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # Only an error at the end of what has been read, or in a string, can be cured by reading more.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_go_on and self.read_more():
                    continue
                self.advance(error.pos)
                raise RowError(f"not valid JSON ({cause_of(error)}): {brief(self.text[error.pos :][:60])}.") from error
            except (ValueError, RecursionError) as error:
                raise RowError(explain(error, "")) from error
            text = self.text[self.position : end]
            self.advance(end)
            return row, text

    def read_more(self) -> bool:
        held = len(self.text) - self.position
        if held > text_files.SIZE_LIMIT:
            raise RowError(f"a row may have at most {text_files.SIZE_LIMIT:,} characters.")
        # Doubling keeps the repeated parsing of a large row linear.
        more = self.file.read(min(max(BLOCK, held), text_files.SIZE_LIMIT + 1 - held))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
