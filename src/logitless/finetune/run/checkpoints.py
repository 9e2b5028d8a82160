"""Checkpoints that survive a kill at any moment.

Each rank writes its own files, and Trainer deletes the older checkpoint without waiting for the others. Here a
checkpoint counts once every rank has finished and it has been sealed, and only then does an older one go.
"""

import contextlib
import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from logitless.finetune.errors import InputError
from logitless.finetune.run.file_names import is_checkpoint_file

CHECKPOINT = re.compile(r"checkpoint-(\d+)")
SEAL = "complete.json"
# The first format's seal has no number, and is only a mapping of three settings.
FORMAT = 2
# What each engine calls the optimizer's state.
OPTIMIZERS = {"none": "optimizer.pt", "FSDP": "optimizer[._][b0]*", "DeepSpeed": "global_step*"}
TORCH_FILES = (".pt", ".pth", ".bin")
STATE_FILES = (*TORCH_FILES, ".safetensors", ".distcp", "trainer_state.json")


def write_json(file: Path, value: Any) -> None:
    """Write all of the file or none of it."""
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    os.replace(partial, file)


def seal(checkpoint: Path, settings: dict[str, Any], others: set[str]) -> None:
    """Mark a checkpoint as complete. `others` are files in it that no run wrote."""
    write_json(
        checkpoint / SEAL, {"format": FORMAT, "settings": settings, "files": sorted(files_in(checkpoint) - others)}
    )


def unseal(checkpoint: Path) -> set[str]:
    """Prepare for a checkpoint to be written again, and return the files in it that no run wrote."""
    if not is_checkpoint(checkpoint):
        return files_in(checkpoint)
    # One that was cut short, or is of the first format or of another Trainer, has no list.
    written = listed_files(checkpoint) or list(filter(is_checkpoint_file, files_in(checkpoint)))
    (checkpoint / SEAL).unlink(missing_ok=True)
    return files_in(checkpoint) - set(written)


def read_seal(checkpoint: Path) -> dict[str, Any]:
    """Return nothing for a checkpoint of another Trainer."""
    if not (checkpoint / SEAL).is_file():
        return {}
    try:
        content = dict(json.loads((checkpoint / SEAL).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{checkpoint / SEAL} is damaged: {error}") from error
    if content.get("format", 1) > FORMAT:
        raise InputError(f"{checkpoint} was written by a later release of logitless. Upgrade to use it.")
    return content if "format" in content else {"format": 1, "settings": content}


def listed_files(checkpoint: Path) -> list[str]:
    try:
        return read_seal(checkpoint).get("files", [])
    except InputError:
        return []


def files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def is_checkpoint(path: Path) -> bool:
    """Tell a checkpoint, or the start of one, from a folder that only has such a name."""
    saved = (SEAL, "config.json", "pytorch_model_fsdp_0", *STATE_FILES)
    return (
        bool(CHECKPOINT.fullmatch(path.name))
        and path.is_dir()
        and any(name.endswith(saved) for name in os.listdir(path))
    )


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the oldest first."""
    return sorted(filter(is_checkpoint, folder.glob("checkpoint-*")), key=step_of)


def latest_checkpoint(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints_in(folder)) if (path / SEAL).is_file()), None)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    if not limit or limit < 0:
        return
    older = [path for path in checkpoints_in(newest.parent) if step_of(path) < step_of(newest)]
    others = [path for path in older if best is None or path.name != Path(best).name]
    room = max(0, limit - 1 - (len(older) - len(others)))
    for path in others[: max(0, len(others) - room)]:
        delete_checkpoint(path)


def delete_checkpoint(checkpoint: Path) -> None:
    """Delete all but the files that no run wrote."""
    if checkpoint.is_symlink():
        checkpoint.unlink()
    elif others := unseal(checkpoint):
        for name in files_in(checkpoint) - others:
            (checkpoint / name).unlink()
            with contextlib.suppress(OSError):
                (checkpoint / name).parent.rmdir()
    else:
        shutil.rmtree(checkpoint)


def engine_of(checkpoint: Path) -> str | None:
    return next((engine for engine, pattern in OPTIMIZERS.items() if any(checkpoint.glob(pattern))), None)


def check_resumable(checkpoint: Path) -> None:
    """Without a file, Trainer would start the optimizer, the schedule or the random numbers anew and say nothing."""
    engine, listed = engine_of(checkpoint), read_seal(checkpoint).get("files", [])
    needed = [*listed, "trainer_state.json", *([] if engine == "DeepSpeed" else ["scheduler.pt"])]
    if engine is None:
        fault = "it has no optimizer state, which was deleted or, with `save_only_model`, never saved"
    elif lost := [name for name in needed if name.endswith(STATE_FILES) and not (checkpoint / name).is_file()]:
        fault = f"{checkpoint / lost[0]} is missing"
    elif damaged := [name for name in sorted(listed or files_in(checkpoint)) if is_damaged(checkpoint / name)]:
        fault = f"{checkpoint / damaged[0]} is damaged or cut short"
    else:
        return
    raise InputError(
        f"cannot resume from {checkpoint}: {fault}. Name an earlier checkpoint as resume_from_checkpoint, "
        "or start a new run with --overwrite or another output_dir."
    )


def is_damaged(file: Path) -> bool:
    """Each of these formats can tell that its end is missing."""
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.name == "trainer_state.json":
            json.loads(file.read_bytes())
    except (SafetensorError, ValueError):
        return True
    return file.suffix in TORCH_FILES and not zipfile.is_zipfile(file)
