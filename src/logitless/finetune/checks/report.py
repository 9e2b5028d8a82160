"""The result of a check, for people and for programs."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from os.path import realpath
from pathlib import PurePath
from typing import Any

from rich.text import Text

from logitless.finetune.data.samples import Sample
from logitless.finetune.errors import InputError, brief, counted, printable
from logitless.finetune.findings import Finding
from logitless.ops.checks import IGNORE_INDEX

PREVIEWS = 3
# A sample's source, as `Place` writes it, and a row as the user names it.
SOURCE = re.compile(r"(?P<file>.*?)(?:, \w+ (?P<line>\d+))?", re.DOTALL)
ROW = re.compile(r"(?:(?P<file>.+):)?(?P<line>\d+)|(?P<whole>.+)", re.DOTALL)
CHARACTERS_AT_EACH_END = 120
LONGEST_PART = 2 * CHARACTERS_AT_EACH_END + 40
PARTS_AT_EACH_END = 6
# Brackets as well as colour, which a log file loses.
OPEN, CLOSE = "[[", "]]"


@dataclasses.dataclass(frozen=True)
class Preview:
    source: str
    parts: list[tuple[str, bool]]  # Each stretch of text, and whether the loss is on it.
    kind: str = "tokens"
    is_whole: bool = False  # A row that was asked for is not shortened.

    @classmethod
    def of(cls, sample: Sample, source: str, tokenizer: Any, kind: str = "tokens", is_whole: bool = False) -> "Preview":
        size = len(tokenizer)
        tokens = zip(sample.input_ids.tolist(), (sample.labels != IGNORE_INDEX).tolist(), strict=True)
        parts = []
        for is_target, run in itertools.groupby(tokens, key=lambda token: token[1]):
            ids = [index for index, _ in run if index < size]
            parts.append((tokenizer.decode(ids, clean_up_tokenization_spaces=False), is_target))
        return cls(source, parts, kind, is_whole)

    def text(self, markers: list[str]) -> Text:
        parts = self.parts
        if len(parts) > 2 * PARTS_AT_EACH_END and not self.is_whole:
            parts = [*parts[:PARTS_AT_EACH_END], (" ... ", False), *parts[-PARTS_AT_EACH_END:]]
        text = Text(f"Sample from {printable(self.source)} ({self.kind})\n")
        for part, is_target in parts:
            shown = printable((part if self.is_whole else shortened(part, markers)).expandtabs(4))
            text.append(f"{OPEN}{shown}{CLOSE}" if is_target else shown, "bold green" if is_target else "dim")
        return text.append("\n")


def previews(data: Any, tokenizer: Any, rows: Sequence[str] = ()) -> list[Preview]:
    """Return one sample of each kind in the built `data`, and then every sample of the `rows` that the user names."""
    shown = [Preview.of(each.sample, each.source, tokenizer, kind) for kind, each in data.examples.items()]
    sides = ("chosen, ", "rejected, ") if data.has_pairs else ("",)
    for row in rows:
        named = [
            Preview.of(each.sample, each.source, tokenizer, side + use, is_whole=True)
            for split, use in (("train", "for training"), ("eval", "for evaluation"))
            for each, side in zip(data.samples(split), itertools.cycle(sides))
            if is_named(each.source, row)
        ]
        if not named:
            raise InputError(
                f"no sample comes from --row {brief(row)}. Name a row as FILE:LINE, or a source file as FILE. "
                "If this row exists, it is left out, and the check without --row says why."
            )
        shown += named
    return shown


def is_named(source: str, row: str) -> bool:
    """Tell whether `row`, which is FILE:LINE, LINE or FILE, names `source`. The end of a file's path is enough."""
    has, wanted = SOURCE.fullmatch(source), ROW.fullmatch(row)
    if not has or not wanted or (wanted["line"] and int(wanted["line"]) != int(has["line"] or 1)):
        return False
    file = wanted["file"] or wanted["whole"] or ""
    parts = PurePath(file).parts
    return not parts or PurePath(has["file"]).parts[-len(parts) :] == parts or realpath(file) == realpath(has["file"])


def shortened(text: str, markers: list[str]) -> str:
    """Long stretches lose their inside, and every marker stays in view."""
    for number, marker in enumerate(markers):
        if marker in text:
            before, _, after = text.partition(marker)
            return shortened(before, markers[number + 1 :]) + marker + shortened(after, markers[number + 1 :])
    if len(text) <= LONGEST_PART:
        return text
    hidden = len(text) - 2 * CHARACTERS_AT_EACH_END
    return f"{text[:CHARACTERS_AT_EACH_END]} ({hidden:,} characters) {text[-CHARACTERS_AT_EACH_END:]}"


@dataclasses.dataclass(frozen=True)
class CheckReport:
    findings: list[Finding]
    notes: list[str]
    previews: list[Preview]
    totals: dict[str, dict[str, int]]
    markers: list[str]
    memory: dict[str, Any] | None = None
    """The fields of a `MemoryEstimate`."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        """Tell whether there is no error. There may be warnings."""
        return not self.errors

    def as_json(self) -> dict[str, Any]:
        samples = [
            {
                "source": each.source,
                "kind": each.kind,
                "parts": [{"text": text, "target": is_target} for text, is_target in each.parts],
            }
            for each in self.previews
        ]
        findings = [finding.as_json() for finding in self.findings]
        found = {"ok": self.ok, "findings": findings, "notes": self.notes, "data": self.totals, "samples": samples}
        return found | {"memory": self.memory}

    def texts(self, with_samples: bool = True) -> Iterator[Text]:
        if with_samples and self.previews:
            yield Text(f"The loss is on what lies between {OPEN} and {CLOSE}.\n")
            yield from (preview.text(self.markers) for preview in self.previews)
        yield from (Text(printable(note)) for note in self.notes)
        for finding in self.findings:
            text = Text(printable(str(finding)))
            text.stylize("bold red" if finding.severity == "error" else "bold yellow", 0, len(finding.severity))
            yield text
        errors, warnings = len(self.errors), len(self.findings) - len(self.errors)
        verdict = f"{counted(errors, 'error')}, {counted(warnings, 'warning')}" if self.findings else "no findings"
        yield Text(f"Check: {verdict}")

    def __str__(self) -> str:
        return "\n".join(text.plain for text in self.texts())
