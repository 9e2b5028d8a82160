"""A model's generation config, and the tokens at which it stops."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from logitless.compat.wrapping import rebound
from logitless.finetune.model.pretrained import Pretrained


def generation_config_of(source: Pretrained) -> GenerationConfig:
    generation = source.load(GenerationConfig)
    vars(generation).pop("trust_remote_code", None)  # Some versions keep it as a setting.
    return generation


def stops_of(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(dict.fromkeys(ids))


def add_stops(model: Any, ids: list[int]) -> list[int]:
    """Add `ids` to the tokens at which `generate` stops, and return those that are new."""
    if getattr(model, "generation_config", None) is None:  # A model with code of its own may have none.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    known = stops_of(model)
    if new := [index for index in ids if index not in known]:
        model.generation_config.eos_token_id = [*known, *new]
    return new


def without_generation_config(model: Any) -> AbstractContextManager[None]:
    """transformers will not save every generation config that it loads, as one with an unused temperature."""
    return rebound(model, "generation_config", GenerationConfig())


def write_generation_config(generation: GenerationConfig, folder: Path) -> None:
    values = json.loads(generation.to_json_string())
    # The private ones would have it rebuilt from the model's config.
    public = {key: value for key, value in values.items() if not key.startswith("_")}
    (folder / "generation_config.json").write_text(json.dumps(public, indent=2) + "\n")
