"""Resolve a config whose `model` is an adapter: the run loads that one's base, and goes on training it."""

import json
import os
from pathlib import Path
from typing import Any

from logitless.finetune.errors import InputError, brief

RECORD_KEY = "logitless"
"""Under this key of tokenizer_config.json, a run notes how it was made."""
INHERITED: dict[str, Any] = {"revision": None, "quantize": None, "chat_template_kwargs": {}}
"""The keys that an adapter's run hands on to a config without them, and the values that decline that."""


def continued_adapter(values: dict[str, Any], file: Path) -> dict[str, Any]:
    """Return the fields of `Config` that take the place of the written `values`. None do, for a whole model."""
    name = values["model"]
    folder = Path(os.path.abspath(file.parent / os.path.expanduser(name)))
    if not os.path.isfile(folder / "adapter_config.json"):
        if values.get("base"):
            raise InputError(f"{file}: base is for an adapter in a folder, which model {brief(name)} is not.")
        return {}
    stored = read_object(folder / "adapter_config.json")
    base = trainable_base(stored, values, f"{file}: model {brief(name)} is an adapter")
    revision = stored.get("revision") if base == stored.get("base_model_name_or_path") else None
    has_tokenizer, record = (folder / "tokenizer_config.json").is_file(), record_in(folder)
    variables = record.get("settings", {}).get("chat_template_kwargs", {})
    return {
        "adapter": folder,
        "model": base,
        "lora": stored,
        "tokenizer": values.get("tokenizer") or (str(folder) if has_tokenizer else None),
        "revision": values.get("revision", revision),
        "quantize": values.get("quantize", record.get("quantize")),
        "chat_template_kwargs": values.get("chat_template_kwargs", {} if values.get("chat_template") else variables),
    }


def trainable_base(stored: dict[str, Any], values: dict[str, Any], start: str) -> str:
    """Return the base of the adapter with the `stored` config, or refuse to train it. `start` opens each message."""
    if stored.get("peft_type") != "LORA":
        raise InputError(f"{start} of the type {brief(stored.get('peft_type'))}, and only LoRA can be trained on.")
    if stored.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(f"{start} for the task {brief(stored['task_type'])}, and not for a causal language model.")
    if "lora" in values:
        raise InputError(
            f"{start}, which goes on training with its own settings. Remove `lora` (--set lora=null), or for a new "
            "adapter, run `logitless merge` and name its result."
        )
    if given := values.get("base"):
        return given
    base = stored.get("base_model_name_or_path")
    if not base or not isinstance(base, str) or (os.path.isabs(base) and not os.path.isdir(base)):
        raise InputError(f"{start} whose base, {brief(base)}, is not there. Name it as `base`.")
    return base


def record_in(folder: Path) -> dict[str, Any]:
    file = folder / "tokenizer_config.json"
    return (read_object(file).get(RECORD_KEY) or {}) if file.is_file() else {}


def read_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
