"""Check the earlier adapter that a run goes on from, and see the embeddings through it."""

import dataclasses
import re

import torch
import torch.nn.functional as F

from logitless.finetune.checks.tables import Embeddings, Table, empty_model
from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings
from logitless.finetune.model.adapter import TABLE_KEYS, adapter_tensors, loading_adapter
from logitless.finetune.model.earlier_adapter import record_in
from logitless.finetune.model.lora import lora_config, with_empty_lora
from logitless.finetune.model.new_tokens import is_named
from logitless.finetune.model.pretrained import Pretrained
from logitless.finetune.model.weights import Tensors, fingerprint

FACTOR, NUMBER = re.compile(r"\.lora_[AB]\.weight$"), re.compile(r"\.\d+\b")


def read_tensors(config: Config) -> Tensors:
    with loading_adapter(f"{config.file}: cannot load the adapter {config.adapter}"):
        return adapter_tensors(str(config.adapter))


def check_fit(config: Config, base: Pretrained) -> None:
    """Compare the LoRA factors with those that the base would get. Names that peft converts are left to it."""
    wanted = {
        name.replace(".default.", "."): each.shape
        for name, each in with_empty_lora(empty_model(base), config).named_parameters()
    }
    stored = {name: tensor.shape for name, tensor in read_tensors(config).items() if FACTOR.search(name)}
    kinds = {NUMBER.sub("", name) for name in stored} & {NUMBER.sub("", name) for name in wanted}
    for name in sorted(stored.keys() | wanted.keys()):
        if NUMBER.sub("", name) in kinds and stored.get(name) != wanted.get(name):
            has, needs = (list(each[name]) if name in each else "missing" for each in (stored, wanted))
            raise InputError(
                f"{config.file}: the adapter {config.adapter} does not fit {base.location}: {name} is {has} in the "
                f"adapter, and {needs} in the model."
            )


def change_of(config: Config, base: Pretrained) -> str | None:
    """Say so if `base` is not the model that the adapter's run recorded."""
    if config.adapter and (recorded := record_in(config.adapter).get("base")) and recorded != fingerprint(base):
        return f"{base.location} has changed since the adapter was trained on it: its weights or its config differ."
    return None


def check_named_base(config: Config, base: Pretrained, findings: Findings) -> None:
    if config.base and (change := change_of(config, base)):
        findings.warn("other-base", config.place, change, "Nothing, if you mean to use this `base`.")


def under_adapter(embeddings: Embeddings, config: Config, base: Pretrained) -> Embeddings:
    """Check the config's adapter, if any, and return the base's `embeddings` with the rows that it has trained."""
    if config.adapter is None or (lora := lora_config(config)) is None:
        return embeddings
    if not config.base and (change := change_of(config, base)):
        raise InputError(f"{config.file}: {change} Name the right model as `base`, or this one to use it all the same.")
    check_fit(config, base)
    tensors = read_tensors(config)
    given = lora.trainable_token_indices or {}
    indices = given if isinstance(given, dict) else {embeddings.input.name: given}
    head = embeddings.output and overlaid(embeddings.output, tensors, indices)
    return Embeddings(overlaid(embeddings.input, tensors, indices), head)


def overlaid(table: Table, tensors: Tensors, indices: dict[str, list[int]]) -> Table:
    def saved(*keys: str) -> torch.Tensor | None:
        endings = [f"{table.name}.{key}" for key in keys]
        return next((tensor for name, tensor in tensors.items() if is_named(name, endings)), None)

    if (whole := saved(*TABLE_KEYS)) is not None:
        table = Table(table.name, len(whole), lambda start, stop: whole[start:stop])
    ids = torch.tensor(next((ids for name, ids in indices.items() if is_named(table.name, [name])), []))
    if (rows := saved("token_adapter.trainable_tokens_delta")) is None or len(rows) != len(ids):
        return table

    def read(start: int, stop: int) -> torch.Tensor:
        stored = table.read(start, min(stop, table.rows)) if start < table.rows else rows[:0]
        is_inside = (start <= ids) & (ids < stop)
        block = F.pad(stored.float(), (0, 0, 0, stop - start - len(stored)))
        return block.index_copy(0, ids[is_inside] - start, rows[is_inside].float())

    return dataclasses.replace(table, rows=max(table.rows, int(ids.max()) + 1), read=read)
