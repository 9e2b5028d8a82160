"""Mistakes that the user can correct, and how their text is quoted back to them."""

import contextlib
import difflib
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator

import torch


class InputError(ValueError):
    """The command prints this without a traceback, so its message names the place, the value and the fix."""


class RowError(InputError):
    """One row cannot be used. Whoever catches this knows the row's place, and goes on to the next."""


@contextlib.contextmanager
def as_input_errors(to_save_memory: str) -> Iterator[None]:
    """Report a lack of memory, and a file that cannot be read or written, as faults that the user can correct."""
    try:
        yield
    except BrokenPipeError:
        raise InputError("the program that read the output has ended.") from None
    except OSError as error:
        raise InputError(f"a file could not be read or written: {error}") from error
    except torch.OutOfMemoryError as error:
        raise InputError(f"the device ran out of memory. {to_save_memory} {error}") from error


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name or content cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def brief(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    shortener.maxlevel = 2
    return shortener.repr(value)


def suggestion(word: object, known: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(str(word).strip().lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
