"""Checkpoints that survive a kill at any moment.

Each rank writes its own files, and Trainer deletes the older checkpoint without waiting for the others. Here a
checkpoint counts once every rank has finished and it has been sealed, and only then does an older one go.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer

from logitless.finetune.errors import InputError

CHECKPOINT = re.compile(r"checkpoint-(\d+)")
SEAL = "complete.json"


class SealingTrainer(Trainer):
    def __init__(self, *, identity: dict[str, Any], **arguments: Any) -> None:
        """`identity` is what a run must share with this one to resume from its checkpoints."""
        super().__init__(**arguments)
        self.identity = identity

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if self.args.should_save:
            # A run that went back to an earlier checkpoint writes the later ones again.
            (folder / SEAL).unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            super()._save_checkpoint(*arguments, **options)
        finally:
            self.args.save_total_limit = limit
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            (folder / f"{SEAL}.partial").write_text(json.dumps(self.identity))
            os.replace(folder / f"{SEAL}.partial", folder / SEAL)
            rotate(folder, limit, self.state.best_model_checkpoint)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def checkpoints_in(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted((path for path in folder.glob("checkpoint-*") if CHECKPOINT.fullmatch(path.name)), key=step_of)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    if not limit or limit < 0:
        return
    older = [path for path in checkpoints_in(newest.parent) if step_of(path) < step_of(newest)]
    others = [path for path in older if best is None or path.name != Path(best).name]
    room = max(0, limit - 1 - (len(older) - len(others)))
    for path in others[: max(0, len(others) - room)]:
        delete(path)


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        (path / SEAL).unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def latest_checkpoint(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints_in(folder)) if (path / SEAL).is_file()), None)


def check_identity(checkpoint: Path, identity: dict[str, Any]) -> None:
    """Trainer skips as many batches as it had taken, which are other samples if the data or the batch has changed."""
    saved = json.loads((checkpoint / SEAL).read_text()) if (checkpoint / SEAL).is_file() else {}
    if changed := [
        f"{key} ({saved[key]}, now {value})" for key, value in identity.items() if saved.get(key, value) != value
    ]:
        raise InputError(
            f"{checkpoint} is from a run with another {', '.join(changed)}. Restore that, or set "
            "`ignore_data_skip: true` under training to go on from its weights with the data as it is now."
        )
