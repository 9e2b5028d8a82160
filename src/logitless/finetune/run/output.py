"""The output folder: one run at a time has it, deletes only what a run wrote, and replaces a model by a whole one."""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.run import first_format
from logitless.finetune.run.arguments import checked_training
from logitless.finetune.run.checkpoints import (
    check_resumable,
    checkpoints_in,
    delete_checkpoint,
    latest_checkpoint,
    write_json,
)
from logitless.finetune.run.file_names import WEIGHTS, is_model_file

# Maps the name of each file that a run wrote to its stamps: two while one file is being replaced by another.
MANIFEST = ".logitless.json"
STAMPED_BYTES = 2**20
# It holds the lock, and the final model until all of it is written.
UNFINISHED = ".unfinished"


@contextlib.contextmanager
def writing(what: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # On a full disk torch, safetensors and tokenizers each raise their own kind.
        raise InputError(f"cannot write {what}: {str(error).strip() or repr(error)}") from error


def stamp(path: Path) -> str:
    """Tell a file from another of its name, and from itself once it has been edited."""
    if not path.is_file():
        return "folder"
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{zlib.crc32(file.read(STAMPED_BYTES)):08x}"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


class Output:
    def __init__(self, config: Config, overwrite: bool) -> None:
        self.config, self.folder, self.overwrite = config, config.output_dir, overwrite
        self.resume: bool | str | None = checked_training(config).get("resume_from_checkpoint")
        self.staging = self.folder / UNFINISHED / "model"
        self.lock = FileLock(self.folder / UNFINISHED / "lock", timeout=0)
        self.has_old_checkpoints, self.is_moving = overwrite, False

    def entries(self) -> list[Path]:
        return sorted(self.folder.iterdir()) if self.folder.is_dir() else []

    def written(self) -> list[Path]:
        """Return the files at the top of the folder that a run wrote, and that nobody has changed since."""
        try:
            stamps = dict(json.loads((self.folder / MANIFEST).read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return first_format.files_written(self.folder, list(filter(is_model_file, self.entries())))
        return [path for path in self.entries() if path.name in stamps and stamp(path) in stamps[path.name]]

    def has_model(self) -> bool:
        return any(WEIGHTS.fullmatch(path.name) for path in self.written())

    def check(self) -> None:
        """Refuse a run that could not write here, or that would destroy something. Change nothing."""
        self.check_writable()
        if not self.lock.is_locked and (self.folder / UNFINISHED).is_dir():
            self.acquire()
            self.lock.release()
        if self.resume and self.overwrite:
            raise InputError("--overwrite would delete what resume_from_checkpoint needs. Use only one of them.")
        written = self.written()
        saved = sorted([*written, *checkpoints_in(self.folder)], key=lambda path: not WEIGHTS.fullmatch(path.name))
        self.check_inputs(saved)
        if foreign := [path for path in self.entries() if is_model_file(path) and path not in written]:
            raise InputError(
                f"output_dir {self.folder} holds {foreign[0].name}, which no run wrote or which was edited. "
                "It is in the way of the new model, and is never deleted: move it, or choose another output_dir."
            )
        if saved and not self.overwrite and (why := self.why_not_continued()):
            raise InputError(
                f"output_dir {self.folder} already holds a model, or a part of one ({saved[0].name}). {why}. "
                "Otherwise choose another output_dir, or pass --overwrite to replace it."
            )
        if checkpoint := self.checkpoint():
            check_resumable(checkpoint)

    def check_writable(self) -> None:
        folder = self.folder.absolute()
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        try:
            tempfile.TemporaryFile(dir=existing).close()  # Permissions do not tell, least of all for root.
        except OSError as error:
            raise InputError(
                f"cannot write to output_dir {self.folder}: {existing} is not a writable folder."
            ) from error

    def check_inputs(self, replaced: list[Path]) -> None:
        config, folder = self.config, self.folder.resolve()
        names = [("model", str(config.adapter or ""))]
        names += [(key, getattr(config, key)) for key in ("model", "tokenizer", "eval_data", "chat_template")]
        names += [("data", source.path) for source in config.sources]
        for key, path in ((key, config.locate(name).resolve()) for key, name in names if name):
            is_source = key in ("model", "tokenizer") and path == folder
            if is_source or any(path.is_relative_to(folder / each.name) for each in replaced):
                raise InputError(
                    f"output_dir {self.folder} holds the {key} that this run starts from. Choose another output_dir."
                )

    def why_not_continued(self) -> str | None:
        if isinstance(self.resume, str):
            is_own = Path(self.resume).resolve().parent == self.folder.resolve()
            return None if is_own else "The checkpoint to resume from is not one of its own"
        if not self.resume:
            return "Pass --resume to continue that run"
        is_lost = self.has_model() and not latest_checkpoint(self.folder)
        return "It has no complete checkpoint to resume from" if is_lost else None

    def checkpoint(self) -> Path | None:
        """With `true` and no checkpoint yet, the run starts over: it may have been killed before its first."""
        if not isinstance(self.resume, str):
            return latest_checkpoint(self.folder) if self.resume else None
        # One that is named may come from another Trainer, which writes this file after the weights and the optimizer.
        if not Path(self.resume, "trainer_state.json").is_file():
            raise InputError(f"resume_from_checkpoint is set, but there is no complete checkpoint at {self.resume}.")
        return Path(self.resume)

    def acquire(self) -> None:
        with writing(self.folder):
            try:
                (self.folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
                self.lock.acquire()
            except Timeout as error:
                raise InputError(
                    f"another run is writing to output_dir {self.folder}. Wait for it, or choose another output_dir."
                ) from error

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. The system releases the lock of a process that is killed."""
        is_new = not self.folder.exists()
        self.acquire()
        try:
            self.check()  # Another run may have come and gone since the first look.
            yield
        finally:
            if not self.is_moving:  # Or the only whole copy of the new model may be in there.
                shutil.rmtree(self.folder / UNFINISHED, ignore_errors=True)
            self.lock.release()
            if is_new and not self.entries():
                self.folder.rmdir()

    def delete_old_checkpoints(self) -> None:
        """Make way for this run's, as late as can be, so that a run which fails early leaves the folder as it was."""
        for checkpoint in checkpoints_in(self.folder) if self.has_old_checkpoints else ():
            delete_checkpoint(checkpoint)
        self.has_old_checkpoints = False

    def empty_staging(self) -> Path:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(parents=True)
        return self.staging

    def record(self, files: list[Path]) -> None:
        stamps: dict[str, list[str]] = {}
        for path in files:
            stamps.setdefault(path.name, []).append(stamp(path))
        write_json(self.folder / MANIFEST, {"files": stamps})

    def move_in(self, *, replace: bool) -> list[str]:
        """Move the staged files into the folder, with `replace` in place of all that a run wrote before.

        Return a line for each file of the user's that had to make way.
        """
        old, lines = self.written(), []
        # The weights leave first and come last, since they are what makes a folder load.
        new = sorted(self.staging.iterdir(), key=lambda path: (bool(WEIGHTS.fullmatch(path.name)), path.name))
        for path in list(new):
            if (theirs := self.folder / path.name) not in old and os.path.lexists(theirs):
                if is_model_file(path):
                    aside = Path(tempfile.mkdtemp(prefix="kept-", dir=self.folder), path.name)
                    lines.append(f"{theirs} appeared during the run, and is now {theirs.rename(aside)}")
                else:
                    new.remove(path)  # The user's own licence, say.
        self.is_moving = True
        self.record([*old, *new])
        for path in sorted(old, key=lambda path: not WEIGHTS.fullmatch(path.name)) if replace else ():
            remove(path)
        for path in new:
            os.replace(path, self.folder / path.name)
        # A model card is for the user to fill in, so it is theirs from the start.
        self.record([path for path in self.written() if path.name != "README.md"])
        self.is_moving = False
        return lines
