"""A document is one row or one file. Its fields say which format it has."""

import dataclasses
import decimal
import math
from collections.abc import Iterable, Mapping
from typing import Any

from logitless.finetune.errors import RowError, brief, suggestion
from logitless.finetune.findings import Place

_VERDICTS = ("label", "weight")  # Whether a row is to be trained on at all.
# The fields that a format needs, its target last, and those that it may have. The first that fits wins, since exported
# sets often repeat a row as `text`, or a part of it as `prompt`.
FORMATS = {
    "tokens": (("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    "infill": (("prefix", "suffix", "middle"), ()),
    "chat": (("messages",), ("tools", "functions", "system", "chat_template_kwargs", *_VERDICTS)),
    "alpaca": (("instruction", "output"), ("input", "system", "history", "tools", "chat_template_kwargs", *_VERDICTS)),
    "completion": (("prompt", "completion"), _VERDICTS),
    "text": (("text",), ()),
    "pair": (
        ("chosen", "rejected"),
        (
            "prompt",
            "messages",
            "instruction",
            "input",
            "history",
            "system",
            "tools",
            "functions",
            "chat_template_kwargs",
            "weight",
        ),
    ),
}
TASK_FORMATS = {"sft": tuple(name for name in FORMATS if name != "pair"), "dpo": ("pair",)}
FLAGS = {"true": True, "1": True, "1.0": True, "": True, "false": False, "0": False, "0.0": False}
KNOWN_FIELDS = tuple(dict.fromkeys(key for needed, optional in FORMATS.values() for key in (*needed, *optional)))
OTHER_SPELLINGS = {"conversations": "messages", "conversation": "messages"}


@dataclasses.dataclass(frozen=True)
class SourceFile:
    repository: str
    path: str  # Within the repository.
    text: str


@dataclasses.dataclass(frozen=True)
class Document:
    place: Place
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    problem: str | None = None  # Why the row could not be read.
    may_hide_rows: bool = False  # Whether the problem may have cost other rows too, so that skipping it is unsafe.
    file: SourceFile | None = None
    is_code: bool = False
    earlier_files: tuple[SourceFile, ...] = ()


def plain_key(key: object) -> str:
    return str(key).strip().lower()


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def normalised(pairs: Iterable[tuple[Any, Any]], renames: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Put the keys in lower case, and drop each null or NaN: an exported table has one where a row lacks a column."""
    fields: dict[str, Any] = {}
    for written, value in pairs:
        key = plain_key(written)
        key = (renames or {}).get(key) or OTHER_SPELLINGS.get(key, key)
        if not is_missing(value) and fields.setdefault(key, value) is not value:
            raise RowError(f"the field {brief(key)} is given twice.")
    return fields


@dataclasses.dataclass(frozen=True)
class Schema:
    """The formats that a run takes, in their order of precedence, and its new names for a file's fields."""

    formats: tuple[str, ...]
    renames: Mapping[str, str]

    def formats_with(self, keys: Iterable[str]) -> list[str]:
        present = set(keys)
        return [name for name in self.formats if present.issuperset(FORMATS[name][0])]

    def format_of(self, fields: Mapping[str, Any]) -> str:
        if names := self.formats_with(fields):
            # In a CSV file, the columns that a row does not use are empty.
            return next((name for name in names if fields[FORMATS[name][0][-1]] != ""), names[0])
        raise RowError(self.unknown_fields(fields))

    def unknown_fields(self, keys: Iterable[str]) -> str:
        found, sets = list(keys), [FORMATS[name][0] for name in self.formats]
        hint = next(filter(None, (suggestion(key, KNOWN_FIELDS) for key in found if key not in KNOWN_FIELDS)), "")
        begun = (needed for needed in sets if not set(needed).isdisjoint(found))
        missing = [key for key in next(begun, ()) if key not in found]
        lack = f" It lacks {' and '.join(map(repr, missing))}." if missing else ""
        for task, formats in TASK_FORMATS.items():
            if Schema(formats, {}).formats_with(found):
                lack = f" Such a row is for `task: {task}`."
        return (
            f"the fields with a value are {brief(found)}, but a row needs one of these sets: "
            f"{'; '.join(map(', '.join, sets))}.{lack}{hint} `columns: {{yours: ours}}` in the config renames a field."
        )


def as_text(value: object) -> str | None:
    """Return a text, or a number as text, since a table stores the answer 42 as a number. None for anything else."""
    is_number = isinstance(value, int | float | decimal.Decimal) and not isinstance(value, bool)
    return str(value) if isinstance(value, str) or is_number else None


def text_field(fields: Mapping[str, Any], key: str) -> str:
    if (text := as_text(fields.get(key, ""))) is None:
        raise RowError(f"{key!r} must be text, not {brief(fields[key])}.")
    return text


def flag_field(fields: Mapping[str, Any], key: str) -> bool:
    """Read a field that is true unless it says otherwise."""
    if (flag := FLAGS.get(plain_key(fields.get(key, "")))) is None:
        raise RowError(f"{key!r} must be 0, 1, true or false, not {brief(fields[key])}.")
    return flag
