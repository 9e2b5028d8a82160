"""Fine-tune SmolLM2-135M on the source of Python's asyncio, and evaluate on a file of it that is held out."""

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


if __name__ == "__main__":
    copy_sources()
    command = ["train", os.path.relpath(EXAMPLES / "demo.yaml"), "--overwrite"]
    print("$ logitless", *command, flush=True)
    raise SystemExit(main(command))
