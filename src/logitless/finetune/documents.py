"""Read a data path as documents: the rows of a JSON Lines file, or the text files of a folder."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from logitless.finetune.decoding import NotTextError, is_unicode, read_lines, read_text
from logitless.finetune.errors import InputError, brief
from logitless.finetune.tally import Tally

TEXT_SUFFIXES = (".txt", ".md")
ROW_SUFFIXES = (".jsonl", ".ndjson")


@dataclasses.dataclass(frozen=True)
class Document:
    where: str
    fields: dict[str, Any]
    is_file: bool = False


def read_documents(path: Path, tally: Tally, leave_out: frozenset[Path] = frozenset()) -> Iterator[Document]:
    """`leave_out` holds the resolved paths of the run's own files, which may lie inside a data folder."""
    if path.is_dir():
        return read_folder(path, tally, leave_out)
    if path.suffix.lower() in TEXT_SUFFIXES:
        return iter([Document(str(path), {"text": read_text(path)}, is_file=True)])
    return read_rows(path)


def read_rows(path: Path) -> Iterator[Document]:
    for number, line in enumerate(read_lines(path), start=1):
        # Files joined with `cat` keep their byte-order marks in the middle.
        if row := line.lstrip("\ufeff").strip():
            where = f"{path}, line {number}"
            yield Document(where, parse_row(row, where))


def parse_row(line: str, where: str) -> dict[str, Any]:
    advice = 'Each line must be one JSON object, such as {"text": "..."}.'
    try:
        row = json.loads(line, object_pairs_hook=without_repeats)
        is_whole = is_unicode(json.dumps(row, ensure_ascii=False))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON ({error.msg}: column {error.colno}): {brief(line)}. {advice}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}.") from error
    if not isinstance(row, dict):
        raise InputError(f"{where}: found {brief(row)}. {advice}")
    if not is_whole:
        raise InputError(f"{where}: a \\u escape is half of a surrogate pair, so it is no character: {brief(line)}.")
    return row


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the field {brief(key)} is given twice")
        fields[key] = value
    return fields


def read_folder(folder: Path, tally: Tally, leave_out: frozenset[Path]) -> Iterator[Document]:
    files = list(list_files(folder, tally, leave_out))
    row_files = [path for path in files if path.suffix.lower() in ROW_SUFFIXES]
    if 2 * len(row_files) > len(files):
        raise InputError(
            f"{folder} holds mostly JSON Lines files, such as {row_files[0].name}, and a folder is read as plain text. "
            "Name one file, joining them first if need be."
        )
    for path in files:
        try:
            text = read_text(path)
        except NotTextError:
            tally.note("skipped as binary or not UTF-8", "file", path)
            continue
        if path.suffix.lower() in ROW_SUFFIXES:
            tally.note("read as plain text, not as rows", "JSON Lines file", path)
        yield Document(str(path), {"text": text}, is_file=True)


def list_files(folder: Path, tally: Tally, leave_out: frozenset[Path]) -> Iterator[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    for path in paths:
        if path.name.startswith("."):
            tally.note("skipped as hidden", "path", path)
        elif Path(os.path.realpath(path)) in leave_out:
            tally.note("skipped as this run's config, output or evaluation data", "path", path)
        elif path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from list_files(path, tally, leave_out)
        else:
            tally.note("skipped as a link to a folder, a broken link or a special file", "path", path)
