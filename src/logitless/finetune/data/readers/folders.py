"""Read a folder's files, each with the files that come before it in its repository."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from logitless.finetune.data.documents import Document, SourceFile
from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings, Place
from logitless.finetune.text_files import NotTextError, TooLargeError, read_text

PROSE_SUFFIXES = ("", ".txt", ".text", ".md", ".rst")
MOST_EARLIER_FILES = 64


def list_files(folder: Path, findings: Findings, leave_out: frozenset[Path]) -> Iterator[Path]:
    """`leave_out` holds the resolved paths of the run's own files, which may lie inside a data folder."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    for path in paths:
        if path.name.startswith("."):
            findings.note("skipped as hidden", "path", path)
        elif Path(os.path.realpath(path)) in leave_out:
            findings.note("skipped as this run's config, output, cache or evaluation data", "path", path)
        elif path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from list_files(path, findings, leave_out)
        else:
            findings.note("skipped as a link to a folder, a broken link or a special file", "path", path)


def read_files(folder: Path, files: Iterable[Path], findings: Findings) -> Iterator[Document]:
    earlier: deque[SourceFile] = deque(maxlen=MOST_EARLIER_FILES)
    last_root = None
    for path in files:
        root = repository_of(path, folder)
        if root != last_root:
            earlier.clear()
            last_root = root
        try:
            document = read_file(path, root, tuple(earlier))
        except NotTextError:
            findings.note("skipped as binary or not UTF-8", "file", path)
        except TooLargeError as error:
            findings.warn("too-large", Place(str(path)), f"skipped. {error}", "Split the file, or remove it.")
        else:
            yield document
            if document.file and document.is_code and document.file.text.strip():
                earlier.append(document.file)


def read_file(path: Path, root: Path, earlier: tuple[SourceFile, ...] = ()) -> Document:
    names = (root.resolve().name, path.relative_to(root).as_posix())
    # A file's name need not be Unicode, but it goes through the tokenizer.
    repository, inside = (name.encode(errors="replace").decode() for name in names)
    file = SourceFile(repository, inside, read_text(path))
    is_code = path.suffix.lower() not in PROSE_SUFFIXES
    return Document(Place(str(path)), {"text": file.text}, file=file, is_code=is_code, earlier_files=earlier)


def repository_of(path: Path, folder: Path) -> Path:
    inside = (folder / parent for parent in path.relative_to(folder).parents)
    return next((parent for parent in inside if (parent / ".git").exists()), folder)
