"""How transformers finds a model's files, and which of a checkpoint's tensors it loads into which weights."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from transformers.utils import cached_file


def optional_file(location: str, name: str, revision: str | None = None) -> str | None:
    """Return a file of a folder or a hub repository, or None if it has no such file."""
    return cached_file(location, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def weights_filled_by(names: Iterable[str], model: Any) -> dict[str, list[str]]:
    """Map each tensor name of a checkpoint to the keys of `model.state_dict()` that it fills, which may be none."""
    keys, prefix = model.state_dict().keys(), f"{model.base_model_prefix}."
    rename = renaming(model)

    def matches(name: str) -> list[str]:
        # A checkpoint may be of the decoder alone, or of a model around it.
        return [key for key in (name, prefix + name, name.removeprefix(prefix)) if key in keys][:1]

    return {name: [key for each in rename(name) for key in matches(each)] or matches(name) for name in names}


def renaming(model: Any) -> Callable[[str], list[str]]:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
    except ImportError:  # Before transformers 5 there were only regular expressions.
        patterns = getattr(model, "_checkpoint_conversion_mapping", None) or {}
        return lambda name: [re.sub(old, new, name) for old, new in patterns.items() if re.search(old, name)][:1]
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    targets = {source: rule.target_patterns for rule in converters for source in rule.source_patterns}

    def rename(name: str) -> list[str]:
        new, source = rename_source_key(name, renamings, converters)
        # A converter may split one tensor, as a fused qkv, among several weights.
        return [new] if source is None else [new.replace(targets[source][0], each) for each in targets[source]]

    return rename


def may_be_missing(key: str, model: Any) -> bool:
    return any(re.search(pattern, key) for pattern in getattr(model, "_keys_to_ignore_on_load_missing", None) or ())
