"""A model's embedding tables, read in blocks from its checkpoint or from memory."""

import dataclasses
import functools
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from logitless.compat.deepspeed import is_gathered
from logitless.finetune.errors import InputError
from logitless.finetune.model.pretrained import Pretrained
from logitless.finetune.model.weights import CHECKPOINTS, READ_ERRORS, load_pickled, tensor_files

ROWS_PER_BLOCK = 4096

Rows = Callable[[int, int], torch.Tensor]
"""Gives a table's rows from a start to a stop."""


class UnreadableTableError(InputError):
    """transformers may still load it, by renaming or converting the checkpoint's tensors."""


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    rows: int
    read: Rows

    def blocks(self) -> Iterator[torch.Tensor]:
        for start in range(0, self.rows, ROWS_PER_BLOCK):
            yield self.read(start, min(start + ROWS_PER_BLOCK, self.rows)).detach().float().cpu()


@dataclasses.dataclass(frozen=True)
class Embeddings:
    input: Table
    output: Table | None  # None if the head is tied to the input.


def empty_model(source: Pretrained) -> Any:
    """Build the model's modules with no weights."""
    architecture = source.load(AutoConfig)
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(architecture, trust_remote_code=source.trust_remote_code)
    except (ValueError, ImportError) as error:
        raise source.refusal(error) from error


def stored_embeddings(model: Any, source: Pretrained) -> Embeddings:
    """`model` is the empty one, before any adapter."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = embedding.weight.shape[0]
    if head is None or head.weight is embedding.weight:
        # A checkpoint keeps a tied weight under either name.
        return Embeddings(
            stored_table([names[each] for each in (embedding, head) if each is not None], rows, source), None
        )
    return Embeddings(
        stored_table([names[embedding]], rows, source), stored_table([names[head]], head.weight.shape[0], source)
    )


def stored_table(names: list[str], rows: int, source: Pretrained) -> Table:
    @functools.cache
    def opened() -> tuple[str, Rows]:
        """Open the file at the first read, which a skipped check never makes."""
        file, key = locate(names, source)
        return key, rows_in(file, key)

    def read(start: int, stop: int) -> torch.Tensor:
        try:
            key, stored = opened()
            block = stored(start, stop)
        except READ_ERRORS as error:
            raise source.refusal(error) from error
        if len(block) != stop - start:
            raise source.refusal(f"its config gives {rows:,} embedding rows, but {key} has {start + len(block):,}.")
        return block

    return Table(names[0].removesuffix(".weight"), rows, read)


def rows_in(file: str, key: str) -> Rows:
    if file.endswith(".bin") and not zipfile.is_zipfile(file):
        weight = load_pickled(file)[key]  # torch's first format can only be read whole.
        return lambda start, stop: weight[start:stop]
    return functools.partial(mapped_rows, file, key)


def mapped_rows(file: str, key: str, start: int, stop: int) -> torch.Tensor:
    """Open the file for each block, so that the pages of the last are unmapped."""
    if file.endswith(".bin"):
        return load_pickled(file)[key][start:stop].clone()
    with safe_open(file, "pt") as weights:
        return weights.get_slice(key)[start:stop]


def locate(names: list[str], source: Pretrained) -> tuple[str, str]:
    """Return the file and the key of a weight. From the hub, only that file is downloaded."""
    files = tensor_files(source)
    if not files:
        raise source.refusal(f"it has none of {', '.join(CHECKPOINTS)}.")
    for name in names:
        # Checkpoints differ in their prefixes: GPT-2's has wte.weight for transformer.wte.weight.
        ending = ".".join(["", *name.split(".")[-2:]])
        if matches := [key for key in files if f".{key}".endswith(ending)]:
            key = name if name in matches else min(matches, key=len)
            return source.file(files[key]), key
    raise UnreadableTableError(f"the checkpoint has no tensor named like {names[0]}")


def live_embeddings(model: Any) -> Embeddings:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    weight = embedding.weight
    if weight.dim() != 2 or weight.is_meta or is_gathered(weight) or hasattr(weight, "device_mesh"):
        raise InputError("the model's embedding is sharded or not loaded. Pass the model's name or folder instead.")

    @torch.no_grad()
    def embed(start: int, stop: int) -> torch.Tensor:
        return embedding(torch.arange(start, stop, device=weight.device))  # The call includes any adapter.

    table = Table("the input embedding", len(weight), embed)
    if head is None or any(mine is its for mine in head.parameters() for its in embedding.parameters()):
        return Embeddings(table, None)
    head_weight = head.weight
    return Embeddings(table, Table("the head", len(head_weight), lambda start, stop: head_weight[start:stop]))


def trains(module: Any, index: int) -> bool:
    """Tell whether the optimizer can move row `index` of an embedding or a head, through any of peft's wrappers."""
    moving = [name for name, weight in module.named_parameters() if weight.requires_grad]
    if any("trainable_tokens" not in name for name in moving):
        return True
    chosen = (vars(each).get("token_indices", {}) for each in module.modules())
    return bool(moving) and any(index in ids for adapters in chosen for ids in adapters.values())
