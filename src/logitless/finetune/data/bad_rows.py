"""Skip a source's bad rows if they are no more than the share that the config allows."""

import dataclasses

from logitless.finetune.errors import counted
from logitless.finetune.findings import MOST_OTHER_PLACES, Finding, Findings


class BadRows:
    def __init__(self) -> None:
        self.errors, self.rows, self.bad = Findings(), 0, 0
        self.first: list[Finding] = []

    def add(self, error: Finding | None) -> None:
        """Count a row, which is good if it has no `error`."""
        self.rows += 1
        if error is not None:
            self.bad += 1
            self.errors.add(dataclasses.replace(error))
            self.first += [error] * (len(self.first) <= MOST_OTHER_PLACES)

    def report(self, allowed: float, findings: Findings) -> None:
        if not self.bad:
            return
        first, *others = self.first
        share = f"{self.bad:,} of this source's {counted(self.rows, 'row')} ({100 * self.bad / self.rows:.3g}%)"
        if self.bad / self.rows <= allowed:
            message = f"{share} are bad, and skipped. The first: {first.message}"
            places = [str(each.place) for each in others]
            details = {"token": first.place.file, "count": self.bad, "other_places": places}
            findings.warn("skipped-rows", first.place, message, f"Nothing, or: {first.fix}", **details)
            return
        if allowed:
            message = f"{share} are bad, and skip_bad_rows allows {100 * allowed:.3g}%."
            findings.error("bad-rows", first.place, message, "Correct them, or allow more.", token=first.place.file)
        findings.merge(self.errors)
