"""Read a config and check it. `training` and `lora` are checked where their libraries are imported."""

import dataclasses
import functools
import glob
import os
import re
from pathlib import Path
from typing import Any

from logitless.finetune.data.documents import KNOWN_FIELDS, TASK_FORMATS, Schema
from logitless.finetune.data.formats.markers import FAMILIES
from logitless.finetune.errors import InputError, brief, repeated, suggestion
from logitless.finetune.fields import checked_fields, checked_value
from logitless.finetune.findings import Place
from logitless.finetune.guard.history import Limits
from logitless.finetune.model.earlier_adapter import continued_adapter
from logitless.finetune.settings import DataSource, Fim, Folder, Hub, Settings
from logitless.finetune.tasks.dpo_options import Dpo
from logitless.finetune.text_files import COMPRESSIONS
from logitless.finetune.yaml_files import parse_yaml

REQUIRED = {"model": "a hub name or a folder", "data": "a file of rows, a folder of source files or a hub name"}
OFTEN_MISPLACED = ("output_dir", "learning_rate", "max_steps", "num_train_epochs", "seed", "bf16", "fp16", "deepspeed")
# A name that ends like a data file is a mistyped path, and is not sent to the hub.
DATA_SUFFIXES = (".arrow", ".csv", ".json", ".jsonl", ".ndjson", ".parquet", ".tsv", ".txt", *COMPRESSIONS)
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
TRAINERS_SEED = 42
HIGHEST_WEIGHT = 1000


SECTIONS = {"fim": Fim, "hub": Hub, "folder": Folder, "guard": Limits, "dpo": Dpo}


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    file: Path = dataclasses.field(kw_only=True)
    sources: list[DataSource] = dataclasses.field(kw_only=True)
    # An earlier run's, which the config names as its model. `model` is then its base, and `lora` its settings.
    adapter: Path | None = dataclasses.field(default=None, kw_only=True)
    # Whether rows may be of the other task's formats too, as where a model is only evaluated.
    takes_any_format: bool = dataclasses.field(default=False, kw_only=True)
    globbed: dict[str, list[Path]] = dataclasses.field(default_factory=dict, kw_only=True, compare=False)
    # Unless the config names one, a folder's splits are at hand to choose from, and `validation` comes first.
    names_eval_split: bool = dataclasses.field(default=False, kw_only=True)

    def locate(self, path: str) -> Path:
        """Paths are relative to the config, so that it means the same from any working directory."""
        return self.file.parent / os.path.expanduser(path)

    @property
    def place(self) -> Place:
        return Place(str(self.file))

    @property
    def output_dir(self) -> Path:
        return self.locate(self.training.get("output_dir") or "out")

    @property
    def cache_folder(self) -> Path:
        shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "logitless"
        return self.locate(self.cache_dir) if self.cache_dir else shared

    @property
    def data_seed(self) -> int:
        key = "seed" if self.training.get("data_seed") is None else "data_seed"
        return checked_value(self.training.get(key, TRAINERS_SEED), int, f"{self.file}: training: {key}")

    @property
    def is_weighted(self) -> bool:
        return any(source.weight != 1 for source in self.sources)

    @property
    def has_random_order(self) -> bool:
        strategy = str(self.training.get("train_sampling_strategy", "random")).lower()
        return strategy == "random" and not self.training.get("group_by_length")

    @property
    def sets_checkpointing(self) -> bool:
        return not self.training.keys().isdisjoint(("gradient_checkpointing", "activation_checkpointing"))

    @property
    def memory_budget(self) -> int | str | None:
        """Return what `patch` gets as `memory`. `auto` leaves checkpointing to a config that sets it."""
        if self.memory is False or not self.patch or self.sets_checkpointing:
            return None
        return "auto" if self.memory is True else self.memory

    def matches(self, pattern: str) -> list[Path]:
        """List the files that a glob names. A name that exists is no glob."""
        if not glob.has_magic(pattern) or os.path.exists(self.locate(pattern)):
            return []
        if pattern not in self.globbed:
            names = glob.glob(os.path.expanduser(pattern), root_dir=self.file.parent, recursive=True)
            self.globbed[pattern] = sorted(filter(Path.is_file, map(self.locate, names)))
        return self.globbed[pattern]

    @functools.cached_property
    def schema(self) -> Schema:
        others = [name for task, names in TASK_FORMATS.items() if task != self.task for name in names]
        renames = {theirs.strip().lower(): ours.lower() for theirs, ours in self.columns.items()}
        return Schema((*TASK_FORMATS[self.task], *others * self.takes_any_format), renames)


def read_config(file: Path) -> Config:
    config = config_from(parse_yaml(file), file)
    check_data_paths(config)
    return config


def config_from(written: dict[str, Any], file: Path) -> Config:
    for key in written:
        if key in OFTEN_MISPLACED:
            raise InputError(f"{file}: unknown key {key!r}. It belongs under training, indented.")
    values = checked_fields(written, Settings, str(file))
    for key, meaning in REQUIRED.items():
        if not values.get(key):
            raise InputError(f"{file}: the key {key!r} is missing. Set it to {meaning}.")
    if values.get("lora", {}) is None:
        # Taking a bare `lora:` for "no LoRA" would start a full fine-tune that nobody asked for.
        raise InputError(f"{file}: lora is empty. Write `lora: {{}}` for peft's defaults, or remove the key.")
    names_eval_split = "eval_split" in lower_keys(values.get("hub", {}), f"{file}: hub")
    for key, section in SECTIONS.items():
        if isinstance(values.get(key), dict):
            values[key] = built_section(section, values[key], f"{file}: {key}")
    for key in ("training", "lora"):
        if key in values:
            values[key] = lower_keys(values[key], f"{file}: {key}")
    if "dpo" in values and values.get("task") != "dpo":
        raise InputError(f"{file}: the section dpo would be ignored. Add `task: dpo`, or remove it.")
    entries = [values["data"]] if isinstance(values["data"], str) else values["data"]
    sources = [data_source(entry, f"{file}: data: entry {at}") for at, entry in enumerate(entries, 1)]
    values |= continued_adapter(values, file)
    config = Config(file=file, sources=sources, names_eval_split=names_eval_split, **values)
    check_ranges(config)
    check_choices(config)
    check_combinations(config)
    check_task(config)
    return config


def data_source(entry: object, where: str) -> DataSource:
    written = entry if isinstance(entry, dict) else {"path": entry}
    if "path" not in (values := checked_fields(written, DataSource, where)):
        raise InputError(f"{where} has no path. Write it as {{path: rows.jsonl, weight: 0.5}}.")
    if not 0 < (source := DataSource(**values)).weight <= HIGHEST_WEIGHT:
        raise InputError(f"{where}: weight must be above 0 and at most {HIGHEST_WEIGHT}, not {source.weight}.")
    return source


def built_section(section: type, written: dict[str, Any], where: str) -> Any:
    values = checked_fields(written, section, where)
    try:
        return section(**values)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error


def lower_keys(values: dict[Any, Any], where: str) -> dict[str, Any]:
    keys = [str(key).lower() for key in values]
    if twice := repeated(keys):
        raise InputError(f"{where}: {twice[0]!r} is given twice.")
    return dict(zip(keys, values.values(), strict=True))


def check_ranges(config: Config) -> None:
    for key, least in (("max_length", 2), ("completions", 0), ("sequence_parallel", 2)):
        if (value := getattr(config, key)) is not None and value < least:
            raise InputError(f"{config.file}: {key} must be at least {least}, not {value}.")
    if config.eval_fraction is not None and not 0 <= config.eval_fraction < 1:
        raise InputError(f"{config.file}: eval_fraction must be at least 0 and below 1, not {config.eval_fraction}.")
    if not 0 <= config.skip_bad_rows < 1:
        raise InputError(
            f"{config.file}: skip_bad_rows is a share, at least 0 and below 1, not {config.skip_bad_rows}."
        )
    for key in ("rate", "spm_rate", "line_rate"):
        if not 0 <= (value := getattr(config.fim, key)) <= 1:
            raise InputError(f"{config.file}: fim: {key} must be from 0 to 1, not {value}.")


def check_combinations(config: Config) -> None:
    if config.eval_fraction is not None and config.eval_data is not None:
        raise InputError(f"{config.file}: give eval_data or eval_fraction, not both.")
    if config.precision != "exact" and not config.patch:
        reason = "is for the fused head, which `patch: false` switches off"
        raise InputError(f"{config.file}: precision {config.precision!r} {reason}.")
    if config.precision == "fp8" and (smoothing := config.training.get("label_smoothing_factor")):
        raise InputError(f"{config.file}: precision 'fp8' cannot be combined with label_smoothing_factor {smoothing}.")
    if config.graphs is True and not (config.patch and config.unpad):
        raise InputError(f"{config.file}: `graphs: true` needs both patch and unpad. Write `graphs: auto`, or false.")
    if config.is_weighted and not config.has_random_order:
        raise InputError(f"{config.file}: the weights in data need Trainer's random order of rows. Remove one of them.")
    has_size = not isinstance(config.memory, bool) and str(config.memory).lower() != "auto"
    if has_size and config.memory_budget is None:
        other = "gradient_checkpointing, which it replaces" if config.patch else "`patch: false`"
        raise InputError(f"{config.file}: memory {brief(config.memory)} cannot be combined with {other}.")
    if config.revision and config.locate(config.model).is_dir():
        raise InputError(f"{config.file}: revision is for a model on the hub, and {brief(config.model)} is a folder.")
    if config.engine == "ulysses" and config.attn_implementation not in (None, "sdpa"):
        raise InputError(f"{config.file}: Ulysses runs with sdpa, not {config.attn_implementation!r}. Remove one.")
    if config.quantize and config.lora is None:
        raise InputError(f"{config.file}: quantize {config.quantize!r} freezes the weights, so it needs `lora`.")
    if config.dtype == "float16" and config.lora is None:
        raise InputError(
            f"{config.file}: dtype 'float16' is for LoRA only, since the optimizer's state underflows in it. "
            "For fp16 mixed precision, remove dtype and set `fp16: true` under training."
        )


def check_task(config: Config) -> None:
    if misplaced := [key for key in config.training if key in Dpo.__annotations__]:
        raise InputError(f"{config.file}: training: unknown key {misplaced[0]!r}. It belongs under dpo.")
    unfit = {
        "`packing`, since a pair is scored as two rows": config.packing,
        "`engine: ulysses`, which would split an answer's score among processes": config.engine == "ulysses",
        f"`loss_on: {config.loss_on}`, since it scores whole answers": config.loss_on != "targets",
        "`precision: fp8-all`, whose rounding would pass for a preference": config.precision == "fp8-all",
        "label_smoothing_factor. Its own is `label_smoothing` under dpo": config.training.get("label_smoothing_factor"),
    }
    for what, is_given in unfit.items():
        if config.task == "dpo" and is_given:
            raise InputError(f"{config.file}: task 'dpo' cannot be combined with {what}.")


def check_choices(config: Config) -> None:
    choices = [("fim: family", config.fim.family, ("auto", *FAMILIES))]
    choices += [("columns: a new name", name, KNOWN_FIELDS) for name in config.schema.renames.values()]
    for key, value, known in choices:
        if value not in known:
            raise InputError(
                f"{config.file}: {key} must be one of {known}, not {brief(value)}.{suggestion(value, known)}"
            )


def may_be_on_hub(name: str, folder: Path = Path()) -> bool:
    """`out/chta` is a mistyped path if `folder` has `out`."""
    return HUB_NAME.fullmatch(name) is not None and not (folder / name).parent.exists()


def may_be_hub_data(name: str, folder: Path = Path()) -> bool:
    return may_be_on_hub(name, folder) and not name.lower().endswith(DATA_SUFFIXES)


def check_data_paths(config: Config) -> None:
    for key, path in (*(("data", source.path) for source in config.sources), ("eval_data", config.eval_data)):
        if path is None or config.matches(path) or may_be_hub_data(path, config.file.parent):
            continue
        if not (path and os.path.exists(config.locate(path))):
            raise InputError(
                f"{config.file}: {key} is {brief(path)}, but {os.path.abspath(config.locate(path))} does not exist. "
                "Paths are relative to the config."
            )
