"""Count what reading the data skipped or cut, so that nothing goes missing without a word."""

from collections import Counter

from logitless.finetune.errors import counted


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self.first_places: dict[tuple[str, str], str] = {}

    def note(self, what: str, unit: str, where: object, count: int = 1) -> None:
        if count:
            self.counts[what, unit] += count
            self.first_places.setdefault((what, unit), str(where))

    def lines(self) -> list[str]:
        return [
            f"{counted(count, unit)} {what} (first: {self.first_places[what, unit]})"
            for (what, unit), count in self.counts.items()
        ]
