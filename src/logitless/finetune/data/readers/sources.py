"""What `data` and `eval_data` name: a file, a folder or a data set on the hub."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from logitless.compat.datasets import fingerprint as datasets_fingerprint
from logitless.finetune.config import Config
from logitless.finetune.data.documents import Document, Schema
from logitless.finetune.data.readers.arrow import ROWS_PER_READ, read_batches
from logitless.finetune.data.readers.folders import folder_contents
from logitless.finetune.data.readers.listing import DESCRIPTION
from logitless.finetune.data.readers.rows import ROW_SUFFIXES, read_rows
from logitless.finetune.data.readers.source_files import read_file, read_files, repository_of
from logitless.finetune.data.readers.splits import EVAL_SPLITS, card_subsets, choose_splits, splits_by_name
from logitless.finetune.errors import InputError, brief, repeated
from logitless.finetune.findings import Findings
from logitless.finetune.text_files import suffix_of

TEXT_SUFFIXES = (".txt", ".md")


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def fingerprint(self) -> str:
        """Return a text that changes whenever the documents would."""

    def documents(self, findings: Findings) -> Iterator[Document]: ...


class Sources(NamedTuple):
    trained: list[Source]
    """One for each entry of `data`."""
    evaluated: list[Source]
    needs_holding_out: list[bool]
    """For each of `trained`, whether it has no evaluation data."""


def open_sources(config: Config, findings: Findings) -> Sources:
    """`findings` gets what a folder leaves out."""
    sources, eval_data = Sources([], [], []), config.eval_data
    is_chosen = eval_data is not None or config.eval_fraction is not None
    for entry in config.sources:
        path = config.locate(entry.path)
        is_both = eval_data is not None and path.is_dir() and path.resolve() == config.locate(eval_data).resolve()
        trained, *own = open_source(config, entry.path, findings, with_eval=is_both or not is_chosen)
        sources.trained.append(trained)
        sources.evaluated.extend(own or [trained] * is_both)
        sources.needs_holding_out.append(eval_data is None and not own)
    if eval_data is not None and not sources.evaluated:
        sources.evaluated.extend(open_source(config, eval_data, findings, is_eval=True))
    check_distinct(config, sources.trained)
    return sources


def check_distinct(config: Config, sources: list[Source]) -> None:
    files = [file for source in sources for file in {path.resolve() for path in getattr(source, "files", ())}]
    if twice := repeated([source.name for source in sources]) or repeated(list(map(str, files))):
        raise InputError(f"{config.file}: data has {twice[0]} twice. To repeat it, name it once with a weight.")


def open_source(
    config: Config, name: str, findings: Findings, is_eval: bool = False, with_eval: bool = False
) -> list[Source]:
    """Open one name. `with_eval` adds a folder's split for evaluation, if it has one."""
    path = config.locate(name)
    if matches := config.matches(name):
        return [open_glob(config, name, matches, findings, is_eval)]
    if not os.path.exists(path):
        return [HubSet(config, name, (config.hub.eval_split or "test") if is_eval else config.hub.split)]
    if path.is_file():
        path = path.parent.resolve() / path.name  # A link's own name gives the format.
        return [RowFiles(str(path), [path], config.schema)]
    if not path.is_dir():
        raise InputError(f"{path} is a pipe or a device, and the data is read twice. Save it to a file.")
    folder = path.resolve()
    contents = folder_contents(folder, config, own_paths(config), findings)
    if not contents.has_rows:
        return [SourceFiles(folder, contents.files)]
    return open_splits(config, folder, contents.files, findings, is_eval, with_eval)


def open_glob(config: Config, pattern: str, matches: list[Path], findings: Findings, is_eval: bool) -> Source:
    """A glob must not sweep up the run's own files, the evaluation data, a README, or a test split beside its train."""
    others = frozenset() if is_eval else own_paths(config)
    files = []
    for path in matches:
        if others.isdisjoint((real := path.resolve(), *real.parents)):
            files.append(path.parent.resolve() / path.name)
        else:
            findings.note("skipped as the run's own or its evaluation data", "file", path)
    if any(suffix_of(path) in ROW_SUFFIXES and not DESCRIPTION.fullmatch(path.name) for path in files):
        for path in [path for path in files if DESCRIPTION.fullmatch(path.name)]:
            findings.note("skipped as a description of the data", "file", path)
            files.remove(path)
    if files:
        named = splits_by_name(Path(os.path.commonpath([path.parent for path in files])), files)
        held = [path for path, splits in named.items() if not set(splits).isdisjoint(EVAL_SPLITS)]
        if held and any("train" in splits for splits in named.values()):
            raise InputError(
                f"{config.file}: {brief(pattern)} matches both a train split and {held[0]}. "
                "Narrow it, or name their folder."
            )
    return RowFiles(os.path.abspath(config.locate(pattern)), files, config.schema)


def open_splits(
    config: Config, folder: Path, files: list[Path], findings: Findings, is_eval: bool, with_eval: bool
) -> list[Source]:
    has_eval_split = config.names_eval_split and (is_eval or with_eval)
    hub = config.hub if has_eval_split else dataclasses.replace(config.hub, eval_split=None)
    if hub.subset and config.eval_data and not card_subsets(folder / "README.md")[0]:
        hub = dataclasses.replace(hub, subset=None)  # It is meant for the other source.
    trained, held = choose_splits(folder, files, hub, findings, is_eval)
    chosen = [held] if is_eval else [trained, held] if with_eval and held else [trained]
    evaluated = set(held if is_eval or with_eval else [])
    read = evaluated.union(trained if not is_eval else [])
    for file in files:
        if file in evaluated:
            findings.note("read for evaluation", "file", file)
        elif file not in read:
            findings.note("skipped as outside the chosen splits", "file", file)
    return [RowFiles(str(folder), split, config.schema) for split in chosen]


def own_paths(config: Config) -> frozenset[Path]:
    names = [config.model, config.tokenizer, config.chat_template, config.eval_data, config.training.get("deepspeed")]
    paths = [config.file, config.output_dir, config.cache_folder, *filter(None, [config.adapter])]
    paths += [config.locate(name) for name in names if isinstance(name, str)]
    paths += config.matches(config.eval_data) if config.eval_data else []
    return frozenset(Path(os.path.realpath(path)) for path in paths)


def fingerprint_of(files: list[Path]) -> str:
    """Hash the content: a copy or a checkout can change a file and keep its time and size."""
    digest = hashlib.sha256()
    for path in files:
        try:
            digest.update(ascii((path, path.stat().st_size)).encode())
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class RowFiles:
    """Files of rows, or text files that are a document each."""

    name: str
    files: list[Path]
    schema: Schema

    def fingerprint(self) -> str:
        return f"rows {self.name} {fingerprint_of(self.files)}"

    def documents(self, findings: Findings) -> Iterator[Document]:
        for path in self.files:
            if suffix_of(path) in TEXT_SUFFIXES:
                yield read_file(path, path.parent)
            else:
                yield from read_rows(path, self.schema, findings)


@dataclasses.dataclass(frozen=True)
class SourceFiles:
    folder: Path
    files: list[Path]

    @property
    def name(self) -> str:
        return str(self.folder)

    def fingerprint(self) -> str:
        roots = sorted({repository_of(path, self.folder) for path in self.files})
        return f"source {self.folder} {roots} {fingerprint_of(self.files)}"

    def documents(self, findings: Findings) -> Iterator[Document]:
        return read_files(self.folder, self.files, findings)


class HubSet:
    def __init__(self, config: Config, name: str, split: str) -> None:
        import datasets

        self.name = f"{name} ({split})"
        # From version 4, datasets runs no loading script and refuses the argument.
        options: dict[str, Any] = {}
        if int(datasets.__version__.split(".")[0]) < 4:
            options["trust_remote_code"] = config.trust_remote_code
        try:
            self.rows = datasets.load_dataset(
                name, config.hub.subset, split=split, revision=config.hub.revision, **options
            )
        except Exception as error:  # The hub's client, the network and each file format have errors of their own.
            raise InputError(
                f"{config.file}: {os.path.abspath(config.locate(name))} does not exist, and the data set "
                f"{brief(name)} did not load from the hub: {error}"
            ) from error

    def fingerprint(self) -> str:
        return f"{self.name} {datasets_fingerprint(self.rows)}"

    def documents(self, findings: Findings) -> Iterator[Document]:
        return read_batches(self.rows.with_format("arrow").iter(ROWS_PER_READ), self.name)
