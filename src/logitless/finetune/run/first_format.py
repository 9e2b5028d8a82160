"""Read the folders and checkpoints of the first release, which kept no list of its files and few of its settings."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

from logitless.finetune.model.pretrained import Pretrained
from logitless.finetune.model.weights import fingerprint
from logitless.finetune.run.checkpoints import engine_of, latest_checkpoint

COMPLETION_FIELDS = {"source", "prompt", "expected", "generated"}
OF_A_WHOLE_MODEL = ("config.json", "generation_config.json", "model.", "model-", "pytorch_model")


def files_written(folder: Path, model_files: list[Path]) -> list[Path]:
    """Return those of `model_files` that a run wrote, and its files that are written no longer."""
    arguments, completions = folder / "training_args.bin", folder / "completions.json"
    if not (folder / "trainer_state.json").is_file() or not (arguments.is_file() or latest_checkpoint(folder)):
        return []
    if (folder / "adapter_config.json").is_file():  # Then a whole model is one that the user has merged.
        model_files = [path for path in model_files if not path.name.startswith(OF_A_WHOLE_MODEL)]
    return [*model_files, *filter(Path.is_file, [arguments]), *filter(holds_completions, [completions])]


def holds_completions(file: Path) -> bool:
    try:
        return {frozenset(each) for each in json.loads(file.read_bytes())} == {frozenset(COMPLETION_FIELDS)}
    except (OSError, ValueError, TypeError):
        return False


def recorded_settings(checkpoint: Path) -> dict[str, Any]:
    """Return what Trainer's and peft's own files tell of a checkpoint's run."""
    settings = trainer_arguments(checkpoint / "training_args.bin") | {"engine": engine_of(checkpoint), "quantize": None}
    if (file := checkpoint / "adapter_config.json").is_file():
        lora = json.loads(file.read_bytes())
        settings |= {"lora": True} | {f"lora: {key}": value for key, value in lora.items()}
        if Path(base := lora.get("base_model_name_or_path") or "", "config.json").is_file():
            settings["model"] = fingerprint(Pretrained(base, f"cannot read {base}, the model of {checkpoint}"))
    elif (checkpoint / "config.json").is_file():
        settings["lora"] = False
    return settings


class Inert:
    """Stands for every class in a pickle, so that reading one runs none of its code."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return Inert


def trainer_arguments(file: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(file) as archive, archive.open(f"{file.stem}/data.pkl") as stream:
            values = vars(InertUnpickler(stream).load())
    except (OSError, KeyError, TypeError, zipfile.BadZipFile, pickle.UnpicklingError):
        return {}  # Trainer does not need the file either.
    # An enum is pickled as a call with its value or its name.
    choices = {key: str(values[key].arguments[-1]).lower() for key in ("optim", "lr_scheduler_type") if key in values}
    # In Trainer's arguments the seed is not that of the samples' order, which the seal has.
    return {key: value for key, value in values.items() if key != "seed"} | choices
