"""Keep built data between runs, under a key of everything that went into it. Only its user can read it."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from logitless.finetune.errors import InputError

FORMAT = 2
CHECKSUMS = "checksums.json"


def cached(root: Path, inputs: Iterable[object], build: Callable[[Path], None]) -> tuple[Path, bool]:
    """Return the folder that `build` has filled, and whether it was there already.

    One process builds while the others wait. The folder gets its name once it is whole, so a killed build is not used.
    """
    user = os.getuid() if hasattr(os, "getuid") else None  # Users who share a cache_dir cannot share its entries.
    key = [FORMAT, user, code_digest(build.__module__), *inputs]
    folder = root / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    if is_whole(folder):
        return folder, True
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not is_whole(folder):
                fill(folder, build)
    except OSError as error:
        raise InputError(f"cannot write the samples to {root}: {error}. Set cache_dir in the config.") from error
    return folder, False


def fill(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    for old in (partial, folder):
        shutil.rmtree(old, ignore_errors=True)
    partial.mkdir(mode=0o700)
    try:
        build(partial)
        (partial / CHECKSUMS).write_text(json.dumps({path.name: checksum(path) for path in partial.iterdir()}))
        for path in partial.iterdir():
            make_private(path)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def make_private(path: Path) -> None:
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(path.stat().st_mode & 0o700)


def is_whole(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes())
        return all(checksum(folder / name) == value for name, value in checksums.items())
    except (OSError, ValueError):
        return False


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value


@functools.cache
def code_digest(module: str) -> str:
    return hashlib.sha256(ascii(sorted(imported_sources(module).items())).encode()).hexdigest()


def imported_sources(module: str) -> dict[str, str]:
    """Return the source of `module` and of each of ours that it imports, however indirectly and wherever it lies."""
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name in sources or importlib.util.find_spec(name) is None:
            continue
        sources[name] = inspect.getsource(importlib.import_module(name))
        for node in ast.parse(sources[name]).body:
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("logitless."):
                is_package = hasattr(importlib.import_module(node.module), "__path__")
                waiting += [f"{node.module}.{alias.name}" for alias in node.names] if is_package else [node.module]
    return sources
