"""What is wrong with a run, and what reading its data skipped, gathered in bounded memory."""

import dataclasses
from collections import Counter
from typing import Any, Literal

from logitless.finetune.errors import counted

# Past these, a file in which every row is wrong adds only to a count.
MOST_FINDINGS_OF_A_CODE = 20
MOST_OTHER_PLACES = 5
MOST_KINDS_OF_NOTE = 30


@dataclasses.dataclass(frozen=True)
class Place:
    file: str
    line: int | None = None
    unit: str = "line"  # A Parquet file or a data set has rows.

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}, {self.unit} {self.line}"


@dataclasses.dataclass
class Finding:
    """`place` and `message` are those of the first of `count` occurrences."""

    severity: Literal["error", "warning"]
    code: str
    place: Place
    message: str
    fix: str
    token: str | None = None
    count: int = 1
    lost_tokens: int = 0
    other_places: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{self.severity} [{self.code}] {self.place}: {self.message}"]
        if self.count > 1:
            lost = f", which lose {counted(self.lost_tokens, 'token')}" if self.lost_tokens else ""
            more = "; ..." if self.count - 1 > len(self.other_places) else ""
            lines.append(f"  {self.count:,} like this{lost}. Also at: {'; '.join(self.other_places)}{more}")
        return "\n".join([*lines, f"  Fix: {self.fix}"])

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return fields.pop("place") | fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Finding":
        rest = dict(fields)
        return cls(place=Place(rest.pop("file"), rest.pop("line"), rest.pop("unit")), **rest)

    def absorb(self, other: "Finding") -> None:
        self.count += other.count
        self.lost_tokens += other.lost_tokens
        self.other_places = [*self.other_places, str(other.place), *other.other_places][:MOST_OTHER_PLACES]


class Findings:
    """Occurrences with the same code and token are one finding. Notes count what is left out but is no fault."""

    def __init__(self) -> None:
        self.groups: dict[tuple[str, str], dict[object, Finding]] = {}
        self.counts: Counter[tuple[str, str]] = Counter()
        self.first_places: dict[tuple[str, str], str] = {}

    def add(self, finding: Finding) -> None:
        group = self.groups.setdefault((finding.severity, finding.code), {})
        # Each broken row is broken in its own way, and has to be found.
        key = finding.place if finding.code == "broken-row" else finding.token
        if key in group:
            group[key].absorb(finding)
        elif len(group) < MOST_FINDINGS_OF_A_CODE:
            group[key] = finding
        else:
            next(reversed(group.values())).absorb(finding)

    def error(self, code: str, place: Place, message: str, fix: str, **details: Any) -> None:
        self.add(Finding("error", code, place, message, fix, **details))

    def warn(self, code: str, place: Place, message: str, fix: str, **details: Any) -> None:
        self.add(Finding("warning", code, place, message, fix, **details))

    def note(self, what: str, unit: str, where: object, count: int = 1) -> None:
        if (what, unit) not in self.counts and len(self.counts) >= MOST_KINDS_OF_NOTE:
            what = "with other notes"
        self.counts[what, unit] += count
        self.first_places.setdefault((what, unit), str(where))

    def merge(self, other: "Findings") -> None:
        for finding in other.listed():
            self.add(finding)
        for key, count in other.counts.items():
            self.note(*key, other.first_places[key], count)

    def listed(self) -> list[Finding]:
        """List the findings, errors first."""
        findings = [finding for group in self.groups.values() for finding in group.values()]
        return sorted(findings, key=lambda finding: finding.severity)

    def notes(self) -> list[str]:
        return [
            f"{counted(count, unit)} {what} (first: {self.first_places[what, unit]})"
            for (what, unit), count in self.counts.items()
        ]
