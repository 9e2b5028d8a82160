"""What `data` and `eval_data` name: a file, a folder or a data set on the hub."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from logitless.finetune.config import Config
from logitless.finetune.data.documents import Document
from logitless.finetune.data.readers.folders import list_files, read_file, read_files, repository_of
from logitless.finetune.data.readers.json_rows import read_json
from logitless.finetune.data.readers.tables import read_csv, read_parquet
from logitless.finetune.errors import InputError, brief
from logitless.finetune.findings import Findings, Place

TEXT_SUFFIXES = (".txt", ".md")
CSV_SUFFIXES = (".csv", ".tsv")
# A source tree holds .json and .csv files of its own, so only these make a folder one of rows.
SHARD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
ROW_SUFFIXES = (*SHARD_SUFFIXES, *CSV_SUFFIXES, ".json")


class Source(Protocol):
    name: str

    def fingerprint(self) -> str:
        """Changes whenever the documents would."""

    def documents(self, findings: Findings) -> Iterator[Document]: ...


def open_sources(config: Config) -> list[Source]:
    """The training data, and the evaluation data if there is any."""
    own = [config.file, config.output_dir, config.cache_folder]
    own += [config.locate(config.eval_data)] if config.eval_data else []
    leave_out = frozenset(path.resolve() for path in own)
    splits = ((config.data, config.hub.split), (config.eval_data, config.hub.eval_split))
    return [
        Files(config.locate(name), config.renames, leave_out)
        if os.path.exists(config.locate(name))
        else HubSet(config, name, split)
        for name, split in splits
        if name is not None
    ]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class Files:
    def __init__(self, path: Path, renames: dict[str, str], leave_out: frozenset[Path] = frozenset()) -> None:
        self.name, self.path, self.renames = str(path), path, renames
        self.skipped = Findings()
        self.files = list(list_files(path, self.skipped, leave_out)) if path.is_dir() else [path]
        if not path.is_dir() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device, and the data is read twice. Save it to a file.")

    def fingerprint(self) -> str:
        """By content: a copy or a checkout can change a file and keep its time and size."""
        digest = hashlib.sha256()
        for path in self.files:
            root = repository_of(path, self.path).resolve() if self.path.is_dir() else None
            try:
                digest.update(ascii((path, root, path.stat().st_size)).encode())
                with path.open("rb") as file:
                    while block := file.read(2**20):
                        digest.update(block)
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from error
        return digest.hexdigest()

    def documents(self, findings: Findings) -> Iterator[Document]:
        shards = [path for path in self.files if suffix_of(path) in SHARD_SUFFIXES]
        if not self.path.is_dir():
            yield from self.read_one(self.path, findings)
        elif 2 * len(shards) >= len(self.files) or all(suffix_of(path) in ROW_SUFFIXES for path in self.files):
            for path in self.files:
                if not shards or suffix_of(path) in SHARD_SUFFIXES:
                    yield from self.read_one(path, findings)
                else:
                    findings.note("skipped in a folder of JSON Lines or Parquet files", "file", path)
        else:
            for path in shards:
                findings.note("read as a file among source files, not as rows", "data file", path)
            yield from read_files(self.path, self.files, findings)

    def read_one(self, path: Path, findings: Findings) -> Iterator[Document]:
        suffix = suffix_of(path)
        if suffix in TEXT_SUFFIXES:
            return iter([read_file(path, path.parent)])
        if suffix in CSV_SUFFIXES:
            return read_csv(path, self.renames, findings)
        return read_parquet(path) if suffix == ".parquet" else read_json(path)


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
        return f"{self.name} {self.rows._fingerprint}"

    def documents(self, findings: Findings) -> Iterator[Document]:
        for number, row in enumerate(self.rows, start=1):
            yield Document(Place(self.name, number, "row"), row)
