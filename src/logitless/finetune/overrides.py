"""Apply `--set KEY=VALUE` to a config as it was written, so that the result gets every check that a file gets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from logitless.finetune.config import OFTEN_MISPLACED, Config, check_data_paths, config_from
from logitless.finetune.errors import InputError, brief
from logitless.finetune.model.earlier_adapter import INHERITED
from logitless.finetune.yaml_files import ConfigLoader, parse_yaml

NOT_TEXT = ("bool", "int", "float", "null")


def read_overridden(file: Path, assignments: Sequence[str], engine: str | None = None) -> Config:
    written = overridden(parse_yaml(file), [*assignments, *([f"engine={engine}"] if engine else [])])
    try:
        config = config_from(written, file)
        check_data_paths(config)
    except InputError as error:
        raise InputError(f"{error} (That is after --set.)" if assignments else str(error)) from error
    return config


def overridden(written: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        where, path = f"--set {brief(assignment)}", key.split(".")
        if not text or not all(path):
            raise InputError(f"{where}: expected KEY=VALUE, such as training.max_steps=10.")
        if key.lower() in OFTEN_MISPLACED:
            raise InputError(f"{where}: the key is training.{key.lower()}.")
        value = parsed(text, where)
        written = assigned(written, path, value, where)
        if value is None and len(path) == 1:
            del written[key]
            written |= {key: INHERITED[key.lower()]} if key.lower() in INHERITED else {}
    return written


def parsed(text: str, where: str) -> Any:
    """Read a list, a mapping, a quoted text, a number, a flag or null as YAML does. All else is text, even `*.py`."""
    tag = ConfigLoader("").resolve(yaml.ScalarNode, text, (True, False))
    if not (text[0] in "[{'\"" or tag.endswith(NOT_TEXT)):
        return text
    try:
        return yaml.load(text, ConfigLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid YAML: {getattr(error, 'problem', error)}.") from error


def assigned(section: dict[str, Any], path: list[str], value: Any, where: str) -> dict[str, Any]:
    """Return a copy of `section` with `value` at `path`. A config's keys may be in any case."""
    name, *deeper = path
    spelt = next((key for key in section if str(key).lower() == name.lower()), name)
    if deeper:
        inner = section.get(spelt)
        if not isinstance(inner, dict | bool | None):  # `guard: true` is that section with its defaults.
            raise InputError(f"{where}: {name} is {brief(inner)}, which has no keys. Set the whole of it.")
        value = assigned(inner if isinstance(inner, dict) else {}, deeper, value, where)
    return {key: each for key, each in section.items() if key != spelt} | {name: value}
