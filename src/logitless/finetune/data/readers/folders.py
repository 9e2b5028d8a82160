"""Tell a folder of rows from one of source files, and pick the files that hold its data."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from logitless.finetune.config import Config
from logitless.finetune.data.documents import Schema, normalised
from logitless.finetune.data.readers.listing import DESCRIPTION, Listed, Lister
from logitless.finetune.data.readers.rows import CONVERT, ROW_SUFFIXES, SHARD_SUFFIXES, UNREAD_SUFFIXES, read_rows
from logitless.finetune.data.readers.splits import NAMED_TRAIN, is_split_text
from logitless.finetune.errors import InputError, counted
from logitless.finetune.findings import Findings, Place
from logitless.finetune.text_files import NotTextError, is_text, open_text, suffix_of

ROWS_TO_TRY = 5


@dataclasses.dataclass(frozen=True)
class Contents:
    files: list[Path]
    has_rows: bool


@dataclasses.dataclass(frozen=True)
class Table:
    """A file that holds rows, by its name or by its first few."""

    path: Path
    has_known_fields: bool
    is_certain: bool = False  # That it is data, and not a project's settings or results.


def folder_contents(folder: Path, config: Config, own: frozenset[Path], findings: Findings) -> Contents:
    listed, read_as = Lister(folder, config.folder, own, findings).files(), config.folder.read_as
    if read_as == "source":
        return Contents(source_files(listed, [], findings), has_rows=False)
    data = [each for each in listed if not DESCRIPTION.fullmatch(each.path.name)]
    only_rows = read_as == "rows" or all(each.skip_reason or suffix_of(each.path) in ROW_SUFFIXES for each in data)
    tables = tables_in(data, config.schema, only_rows)
    paths = {table.path for table in tables}
    others = [each.path for each in data if each.path not in paths and not each.skip_reason]
    for path in others:
        if suffix_of(path) in UNREAD_SUFFIXES:
            findings.warn("skipped-file", Place(str(path)), f"a {suffix_of(path)} file cannot be read.", CONVERT)
    if read_as == "rows" or (tables and (only_rows or holds_rows(folder, tables, others))):
        return Contents(row_files(listed, tables, findings), has_rows=True)
    if not tables and is_split_text(folder, others):
        return Contents(row_files(listed, [Table(path, True) for path in others], findings), has_rows=True)
    if data and not any(map(is_text_file, [*others, *paths])):
        raise InputError(
            f"{folder} has no data that can be read: {some_of([each.path for each in data], folder)} is binary, not "
            "UTF-8, ignored by git or a link out of the folder. Convert it, or set `folder: {exclude: ['!NAME']}` "
            "to read it all the same, or `folder: {read_as: source}` to train on the rest."
        )
    return Contents(source_files(listed, tables, findings), has_rows=False)


def tables_in(data: list[Listed], schema: Schema, only_rows: bool) -> list[Table]:
    found = ((each, as_table(each.path, schema)) for each in data)
    tables = [table for each, table in found if table and (table.has_known_fields or not each.skip_reason)]
    if tables or not only_rows:
        return tables
    # With nothing else to train on, whatever may hold rows is read as rows, so that its faults are named.
    return [Table(each.path, False) for each in data if suffix_of(each.path) in ROW_SUFFIXES]


def is_text_file(path: Path) -> bool:
    try:
        with open_text(path) as file:
            return is_text(file.read(2**12))
    except NotTextError:
        return False


def as_table(path: Path, schema: Schema) -> Table | None:
    suffix = suffix_of(path)
    if suffix not in ROW_SUFFIXES:
        return None
    try:
        rows = list(itertools.islice(read_rows(path, schema, Findings()), ROWS_TO_TRY))
        has_known_fields = any(schema.formats_with(normalised(row.fields.items(), schema.renames)) for row in rows)
    except InputError:  # It is raised again if the file is read.
        return Table(path, has_known_fields=False, is_certain=suffix in SHARD_SUFFIXES)
    may_be_settings = suffix == ".json" and len(rows) < 2 and not NAMED_TRAIN.search(path.name)
    if may_be_settings and not has_known_fields and not any(row.problem for row in rows):
        return None
    return Table(path, has_known_fields, suffix in SHARD_SUFFIXES or (has_known_fields and not may_be_settings))


def holds_rows(folder: Path, tables: list[Table], others: list[Path]) -> bool:
    """Decide between a data set with its scripts and a source tree with its fixtures."""
    code = [path for path in others if suffix_of(path) not in ROW_SUFFIXES]
    if sum(table.is_certain for table in tables) >= max(len(code), 1):
        return True
    paths = [table.path for table in tables]
    prominent = [table.path for table in tables if is_prominent(table, folder)]
    if not prominent and size_of(paths) <= size_of(others):
        return False
    raise InputError(
        f"{folder} could be rows ({some_of(prominent or paths, folder)}) or source files ({some_of(others, folder)}). "
        "Set `folder: {read_as: rows}` or `folder: {read_as: source}` in the config, or name the file of rows itself."
    )


def is_prominent(table: Table, folder: Path) -> bool:
    """Tell whether it lies, or is named, as a project's data is and its fixtures are not."""
    inside = table.path.relative_to(folder)
    is_near = len(inside.parts) == 1 or inside.parts[0].lower().startswith("data")
    return (table.is_certain and is_near) or NAMED_TRAIN.search(inside.name) is not None


def size_of(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def some_of(paths: Sequence[Path], folder: Path) -> str:
    more = f" and {counted(len(paths) - 3, 'other file')}" if len(paths) > 3 else ""
    return ", ".join(path.relative_to(folder).as_posix() for path in paths[:3]) + more


def row_files(listed: list[Listed], tables: list[Table], findings: Findings) -> list[Path]:
    """Pick the tables. One of unknown fields is read, and so refused, unless its type differs from the data's."""
    suffixes = {suffix_of(table.path) for table in tables if table.has_known_fields}
    chosen = {table.path for table in tables if not suffixes or suffix_of(table.path) in (*suffixes, *SHARD_SUFFIXES)}
    for each in listed:
        if each.path in chosen:
            continue
        if each.skip_reason:
            findings.note(each.skip_reason, "path", each.path)
        elif suffix_of(each.path) not in ROW_SUFFIXES or DESCRIPTION.fullmatch(each.path.name):
            findings.note("skipped in a folder of rows", "file", each.path)
        else:
            message = "the file is skipped, since it does not open with a row of known fields."
            fix = "If it is data, name it as `data` to see its faults. If not, list it in `folder: {exclude: [...]}`."
            findings.warn("skipped-file", Place(str(each.path)), message, fix)
    return [each.path for each in listed if each.path in chosen]


def source_files(listed: list[Listed], tables: list[Table], findings: Findings) -> list[Path]:
    with_rows = {table.path for table in tables if table.is_certain}
    for each in listed:
        if each.skip_reason:
            findings.note(each.skip_reason, "path", each.path)
        elif each.path in with_rows:
            findings.note("read as a file among source files, not as rows", "data file", each.path)
    return [each.path for each in listed if not each.skip_reason]
