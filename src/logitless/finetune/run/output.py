"""The output folder: no run overwrites an earlier one by accident, and none leaves half a model there."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.run.checkpoints import checkpoints_in, delete, latest_checkpoint

WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# A run writes these too. Left behind by an earlier one, they would change how the new model loads.
COMPANIONS = (
    *("adapter_config.json", "config.json", "generation_config.json", "training_args.bin", "trainer_state.json"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"),
    *("vocab.json", "merges.txt", "tokenizer.model", "curves.png", "completions.json"),
)
# It is there from a run's first step to its end, and the final model is written into it first.
UNFINISHED = ".unfinished"


def check_output(config: Config, resume: bool | str | None, overwrite: bool) -> None:
    folder = config.output_dir
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"cannot write to output_dir {folder}: {existing} is not a writable folder.")
    saved = saved_files(folder)
    if resume and overwrite:
        raise InputError("--overwrite would delete what resume_from_checkpoint needs. Use only one of them.")
    if saved and not overwrite and not is_continued(folder, resume):
        why = "It has no complete checkpoint to resume from" if resume is True else "Pass --resume to continue that run"
        raise InputError(
            f"output_dir {folder} already holds a model, or a part of one ({saved[0].name}). "
            f"{why if not isinstance(resume, str) else 'The checkpoint to resume from is not one of its own'}. "
            "Otherwise choose another output_dir, or pass --overwrite to delete it."
        )
    replaced = [folder, *saved] if overwrite else [folder]
    if config.locate(config.model).resolve() in [path.resolve() for path in replaced]:
        raise InputError(f"output_dir {folder} holds the model that this run starts from. Choose another output_dir.")


def is_continued(folder: Path, resume: bool | str | None) -> bool:
    if isinstance(resume, str):
        return Path(resume).resolve().parent == folder.resolve()
    return bool(resume) and (latest_checkpoint(folder) is not None or (folder / UNFINISHED).exists())


def checkpoint_to_resume(folder: Path, resume: bool | str | None) -> Path | None:
    """With `true` and no checkpoint yet, the run starts over: it may have been killed before its first."""
    if not isinstance(resume, str):
        return latest_checkpoint(folder) if resume else None
    # One that is named may come from another Trainer, which writes this file after the weights and the optimizer.
    if not Path(resume, "trainer_state.json").is_file():
        raise InputError(f"resume_from_checkpoint is set, but there is no complete checkpoint at {resume}.")
    return Path(resume)


def saved_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    weights = [path for path in paths if WEIGHTS.fullmatch(path.name)]
    return [*weights, *checkpoints_in(folder), *(path for path in paths if path.name in COMPANIONS)]


class Claim(TrainerCallback):
    """Takes the folder after the first step, so that a run which cannot start, for memory say, deletes nothing."""

    def __init__(self, overwrite: bool) -> None:
        self.overwrite, self.is_claimed = overwrite, False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.is_claimed:
            return
        self.is_claimed = True
        if args.should_save:
            Path(args.output_dir, UNFINISHED).mkdir(parents=True, exist_ok=True)
            for path in saved_files(Path(args.output_dir)) if self.overwrite else ():
                delete(path)
        PartialState().wait_for_everyone()  # The others may be about to write a checkpoint.


def save_model(trainer: Any) -> None:
    folder = Path(trainer.args.output_dir)
    staging = folder / UNFINISHED / "model"
    if trainer.args.should_save:
        shutil.rmtree(staging, ignore_errors=True)
    trainer.accelerator.wait_for_everyone()
    if trainer.is_fsdp_enabled:
        # With a sharded state dict, `save_model` writes nothing.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(str(staging), _internal_call=True)
    trainer.save_state()
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        trainer.model.generation_config.save_pretrained(staging)  # peft saves none.
        # The weights go last, since they are what makes a folder load. peft's model card leaves the user's alone.
        for path in sorted(staging.iterdir(), key=lambda path: (bool(WEIGHTS.fullmatch(path.name)), path.name)):
            if path.name != "README.md" or not (folder / path.name).exists():
                if path.is_dir():
                    delete(folder / path.name)
                os.replace(path, folder / path.name)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()


def release(args: Any) -> None:
    if args.should_save:
        shutil.rmtree(Path(args.output_dir, UNFINISHED), ignore_errors=True)
