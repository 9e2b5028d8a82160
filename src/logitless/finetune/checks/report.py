"""The result of a check, for people and for programs."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from logitless.finetune.data.samples import IGNORE, Sample
from logitless.finetune.errors import counted, printable
from logitless.finetune.findings import Finding

PREVIEWS = 3
CHARACTERS_AT_EACH_END = 120
LONGEST_PART = 2 * CHARACTERS_AT_EACH_END + 40
PARTS_AT_EACH_END = 6
# Brackets as well as colour, which a log file loses.
OPEN, CLOSE = "[[", "]]"


@dataclasses.dataclass(frozen=True)
class Preview:
    source: str
    parts: list[tuple[str, bool]]  # Each stretch of text, and whether the loss is on it.

    @classmethod
    def of(cls, sample: Sample, source: str, tokenizer: Any) -> "Preview":
        size = len(tokenizer)
        tokens = zip(sample.input_ids.tolist(), (sample.labels != IGNORE).tolist(), strict=True)
        parts = []
        for is_target, run in itertools.groupby(tokens, key=lambda token: token[1]):
            ids = [index for index, _ in run if index < size]
            parts.append((tokenizer.decode(ids, clean_up_tokenization_spaces=False), is_target))
        return cls(source, parts)

    def text(self, markers: list[str]) -> Text:
        parts = self.parts
        if len(parts) > 2 * PARTS_AT_EACH_END:
            parts = [*parts[:PARTS_AT_EACH_END], (" ... ", False), *parts[-PARTS_AT_EACH_END:]]
        text = Text(f"Sample from {printable(self.source)}\n")
        for part, is_target in parts:
            shown = printable(shortened(part, markers).expandtabs(4))
            text.append(f"{OPEN}{shown}{CLOSE}" if is_target else shown, "bold green" if is_target else "dim")
        return text.append("\n")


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

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return not self.errors

    def as_json(self) -> dict[str, Any]:
        samples = [
            {"source": each.source, "parts": [{"text": text, "target": is_target} for text, is_target in each.parts]}
            for each in self.previews
        ]
        findings = [finding.as_json() for finding in self.findings]
        return {"ok": self.ok, "findings": findings, "notes": self.notes, "data": self.totals, "samples": samples}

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
