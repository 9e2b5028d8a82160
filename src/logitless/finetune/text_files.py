"""The one place that turns a user's file into text: any byte-order mark, any line ending."""

import codecs
import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from logitless.finetune.errors import InputError

# Characters in a row or a file. A pre-tokenised sample of a million tokens takes a quarter of this.
SIZE_LIMIT = 64 * 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first. Without a mark, UTF-16 shows by its zeros.
ENCODINGS = {
    "utf-32": re.compile(b"|".join([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE])),
    "utf-16": re.compile(b"|".join([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE])),
    "utf-16-le": re.compile(rb"([\t-~]\0){4}"),
    "utf-16-be": re.compile(rb"(\0[\t-~]){4}"),
}
NOT_TEXT = "this is not UTF-8 text, or it holds a NUL character. Save the file as UTF-8."


class NotTextError(InputError):
    """The file is binary, or in an encoding that could only be guessed."""


class TooLargeError(InputError):
    """A line or a file is past `SIZE_LIMIT`."""


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Bad bytes are escaped, since raising would name only a block of the file. `is_text` finds them."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            start = raw.read(8)
        encoding = next((name for name, pattern in ENCODINGS.items() if pattern.match(start)), "utf-8-sig")
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            yield file
    except UnicodeError as error:
        raise NotTextError(f"{path}: {error}. Save the file as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise NotTextError(f"cannot read {path}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(SIZE_LIMIT + 1), ""), start=1):
            if len(line) > SIZE_LIMIT:
                raise TooLargeError(f"{path}, line {number}: a row may have at most {SIZE_LIMIT:,} characters.")
            yield line


def read_text(path: Path) -> str:
    blocks: list[str] = []
    size = 0
    with open_text(path) as file:
        while block := file.read(2**16):  # A binary file is refused by its first block.
            if not is_text(block):
                lines = "".join([*blocks, block]).split("\n")
                number = next(number for number, line in enumerate(lines, start=1) if not is_text(line))
                raise NotTextError(f"{path}, line {number}: {NOT_TEXT}")
            blocks.append(block)
            size += len(block)
            if size > SIZE_LIMIT:
                raise TooLargeError(f"{path}: a text file may have at most {SIZE_LIMIT:,} characters. Split it.")
    return "".join(blocks)


def is_text(text: str) -> bool:
    return "\0" not in text and is_unicode(text)


def is_unicode(text: str) -> bool:
    """False if `text` holds half of a surrogate pair, on which tokenizers crash."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
