"""What `engine` and `training.deepspeed` ask of Trainer. Nothing here starts an engine, so `check` can read it too."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from logitless.finetune.config import Config
from logitless.finetune.errors import InputError, brief
from logitless.finetune.findings import Place
from logitless.finetune.text_files import read_text

ZERO_STAGES = {"zero2": 2, "zero3": 3, "ulysses": 3}
# Left out of a DeepSpeed config, these would not follow `training`.
FROM_TRAINER = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}


def engine_arguments(config: Config) -> dict[str, Any]:
    """Fields of TrainingArguments."""
    if settings := deepspeed_settings(config):
        if config.engine == "fsdp" or config.training.get("fsdp"):
            raise InputError(f"{config.file}: both DeepSpeed and FSDP are asked for. Choose one.")
        return {"deepspeed": settings}
    # FSDP's options as text or as a list reach TrainingArguments as they are written.
    fsdp = config.training.get("fsdp") or config.engine == "fsdp"
    return {"fsdp": True} if fsdp is True else {}


def deepspeed_settings(config: Config) -> dict[str, Any] | None:
    file, given = deepspeed_file(config), config.training.get("deepspeed")
    if file is not None:
        given = read_deepspeed_file(file)
    elif isinstance(given, str):
        given = parse_deepspeed(given, config.file)
    if not given and config.engine not in ZERO_STAGES:
        return None
    settings = copy.deepcopy(FROM_TRAINER | (given if isinstance(given, dict) else {}))
    zero = settings.setdefault("zero_optimization", {})
    if not isinstance(zero, dict):
        raise InputError(f"{file or config.file}: zero_optimization must be a mapping, not {brief(zero)}.")
    stage = zero.setdefault("stage", ZERO_STAGES.get(config.engine, 0))
    if config.engine in ("zero2", "zero3") and stage != ZERO_STAGES[config.engine]:
        raise InputError(
            f"{config.file}: engine is {config.engine}, but the DeepSpeed config has stage {brief(stage)}."
        )
    if stage == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # Or the run would end with no model.
    return settings


def deepspeed_file(config: Config) -> Path | None:
    given = config.training.get("deepspeed")
    if not isinstance(given, str) or given.lstrip().startswith("{"):
        return None
    if not (path := config.locate(given)).exists():
        raise InputError(f"{config.file}: training: deepspeed is {brief(given)}, but {path} does not exist.")
    return path


def read_deepspeed_file(file: Path) -> dict[str, Any]:
    return parse_deepspeed(read_text(file), file)


def parse_deepspeed(text: str, file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: the DeepSpeed config is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{file}: the DeepSpeed config must be a JSON object, not {brief(settings)}.")
    return settings


def deepspeed_place(config: Config, key: str) -> Place:
    """Where `key` is written. It may be in either file."""
    files = list(filter(None, (deepspeed_file(config), config.file)))
    for file in filter(Path.is_file, files):
        for number, line in enumerate(read_text(file).split("\n"), start=1):
            if key in line.partition("#")[0]:
                return Place(str(file), number)
    return Place(str(files[0]))


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def check_engine_choice(config: Config) -> None:
    engine_arguments(config)
    if config.sequence_parallel is not None and config.engine != "ulysses":
        raise InputError(f"{config.file}: sequence_parallel is for `engine: ulysses`, but engine is {config.engine}.")
    if config.engine == "ulysses" and config.packing:
        raise InputError(
            f"{config.file}: under Ulysses attention takes no mask, so packed samples would see each other. "
            "Remove `packing`."
        )
