"""Teach SmolLM2-135M to fill in the middle, from the source of Python's asyncio, with one file of it held out."""

import asyncio
import os
import shutil
from pathlib import Path

from logitless.cli import main

EXAMPLES = Path(__file__).resolve().parent
OUT = EXAMPLES.parent / "out" / "demo"
HELD_OUT = "subprocess.py"


def copy_sources() -> None:
    for part in ("train", "eval"):
        shutil.rmtree(OUT / part, ignore_errors=True)
        (OUT / part).mkdir(parents=True)
    for source in Path(asyncio.__file__).parent.glob("*.py"):
        shutil.copyfile(source, OUT / ("eval" if source.name == HELD_OUT else "train") / source.name)


def run(command: str, *flags: str) -> int:
    arguments = [command, os.path.relpath(EXAMPLES / "demo.yaml"), *flags]
    print("$ logitless", *arguments, flush=True)
    return main(arguments)


if __name__ == "__main__":
    copy_sources()
    raise SystemExit(run("check") or run("train", "--overwrite"))
