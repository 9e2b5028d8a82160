"""Keep built data between runs, under a key of everything that went into it."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from logitless.finetune.errors import InputError


def cached(root: Path, inputs: Iterable[object], build: Callable[[Path], None]) -> tuple[Path, bool]:
    """The folder that `build` has filled, and whether it was there already.

    One process builds while the others wait. The folder gets its name once it is whole, so a killed build is not used.
    """
    package = Path(__file__).parent
    code = [path.read_bytes() for path in sorted([*package.glob("*.py"), *package.parent.glob("*.py")])]
    folder = root / hashlib.sha256(ascii([*inputs, *code]).encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder, True
    partial = folder.with_suffix(".partial")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write the samples to {root}: {error}. Set cache_dir in the config.") from error
    return folder, False
