"""What a run found, and its form as JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

FLOOR = "floor"
OURS = "logitless"
NOT_REPLAYED = "not replayed"


@dataclass
class Row:
    """One contender at one setting. `problem` says why it has no time."""

    contender: str
    setting: str = ""
    ms: float | None = None
    floor_ratio: float | None = None
    peak_mib: float | None = None
    scratch_mib: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    samples_ms: list[float] = field(default_factory=list)
    problem: str | None = None
    loss: float | None = None
    """Of a training job's first step."""
    host_ms: float | None = None
    tokens: int | None = None
    """In a training step, without padding; or in the longest sequence that fits."""
    unavailable: bool = False
    """The problem is no failure: the contender does not apply to this device or shape."""
    gradient_norm: float | None = None
    """Of a training job's first step."""
    reserved_mib: float | None = None
    busy_ms: float | None = None
    """How long the GPU works in a step."""
    kernels_ms: dict[str, float] = field(default_factory=dict)
    """The kernels that take the most of that."""
    recording_s: float | None = None
    """The part of the warm-up that went into recording CUDA graphs."""
    warm_up_s: float | None = None
    """What the untimed steps took beyond their steady time: compiling, and recording graphs."""
    tokens_given: int | None = None
    tokens_computed: int | None = None
    """In a step, by the patch's report."""
    report: str = ""
    """The patch's report, as it prints."""


@dataclass
class Result:
    """One case at one shape."""

    case: str
    title: str
    shape: str
    dtype: str
    rows: list[Row]

    def best_rows(self) -> list[Row]:
        """Each contender once, at its fastest setting."""
        names = dict.fromkeys(row.contender for row in self.rows)
        groups = ([row for row in self.rows if row.contender == name] for name in names)
        return [min(group, key=lambda row: row.ms or float("inf")) for group in groups]


@dataclass
class Report:
    device: str
    versions: dict[str, str]
    results: list[Result] = field(default_factory=list)

    def machine(self) -> str:
        return ", ".join([self.device, *(f"{name} {version}" for name, version in self.versions.items())])

    def by_case(self) -> dict[str, list[Result]]:
        cases: dict[str, list[Result]] = {}
        for result in self.results:
            cases.setdefault(result.case, []).append(result)
        return cases


def save(report: Report, path: Path) -> None:
    path.write_text(json.dumps(asdict(report), indent=1, allow_nan=False) + "\n")


def load(path: Path) -> Report:
    try:
        data = json.loads(path.read_text())
        results = [Result(**{**item, "rows": [Row(**row) for row in item["rows"]]}) for item in data["results"]]
        return Report(data["device"], dict(data["versions"]), results)
    except OSError as error:
        raise ValueError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{str(path)!r} is not the JSON of a benchmark run: {error!r}") from error
