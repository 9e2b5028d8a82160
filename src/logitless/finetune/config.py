"""Read the YAML config. `training` and `lora` are checked where their libraries are imported."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Literal

import yaml

from logitless.finetune.decoding import read_text
from logitless.finetune.errors import InputError, brief
from logitless.finetune.fields import checked_fields

REQUIRED = {"model": "a hub name or a folder", "data": "a JSON Lines file or a folder of text files"}
OFTEN_MISPLACED = ("output_dir", "learning_rate", "max_steps", "num_train_epochs", "seed", "bf16", "fp16", "deepspeed")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys of a config, as written."""

    model: str
    data: str
    tokenizer: str | None = None
    eval_data: str | None = None
    eval_fraction: float | None = None
    max_length: int = 1024
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    patch: bool = True
    lora: dict[str, Any] | None = None
    training: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    file: Path = dataclasses.field(kw_only=True)

    def locate(self, path: str) -> Path:
        """Paths are relative to the config, so that it means the same from any working directory."""
        return self.file.parent / os.path.expanduser(path)


class ConfigLoader(yaml.SafeLoader):
    """PyYAML's safe loader, but `1e-5` is a number, `010` is ten, and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{brief(key.value)} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


ConfigLoader.add_constructor("tag:yaml.org,2002:int", ConfigLoader.construct_integer)
ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_config(file: Path) -> Config:
    written = parse_yaml(file)
    for key in written:
        if key in OFTEN_MISPLACED:
            raise InputError(f"{file}: unknown key {key!r}. It belongs under training, indented.")
    values = checked_fields(written, Settings, str(file))
    for key, meaning in REQUIRED.items():
        if not values.get(key):
            raise InputError(f"{file}: the key {key!r} is missing. Set it to {meaning}.")
    if values.get("lora", {}) is None:
        # Taking a bare `lora:` for "no LoRA" would start a full fine-tune that nobody asked for.
        raise InputError(f"{file}: lora is empty. Write `lora: {{}}` for peft's defaults, or remove the key.")
    config = Config(file=file, **values)
    check_values(config)
    check_data_paths(config)
    return config


def parse_yaml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        values = yaml.load(text, ConfigLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{file}{line}: not valid YAML: {problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid YAML: {error}") from error
    if not isinstance(values, dict):
        found = "nothing" if values is None else brief(values)
        raise InputError(f"{file}: expected keys such as `model: ...` and `data: ...`, but found {found}.")
    return values


def check_values(config: Config) -> None:
    if config.max_length < 2:
        raise InputError(f"{config.file}: max_length must be at least 2, not {config.max_length}.")
    if config.eval_fraction is not None and not 0 <= config.eval_fraction < 1:
        raise InputError(f"{config.file}: eval_fraction must be at least 0 and below 1, not {config.eval_fraction}.")
    if config.eval_fraction is not None and config.eval_data is not None:
        raise InputError(f"{config.file}: give eval_data or eval_fraction, not both.")
    if config.dtype == "float16" and config.lora is None:
        raise InputError(
            f"{config.file}: dtype 'float16' is for LoRA only, since the optimizer's state underflows in it. "
            "For fp16 mixed precision, remove dtype and set `fp16: true` under training."
        )


def check_data_paths(config: Config) -> None:
    for key, path in (("data", config.data), ("eval_data", config.eval_data)):
        if path is not None and not (path and os.path.exists(config.locate(path))):
            raise InputError(
                f"{config.file}: {key} is {brief(path)}, but {os.path.abspath(config.locate(path))} does not exist. "
                "Paths are relative to the config."
            )
