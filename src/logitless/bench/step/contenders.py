"""Who trains a job, written as `KIND` or `KIND:option=value:option=value`."""

import ast
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from logitless.bench.results import OURS
from logitless.bench.step.jobs import choose_jobs

DEFAULT_KINDS = (OURS, "stock", "liger", "compile", f"{OURS}-fp8")
KINDS = (*DEFAULT_KINDS, "liger-best", "compile-fp8")
# In `bench head`, the fastest `chunk_mem_const` at the 7B and 8B shapes, and within 4% of it at the others.
LIGER_BEST_CHUNKS = 16


@dataclass(frozen=True)
class Contender:
    name: str
    """As written, less its `jobs`."""
    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    """For `logitless.patch`, or for the forward of Liger's model."""
    tree: Path | None = None
    """The folder of another `logitless` package, to measure in place of this one."""
    jobs: tuple[str, ...] | None = None
    """The only jobs that it runs."""
    flatten: bool = False
    """Whether a padded batch is joined into one row, for variable-length attention."""
    checkpointing: bool | None = None
    """In place of the job's."""
    cap: float | None = None
    """The GiB that the GPU's allocator may reserve."""
    warmup: int | None = None
    """The number of untimed passes."""

    @property
    def library(self) -> str:
        return self.kind.partition("-")[0]

    def runs(self, job: str) -> bool:
        return self.jobs is None or job in self.jobs


def parse_contender(text: str) -> Contender:
    kind, *written = text.split(":")
    if kind not in KINDS:
        raise ValueError(f"unknown contender {kind!r}: choose from {', '.join(KINDS)}")
    name = ":".join([kind, *(each for each in written if not each.startswith("jobs="))])
    options = {f"{OURS}-fp8": {"precision": "fp8"}, "liger-best": {"chunk_mem_const": LIGER_BEST_CHUNKS}}.get(kind, {})
    contender = Contender(name, kind, options, flatten=kind.startswith(("liger", "compile")))  # type: ignore[arg-type]
    for each in written:
        key, _, value = each.partition("=")
        if not key or not value:
            raise ValueError(f"contender {text!r}: write an option as name=value, not {each!r}")
        try:
            contender = _with_option(contender, key, value)
        except ValueError as error:
            raise ValueError(f"contender {text!r}: {error}") from error
    return contender


def is_under_test(name: str) -> bool:
    """Tell whether a row is this very logitless's, whose failure fails the command."""
    return name.startswith(OURS) and not is_other_tree(name)


def is_other_tree(name: str) -> bool:
    return ":tree=" in name


def _with_option(contender: Contender, key: str, text: str) -> Contender:
    value = _literal(text)
    if key == "jobs":
        return replace(contender, jobs=tuple(choose_jobs(text.split("+"))))
    if key in ("flatten", "checkpointing"):
        if not isinstance(value, bool):
            raise ValueError(f"{key} must be True or False, not {text!r}")
        return replace(contender, **{key: value})  # type: ignore[arg-type]
    if key == "cap":
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"cap must be a positive number of GiB, not {text!r}")
        return replace(contender, cap=value)
    if key == "warmup":
        if type(value) is not int or value < 1:
            raise ValueError(f"warmup must be a number of passes, at least 1, not {text!r}")
        return replace(contender, warmup=value)
    if contender.library == OURS and key == "tree":
        return replace(contender, tree=_package_in(text))
    if contender.library == OURS and key == "layers" and isinstance(value, str):
        value = value.split("+")
    if contender.library == OURS or (contender.library == "liger" and key == "chunk_mem_const"):
        return replace(contender, options=contender.options | {key: value})
    raise ValueError(f"{contender.kind} has no option {key!r}")


def _literal(text: str) -> Any:
    """Read a Python literal, with its keywords in any case. Anything else, such as `22GiB`, stays text."""
    try:
        return ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (ValueError, SyntaxError):
        return text


def _package_in(tree: str) -> Path:
    root = Path(tree).expanduser().resolve()
    for package in (root / "src" / OURS, root / OURS):
        if (package / "__init__.py").is_file():
            return package
    raise ValueError(f"{tree!r} is no source tree: it has neither src/{OURS} nor {OURS}")
