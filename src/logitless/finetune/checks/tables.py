"""A model's embedding tables, read in blocks from its checkpoint or from memory. No other weight is touched."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from logitless.finetune.errors import InputError
from logitless.finetune.loading import Pretrained

ROWS_PER_BLOCK = 4096
CHECKPOINTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    rows: int
    read: Callable[[int, int], torch.Tensor]

    def blocks(self) -> Iterator[torch.Tensor]:
        for start in range(0, self.rows, ROWS_PER_BLOCK):
            yield self.read(start, min(start + ROWS_PER_BLOCK, self.rows)).detach().float().cpu()


@dataclasses.dataclass(frozen=True)
class Embeddings:
    input: Table
    output: Table | None  # None if the head is tied to the input.


def empty_model(source: Pretrained) -> Any:
    """The model's modules with no weights."""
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
    def read(start: int, stop: int) -> torch.Tensor:
        try:
            file, key = located[0] if located else locate(names, source)
            located[:] = [(file, key)]
            block = read_rows(file, key, start, stop)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise source.refusal(error) from error
        if len(block) != stop - start:
            raise source.refusal(f"its config gives {rows:,} embedding rows, but {key} has {start + len(block):,}.")
        return block

    located: list[tuple[str, str]] = []  # Found at the first read, so that a skipped check downloads nothing.
    return Table(names[0].removesuffix(".weight"), rows, read)


def read_rows(file: str, key: str, start: int, stop: int) -> torch.Tensor:
    """Opened for each block, so that the pages of the last are unmapped."""
    if file.endswith(".bin"):
        return torch.load(file, map_location="cpu", mmap=True, weights_only=True)[key][start:stop].clone()
    with safe_open(file, "pt") as weights:
        return weights.get_slice(key)[start:stop]


def locate(names: list[str], source: Pretrained) -> tuple[str, str]:
    """The file and the key of a weight. From the hub, only that file is downloaded."""
    found = (cached_file(source.location, name, _raise_exceptions_for_missing_entries=False) for name in CHECKPOINTS)
    file = next(filter(None, found), None)
    if file is None:
        raise source.refusal(f"it has none of {', '.join(CHECKPOINTS)}.")
    shards = json.loads(Path(file).read_text())["weight_map"] if file.endswith(".json") else None
    keys = list(shards or keys_of(file))
    for name in names:
        # Checkpoints differ in their prefixes: GPT-2's has wte.weight for transformer.wte.weight.
        ending = ".".join(["", *name.split(".")[-2:]])
        if matches := [key for key in keys if f".{key}".endswith(ending)]:
            key = name if name in matches else min(matches, key=len)
            return cached_file(source.location, shards[key]) if shards else file, key
    raise UnreadableTableError(f"the checkpoint has no tensor named like {names[0]}")


class UnreadableTableError(InputError):
    """transformers may still load it, by renaming or converting the checkpoint's tensors."""


def keys_of(file: str) -> list[str]:
    if file.endswith(".bin"):
        return list(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    with safe_open(file, "pt") as weights:
        return list(weights.keys())


def live_embeddings(model: Any) -> Embeddings:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    weight = embedding.weight
    if weight.dim() != 2 or weight.is_meta or hasattr(weight, "ds_id") or hasattr(weight, "device_mesh"):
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
    """Whether the optimizer can move row `index` of an embedding or a head, through any of peft's wrappers."""
    moving = [name for name, weight in module.named_parameters() if weight.requires_grad]
    if any("trainable_tokens" not in name for name in moving):
        return True
    chosen = (vars(each).get("token_indices", {}) for each in module.modules())
    return bool(moving) and any(index in ids for adapters in chosen for ids in adapters.values())
