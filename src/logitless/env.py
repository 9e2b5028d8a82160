"""What `logitless env` prints: versions, devices, and the route that the fused head takes on each."""

import platform
from importlib import metadata

import torch

from logitless.ops.head.routes import choose_route

PACKAGES = ("logitless", "torch", "triton", "transformers", "accelerate", "peft", "datasets", "trl", "deepspeed")
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
HIDDEN_SIZE = 4096


def describe() -> str:
    lines = ["Versions", *(f"  {name:<14}{version}" for name, version in versions().items())]
    lines += ["", f"Devices, and the route for each dtype at hidden size {HIDDEN_SIZE}"]
    for device, description in devices().items():
        lines.append(f"  {device}: {description}")
        for dtype in DTYPES:
            choice = choose_route(device, dtype, HIDDEN_SIZE)
            lines.append(f"    {str(dtype).removeprefix('torch.'):<10}{choice.name:<9}{choice.reason}")
    return "\n".join(lines)


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform()}
    found |= {package: installed_version(package) for package in PACKAGES}
    if torch.version.hip:
        return found | {"rocm": torch.version.hip}
    return found | {"cuda": torch.version.cuda or "not in this build of torch"}


def devices() -> dict[torch.device, str]:
    found = {torch.device("cpu"): f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        found[torch.device("cuda", index)] = (
            f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        )
    if torch.backends.mps.is_available():
        found[torch.device("mps")] = "Apple GPU"
    return found
