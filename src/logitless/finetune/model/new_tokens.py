"""Give a new or untrained token an embedding row that is of ordinary size and unlike any other, and let it train.

A row is the mean of the rows of the pieces that spell its token, so under a tied head its logit starts out among
theirs. Markers share most of their pieces, and seeded noise sets them apart.
"""

import contextlib
import dataclasses
import re
from typing import Any

import torch

from logitless.compat.deepspeed import is_gathered

# Of the median norm. A normalisation layer divides a row's gradient by the row's size.
NEAR_ZERO = 0.02
# As a share of the rows' own spread. Trained tokens lie 0.3 to 0.9 of it from their nearest neighbour.
NOISE = 0.3
ROWS_FOR_STATISTICS = 4096


@dataclasses.dataclass(frozen=True)
class NewRows:
    """Token ids for the input embedding and for an untied head."""

    input: tuple[int, ...] = ()
    output: tuple[int, ...] = ()


def tables_of(model: Any, rows: NewRows) -> list[tuple[Any, tuple[int, ...]]]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    untied = [(head, rows.output)] if head is not None and head.weight is not embedding.weight else []
    return [(module, ids) for module, ids in [(embedding, rows.input), *untied] if ids]


def write_rows(model: Any, tokenizer: Any, rows: NewRows) -> None:
    if max((*rows.input, *rows.output), default=-1) >= model.config.get_text_config().vocab_size:
        # To the tokenizer's size exactly, which is what peft restores when it loads an adapter.
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for module, ids in tables_of(model, rows):
        with gathered(module.weight), torch.no_grad():
            weight = module.weight
            ordinary = weight[:: max(1, len(weight) // ROWS_FOR_STATISTICS)].float()
            ordinary = ordinary[ordinary.isfinite().all(1)]
            centre, spread = ordinary.mean(0), ordinary.std(0)
            for index in ids:
                pieces = [piece for piece in pieces_of(index, tokenizer) if piece < len(weight) and piece not in ids]
                noise = torch.randn(weight.shape[1], generator=torch.Generator().manual_seed(index)).to(weight.device)
                weight[index] = (weight[pieces].float().mean(0) if pieces else centre) + NOISE * spread * noise


def are_all_new_rows(model: Any, rows: NewRows, old_size: int) -> bool:
    """Tell whether `rows` are all that a resize from `old_size` has added to the model."""
    added = set(range(old_size, model.config.get_text_config().vocab_size))
    has_new_biases = bool(added) and getattr(model.get_output_embeddings(), "bias", None) is not None
    return not has_new_biases and all(added.issubset(ids) for _, ids in tables_of(model, rows))


def pieces_of(index: int, tokenizer: Any) -> list[int]:
    words = re.findall(r"[^\W_]+|\S", tokenizer.decode([index]))
    return [piece for word in words for piece in tokenizer.encode(word, add_special_tokens=False)]


def gathered(weight: Any) -> contextlib.AbstractContextManager[Any]:
    if not is_gathered(weight):
        return contextlib.nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters([weight], modifier_rank=0)


def training_rows(lora: Any, model: Any, rows: NewRows) -> Any:
    """Return `lora` with the new rows among peft's trainable tokens, which an adapter saves and restores."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    whole = [table for table in (embedding, head) if table and is_named(names[table], lora.modules_to_save or ())]
    if rows.input and len(whole) == 1 and head is not None and head.weight is embedding.weight:
        # peft would untie them, and the other table's new rows would neither train nor be saved.
        return dataclasses.replace(lora, ensure_weight_tying=True)
    given = lora.trainable_token_indices or {}
    given = given if isinstance(given, dict) else {names[embedding]: given}
    indices = {next((name for name in names.values() if is_named(name, [key])), key): ids for key, ids in given.items()}
    for module, ids in tables_of(model, rows):
        # A module that is saved whole trains its rows and keeps them as it is.
        if not is_named(names[module], lora.modules_to_save or ()):
            indices[names[module]] = sorted({*indices.get(names[module], ()), *ids})
    return dataclasses.replace(lora, trainable_token_indices=indices or None)


def is_named(name: str, endings: Any) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)
