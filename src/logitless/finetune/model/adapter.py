"""Put a saved adapter on its base, whole. peft alone goes on with tensors left over, missing, or random."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from peft import get_peft_model, load_peft_weights
from safetensors import SafetensorError

from logitless.compat.deepspeed import full_shape
from logitless.finetune.errors import InputError, counted
from logitless.finetune.model.new_tokens import is_named
from logitless.finetune.model.weights import Tensors

# Where peft saves a whole table: as it is, under LoRA, and under trainable tokens.
TABLE_KEYS = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
ADAPTER_ERRORS = (OSError, ValueError, TypeError, LookupError, RuntimeError, ImportError, SafetensorError)


@contextlib.contextmanager
def loading_adapter(description: str) -> Iterator[None]:
    """Turn peft's errors into one line that opens with `description`."""
    try:
        yield
    except ADAPTER_ERRORS as error:
        raise InputError(f"{description}: {' '.join(' '.join(str(error).splitlines()[:2]).split())}") from error


def adapter_tensors(location: str) -> Tensors:
    return load_peft_weights(location, device="cpu")


@torch.no_grad()
def attached(base: Any, config: Any, location: str, tokens: int, is_trained: bool = False) -> Any:
    """Return `base` under the adapter at `location`, whose tokenizer has `tokens` tokens, or raise ValueError."""
    tensors, old_rows = adapter_tensors(location), full_shape(base.get_input_embeddings().weight)[0]
    grown = []
    if (rows := rows_wanted(base, config, tensors, tokens)) != old_rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
        for table in (base.get_input_embeddings(), base.get_output_embeddings()):
            table.weight[old_rows:] = torch.nan  # Until the adapter fills them in.
            grown.append(table.weight[old_rows:])
    width = full_shape(base.get_output_embeddings().weight)[1]
    config = dataclasses.replace(config, base_model_name_or_path=None, revision=None, inference_mode=not is_trained)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found .* adapter keys|.*tie_word_embeddings")  # Both are dealt with.
        model = get_peft_model(base, config)
        loaded = model.load_adapter(location, "default", is_trainable=is_trained, torch_device="cpu")
    if unused := [key for key in loaded.unexpected_keys if not is_tied_copy(key, tensors, loaded.unexpected_keys)]:
        raise ValueError(f"no module takes {counted(len(unused), 'tensor')}, such as {min(unused)}.")
    if missing := loaded.missing_keys:
        raise ValueError(f"it lacks {counted(len(missing), 'tensor')}, such as {min(missing)}.")
    if rows > old_rows and lacks_rows(model.eval(), range(old_rows, rows), width):
        raise ValueError("it was trained with new tokens, but does not hold all of their rows.")
    for weight in grown:  # Under the adapter's rows they are not read, but a check of the weights would stop at them.
        weight.nan_to_num_(0.0, torch.inf, -torch.inf)
    return model.eval()


def saved_tables(base: Any, tensors: Tensors) -> Tensors:
    """Return the embedding and the head, as far as an adapter's `tensors` have them whole."""
    tables = (base.get_input_embeddings(), base.get_output_embeddings())
    endings = [f"{name}.{key}" for name, module in base.named_modules() if module in tables for key in TABLE_KEYS]
    return {key: tensor for key, tensor in tensors.items() if is_named(key, endings)}


def lacks_rows(model: Any, new: range, width: int) -> bool:
    """Call both tables, since peft may keep a row in any of several places. `width` is that of the head's input."""
    embedded = model.get_input_embeddings()(torch.tensor(new, device=model.device))
    return bool(embedded.isnan().any() or model.get_output_embeddings()(embedded.new_ones(1, width)).isnan().any())


def rows_wanted(base: Any, config: Any, tensors: Tensors, tokens: int) -> int:
    """Return the size that the embedding had in training.

    A larger tokenizer does not prove that it grew: some have tokens for which their model never had a row.
    """
    sizes = list(map(len, saved_tables(base, tensors).values()))
    indices = getattr(config, "trainable_token_indices", None) or {}
    trained = [index for each in (indices.values() if isinstance(indices, dict) else [indices]) for index in each]
    rows = full_shape(base.get_input_embeddings().weight)[0]
    return max(sizes, default=tokens if max(trained, default=0) >= rows else rows)


def is_tied_copy(key: str, tensors: Tensors, unused: list[str]) -> bool:
    """Beside whole tables, peft saves a tied model's trained rows twice, and loads only the embedding's."""
    rows = {name: tensor for name, tensor in tensors.items() if name.endswith("trainable_tokens_delta")}
    return key in rows and any(tensor.equal(rows[key]) for name, tensor in rows.items() if name not in unused)
