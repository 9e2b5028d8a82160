"""What `engine` and `training.deepspeed` ask of Trainer. Nothing here starts an engine, so `check` can read it too."""

import copy
import functools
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

# Trainer refuses a value of DeepSpeed's that differs from its own.
SHARED_VALUES = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}


def engine_arguments(config: Config) -> dict[str, Any]:
    """Return the fields of TrainingArguments that choose the engine."""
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
    given = dict(given) if isinstance(given, dict) else {}
    # DeepSpeed reads the older name only if the newer is absent, and Trainer never does.
    if "bfloat16" in given and given.setdefault("bf16", given["bfloat16"]) != given.pop("bfloat16"):
        raise InputError(f"{file or config.file}: bf16 and bfloat16 are one setting, but differ. Remove one.")
    settings: dict[str, Any] = copy.deepcopy(FROM_TRAINER | given)
    for key in ("bf16", "fp16"):
        if not isinstance(settings[key], dict):
            raise InputError(
                f"{file or config.file}: {key} must be a mapping with `enabled`, not {brief(settings[key])}."
            )
        settings[key].setdefault("enabled", "auto")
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


def value_at(settings: Any, path: str) -> Any:
    """Return the value at a dotted path, or None if it is left to Trainer."""

    def inside(node: Any, key: str) -> Any:
        node = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        return node.get(key) if isinstance(node, dict) else None

    value = functools.reduce(inside, path.split("."), settings)
    return None if value == "auto" else value


def with_deepspeeds_values(config: Config, training: dict[str, Any]) -> dict[str, Any]:
    """Return `training` with the values that only the DeepSpeed config sets."""
    settings, training = deepspeed_settings(config), dict(training)
    for path, key in SHARED_VALUES.items():
        value = value_at(settings, path)
        if value is None or (key == "max_steps" and "num_train_epochs" in training and key not in training):
            continue
        if training.setdefault(key, value) != value:
            raise InputError(
                f"{config.file}: {key} is {brief(training[key])}, but the DeepSpeed config has {path} "
                f'{brief(value)}. Remove one, or set DeepSpeed\'s to "auto".'
            )
    return training


def with_deepspeeds_batch(config: Config, training: dict[str, Any], processes: int | None) -> dict[str, Any]:
    """Return `training` with the batch size and accumulation that make up DeepSpeed's `train_batch_size`.

    With `processes` unknown, it only refuses what no number of them would mend.
    """
    total = value_at(deepspeed_settings(config), "train_batch_size")
    if total is None:
        return training
    keys = ("per_device_train_batch_size", "gradient_accumulation_steps")
    size, steps = (training.get(key) for key in keys)
    known = (size or 1) * (steps or 1) * (processes or 1)
    if type(total) is not int or total < 1 or total % known or (size and steps and processes and total != known):
        given = [f"{key} {training[key]}" for key in keys if key in training]
        given += [f"{processes} process(es)"] if processes else []
        raise InputError(
            f"{config.file}: the DeepSpeed config has train_batch_size {brief(total)}, which does not follow from "
            f'{" and ".join(given) or "any batch"}. Set it to "auto".'
        )
    # As in DeepSpeed, the batch takes what is left unless it is given.
    return training if size and steps else training | {keys[bool(size)]: total // known}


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
    """Find where `key` is written. It may be in either file."""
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
