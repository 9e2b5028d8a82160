"""The device that a benchmark runs on, and the versions that its report names."""

import platform
from collections.abc import Sequence
from importlib import metadata

import torch

from logitless.bench.results import OURS, Report


def choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("device 'cuda' was asked for, but torch finds no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def empty_report(device: torch.device, packages: Sequence[str] = ("trl", "cut-cross-entropy")) -> Report:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", OURS, "liger-kernel", *packages):
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    if device.type == "cuda":
        return Report(torch.cuda.get_device_name(device), versions)
    return Report(f"{platform.machine()} CPU ({torch.get_num_threads()} threads)", versions)
