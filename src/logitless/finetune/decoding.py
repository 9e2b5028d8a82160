"""The one place that turns a user's file into text: any byte-order mark, any line ending."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from logitless.finetune.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class NotTextError(InputError):
    """The file is binary, or in an encoding that could only be guessed."""


def read_lines(path: Path) -> Iterator[str]:
    try:
        # Escaping bad bytes, where raising would name only a block of the file, lets us name their line.
        with path.open(encoding=encoding_of(path), errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line or not is_unicode(line):
                    raise NotTextError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
                yield line
    except UnicodeError as error:
        raise NotTextError(f"{path}: {error}. Save the file as UTF-8.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    return next((name for name, marks in MARKED_ENCODINGS.items() if start.startswith(marks)), "utf-8-sig")


def is_unicode(text: str) -> bool:
    """False if `text` holds half of a surrogate pair, on which tokenizers crash."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
