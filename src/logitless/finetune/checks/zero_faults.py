"""Known faults of DeepSpeed's ZeRO-1 and ZeRO-2. They are why a run can explode there and be fine under ZeRO-3."""

import dataclasses
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

from logitless.finetune.errors import InputError, brief
from logitless.finetune.findings import Finding, Findings, Place

NO_OVERLAP = "set `overlap_comm: false`"


@dataclasses.dataclass(frozen=True)
class Fault:
    """A warning where the fault needs bad luck as well, or where its first version is not known."""

    severity: Literal["error", "warning"]
    what: str
    needs: tuple[str, ...]
    since: str
    fixed: str
    way_out: str


NOT_INSTALLED = (
    "DeepSpeed is not installed here, so its version was not checked.",
    "Give the version that will train, as --deepspeed-version.",
)
FIRST_WITH_ULYSSES = "0.18.2"  # That accelerate can drive.
BUCKETS = ("overlap_comm", "contiguous_gradients")
ACCUMULATION = "gradient_accumulation_steps"
FAULTS = (
    Fault("error", "refills a gradient bucket while it is being reduced", BUCKETS, "0.8.0", "0.14.3", NO_OVERLAP),
    Fault("warning", "turns an infinite norm into NaN, which defeats clipping", (), "0.13.2", "0.16.6", "use ZeRO-3"),
    Fault("error", "stops alternating its two gradient buffers", BUCKETS, "0.17.2", "0.17.5", NO_OVERLAP),
    Fault("warning", "alternates its two gradient buffers only in part", BUCKETS, "0.17.5", "0.18.5", NO_OVERLAP),
    Fault("warning", "reuses reduction buffers too early", ("overlap_comm",), "0", "0.19.0", NO_OVERLAP),
    Fault("error", "counts only the last micro-batch", (ACCUMULATION,), "0.17.6", "0.18.3", "do not accumulate"),
    Fault(
        "error",
        "drops micro-batches under CPU offload",
        ("offload_optimizer", ACCUMULATION),
        "0.15.2",
        "0.19.0",
        "do not offload",
    ),
    Fault("warning", "has a race between streams", ("overlap_comm", "torch_compile"), "0", "0.19.3", NO_OVERLAP),
)


def check_deepspeed(
    settings: Mapping[str, Any],
    training: Mapping[str, Any],
    version: str | None,
    place_of: Callable[[str], Place],
    findings: Findings,
) -> None:
    """`version` is that of the machine that will train, if this is another."""
    zero = settings.get("zero_optimization")
    if not isinstance(zero, dict) or str(zero.get("stage")) not in ("1", "2"):
        return
    version = version or installed_version()
    if version is None:
        findings.warn("deepspeed-not-checked", place_of("stage"), *NOT_INSTALLED)
        return
    release, active = release_of(version), features(zero, settings, training)
    for fault in FAULTS:
        if Version(fault.since) <= release < Version(fault.fixed) and active.issuperset(fault.needs):
            needs = f" with {' and '.join(fault.needs)}" if fault.needs else ""
            message = f"ZeRO-{zero['stage']} of DeepSpeed {version}{needs} {fault.what}."
            fix = f"Upgrade DeepSpeed to {fault.fixed} or later, or {fault.way_out}."
            place = place_of(fault.needs[0] if fault.needs else "stage")
            findings.add(Finding(fault.severity, "deepspeed-fault", place, message, fix, token=fault.what))


def check_ulysses(version: str | None, place: Place, findings: Findings) -> None:
    version = version or installed_version()
    if version is None:
        findings.warn("deepspeed-not-checked", place, *NOT_INSTALLED)
    elif release_of(version) < Version(FIRST_WITH_ULYSSES):
        message = f"Ulysses needs DeepSpeed {FIRST_WITH_ULYSSES} or later, not {version}."
        findings.error("deepspeed-too-old", place, message, "Upgrade DeepSpeed, or choose another engine.")


def features(zero: Mapping[str, Any], settings: Mapping[str, Any], training: Mapping[str, Any]) -> set[str]:
    """Name the features that are on, given DeepSpeed's defaults for these two stages."""
    steps = (settings.get(ACCUMULATION), training.get(ACCUMULATION))
    offload = zero.get("offload_optimizer")
    is_on = {
        "overlap_comm": zero.get("overlap_comm"),
        "contiguous_gradients": zero.get("contiguous_gradients", True),
        "offload_optimizer": zero.get("cpu_offload")
        or (isinstance(offload, dict) and offload.get("device", "none") != "none"),
        ACCUMULATION: any(isinstance(count, int | float) and count > 1 for count in steps),
        "torch_compile": training.get("torch_compile"),
    }
    return {name for name, value in is_on.items() if value}


def installed_version() -> str | None:
    try:
        return metadata.version("deepspeed")
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> Version:
    try:
        return Version(Version(version).base_version)
    except InvalidVersion as error:
        raise InputError(f"{brief(version)} is not a version of DeepSpeed, such as 0.13.2.") from error
