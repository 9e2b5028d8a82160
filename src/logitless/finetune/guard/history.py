"""Tell a sustained explosion of the gradient norm from the spikes that every run has."""

import dataclasses
import statistics
from collections import deque

STEPS_IN_BASELINE = 50
FEWEST_STEPS_IN_BASELINE = 3
# Once a model has learnt its data the norm is tiny, and a hundred times that is still harmless.
HARMLESS_NORM = 10.0


@dataclasses.dataclass(frozen=True)
class Limits:
    factor: float = 100.0
    ceiling: float = 1e4  # For a run that is bad from its first step, and so has no baseline.
    patience: int = 3

    def __post_init__(self) -> None:
        for key, least in (("factor", 1), ("ceiling", 0), ("patience", 0)):
            if not getattr(self, key) > least:
                raise ValueError(f"{key} must be above {least}, not {getattr(self, key)!r}.")


class History:
    def __init__(self, limits: Limits, opening: list[float] | None = None) -> None:
        """`opening` is for a loss whose gradient vanishes on what is learnt, and is whole on the rest, as DPO's does.

        It gets the run's first norms, below which the usual one is then never taken to fall.
        """
        self.limits, self.opening = limits, opening
        self.healthy: deque[float] = deque(maxlen=STEPS_IN_BASELINE)
        # Bad samples need not be in every batch, so a healthy step in between does not clear the record.
        self.recent: deque[tuple[int, float] | None] = deque(maxlen=3 * int(limits.patience))

    def usual(self) -> float:
        return max([statistics.median(self.healthy), *(self.opening or ())])

    def threshold(self) -> float:
        if len(self.healthy) < FEWEST_STEPS_IN_BASELINE:
            return self.limits.ceiling
        return min(self.limits.ceiling, max(HARMLESS_NORM, self.limits.factor * self.usual()))

    def add(self, step: int, norm: float) -> None:
        is_high = norm > self.threshold()
        self.recent.append((step, norm) if is_high else None)
        if not is_high:
            self.healthy.append(norm)
            if norm and self.opening is not None and len(self.opening) < FEWEST_STEPS_IN_BASELINE:
                self.opening.append(norm)

    @property
    def last_was_high(self) -> bool:
        return bool(self.recent) and self.recent[-1] is not None

    def explosion(self) -> str | None:
        high = [each for each in self.recent if each]
        if len(high) < self.limits.patience:
            return None
        norms = ", ".join(f"{norm:.3g} at step {step}" for step, norm in high)
        usual = f", and the usual norm {self.usual():.3g}" if self.healthy else ""
        return f"the gradient norm has exploded: {norms}. The limit is {self.threshold():.3g}{usual}"
