"""The one place that turns a user's file into text."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec.compression

from logitless.finetune.errors import InputError

# Characters in a row or a file. A pre-tokenised sample of a million tokens takes a quarter of this.
SIZE_LIMIT = 64 * 2**20
# Not zip, of which fsspec would read the first member alone.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
NOT_TEXT = "this is not UTF-8 text, or it holds a NUL character. Save the file as UTF-8."


class NotTextError(InputError):
    """The file is binary, or in an encoding that could only be guessed."""


class TooLargeError(InputError):
    """A line or a file is past `SIZE_LIMIT`."""


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, leaving out that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, decompressed if its name says so."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        with path.open("rb") as raw, fsspec.compression.compr[compression](raw, mode="rb") as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        if compression is None:
            raise
        missing = "Upgrade fsspec, and install backports.zstd." if compression not in fsspec.compression.compr else ""
        raise NotTextError(f"cannot read {path} as {compression}: {missing or error}") from error


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open UTF-8, 16 or 32. Bad bytes are escaped for `is_text` to find, since raising would not name their line."""
    with open_bytes(path) as raw:
        encoding = json.detect_encoding(raw.read(4))
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
        try:
            yield file
        except UnicodeError as error:
            raise NotTextError(f"{path}: {error}. Save the file as UTF-8.") from error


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
    """Tell whether `text` is free of halves of surrogate pairs, on which tokenizers crash."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
