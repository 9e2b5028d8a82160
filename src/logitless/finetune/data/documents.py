"""A document is one row or one file. Its fields say which format it has."""

import dataclasses
import decimal
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from logitless.finetune.errors import RowError, brief, suggestion
from logitless.finetune.findings import Findings, Place


class Format(NamedTuple):
    needed: tuple[str, ...]  # Its target is the last.
    optional: tuple[str, ...] = ()


ANSWERS = ("chosen", "rejected")
_VERDICTS = ("label", "weight")  # Whether a row is to be trained on at all.
_FOR_TEMPLATES = ("system", "tools", "chat_template_kwargs")
# The first that fits wins, since exported sets often repeat a row as `text`, or a part of it as `prompt`.
FORMATS = {
    "tokens": Format(("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    "infill": Format(("prefix", "suffix", "middle")),
    "chat": Format(("messages",), ("functions", *_FOR_TEMPLATES, *_VERDICTS)),
    "alpaca": Format(("instruction", "output"), ("input", "history", *_FOR_TEMPLATES, *_VERDICTS)),
    "completion": Format(("prompt", "completion"), _VERDICTS),
    "text": Format(("text",)),
    "pair": Format(
        ANSWERS, ("prompt", "messages", "instruction", "input", "history", "functions", *_FOR_TEMPLATES, "weight")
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
        return [name for name in self.formats if present.issuperset(FORMATS[name].needed)]

    def format_of(self, fields: Mapping[str, Any]) -> str:
        if names := self.formats_with(fields):
            # In a CSV file, the columns that a row does not use are empty.
            return next((name for name in names if fields[FORMATS[name].needed[-1]] != ""), names[0])
        raise RowError(self.unknown_fields(fields))

    def unknown_fields(self, keys: Iterable[str]) -> str:
        found, sets = list(keys), [FORMATS[name].needed for name in self.formats]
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


def is_rejected(fields: Mapping[str, Any], name: str, place: Place, findings: Findings) -> bool:
    """Tell whether the row is labelled as a bad answer, as in data for KTO, or has a weight of 0."""
    label, weight = (plain_key(fields.get(key, "")) if key in FORMATS[name].optional else "" for key in _VERDICTS)
    if weight not in FLAGS and weight.replace(".", "", 1).isdecimal():
        raise RowError(
            f"'weight' is {weight}, but a row is trained on whole or not at all. Write 1 or 0, or remove it."
        )
    if not FLAGS.get(weight, True):
        findings.warn("rejected-row", place, "the row has a weight of 0. It is left out.", "Nothing.")
        return True
    if label in ("0", "0.0"):
        raise RowError("'label' is 0, which may mark a bad answer or be a class. Write false, or remove the field.")
    if label == "false":
        message = "the row is labelled false, as a bad answer. It is left out."
        findings.warn("rejected-row", place, message, "Nothing, unless `label` means something else.")
    return label == "false"
