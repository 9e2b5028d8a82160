"""The keys of a config, with their types and defaults. This needs no extra, so the command line can offer them."""

import dataclasses
from typing import Any, Literal

from logitless.finetune.guard.history import Limits
from logitless.finetune.tasks.dpo_options import Dpo

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Engine = Literal["auto", "fsdp", "zero2", "zero3", "ulysses"]


@dataclasses.dataclass(frozen=True)
class Fim:
    rate: float = 0.5
    spm_rate: float = 0.0
    line_rate: float = 0.5
    level: Literal["file", "repo"] = "file"
    family: str = "auto"
    text: bool = False


@dataclasses.dataclass(frozen=True)
class Hub:
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = "test"
    revision: str | None = None


@dataclasses.dataclass(frozen=True)
class Folder:
    """`include` and `exclude` are patterns as in a .gitignore."""

    read_as: Literal["auto", "rows", "source"] = "auto"
    include: list[str] | str | None = None
    exclude: list[str] | str | None = None


@dataclasses.dataclass(frozen=True)
class DataSource:
    """An entry of `data`. An epoch has `weight` times its rows."""

    path: str
    weight: float = 1.0


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys of a config, as written."""

    model: str
    data: str | list[Any]
    task: Literal["sft", "dpo"] = "sft"
    dpo: Dpo = dataclasses.field(default_factory=Dpo)
    base: str | None = None
    revision: str | None = None
    attn_implementation: str | None = None
    tokenizer: str | None = None
    eval_data: str | None = None
    eval_fraction: float | None = None
    max_length: int = 1024
    fim: Fim = Fim()
    hub: Hub = Hub()
    folder: Folder = Folder()
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    loss_on: Literal["targets", "last", "all"] = "targets"
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    special_tokens: Literal["auto", "text", "tokens"] = "auto"
    skip_bad_rows: float = 0.0
    packing: bool = False
    repair_tokens: bool = False
    cache_dir: str | None = None
    trust_remote_code: bool = False
    dtype: Dtype = "auto"
    quantize: Literal["nf4"] | None = None
    patch: bool = True
    unpad: bool = True
    graphs: Literal["auto"] | bool = "auto"
    memory: str | int | bool = "auto"
    guard: Limits | bool = True
    engine: Engine = "auto"
    sequence_parallel: int | None = None
    completions: int = 3
    lora: dict[str, Any] | None = None
    training: dict[str, Any] = dataclasses.field(default_factory=dict)
    precision: Literal["exact", "fp8", "fp8-all"] = "exact"
