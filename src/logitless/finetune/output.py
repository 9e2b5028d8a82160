"""Keep a run from overwriting an earlier one by accident."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError

CHECKPOINT = re.compile(r"checkpoint-\d+")
WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# Left behind by an earlier run, these would change how the new model loads.
COMPANIONS = ("adapter_config.json", "config.json", "generation_config.json", "chat_template.jinja")


def check_output(config: Config, args: Any, overwrite: bool) -> None:
    folder = Path(args.output_dir)
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"cannot write to output_dir {folder}: {existing} is not a writable folder.")
    saved = saved_models(folder)
    if args.resume_from_checkpoint:
        if overwrite:
            raise InputError("--overwrite would delete what resume_from_checkpoint needs. Use only one of them.")
    elif saved and not overwrite:
        raise InputError(
            f"output_dir {folder} already holds a model ({saved[0].name}). Choose another output_dir, "
            "pass --overwrite to delete it, or set `resume_from_checkpoint: true` under training."
        )
    replaced = [folder, *saved] if overwrite else [folder]
    if config.locate(config.model).resolve() in [path.resolve() for path in replaced]:
        raise InputError(f"output_dir {folder} holds the model that this run starts from. Choose another output_dir.")


def checkpoint_to_resume(args: Any) -> str | None:
    wanted = args.resume_from_checkpoint
    if not wanted:
        return None
    candidates = saved_models(Path(args.output_dir)) if wanted is True else [Path(wanted)]
    # Trainer writes this file after the weights and the optimizer, so a save that was cut short lacks it.
    complete = [path for path in candidates if (path / "trainer_state.json").is_file()]
    if not complete:
        place = args.output_dir if wanted is True else wanted
        raise InputError(f"resume_from_checkpoint is set, but there is no complete checkpoint at {place}.")
    return str(max(complete, key=lambda path: (len(path.name), path.name)))


def saved_models(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if WEIGHTS.fullmatch(path.name) or CHECKPOINT.fullmatch(path.name)]


class Overwrite(TrainerCallback):
    """Clears the output after the first step, so that a run which cannot start, for memory say, deletes nothing."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 1:
            if args.should_save:
                clear_output(Path(args.output_dir))
            PartialState().wait_for_everyone()  # The others may be about to write a checkpoint.


def clear_output(folder: Path) -> None:
    """Delete an earlier run's model and checkpoints, and none of the user's other files."""
    saved = saved_models(folder)
    companions = [folder / name for name in COMPANIONS] if saved else []
    for path in saved + companions:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
