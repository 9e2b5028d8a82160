"""Read files as text, each with the files that come before it in its repository."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from logitless.finetune.data.documents import Document, SourceFile
from logitless.finetune.findings import Findings, Place
from logitless.finetune.text_files import NotTextError, TooLargeError, read_text, suffix_of

PROSE_SUFFIXES = ("", ".txt", ".text", ".md", ".rst")
MOST_EARLIER_FILES = 64
# A key's first line and the start of its body, also within a string. Code that only looks for that line has no body.
PRIVATE_KEY = re.compile(
    r"""-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY( BLOCK)?-----"""
    r"""(\n\s*[\w+/]|\\n[\w+/]{4}|(\\[rn]|[\s"'+,#\\]){0,200}[A-Za-z0-9+/]{40})"""
    r"|PuTTY-User-Key-File-\d: ssh-|AGE-SECRET-KEY-1[A-Z0-9]{20}"
)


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
            if PRIVATE_KEY.search(document.fields["text"]):
                findings.note("skipped as holding a private key", "file", path)
                continue
            yield document
            if document.file and document.is_code and document.file.text.strip():
                earlier.append(document.file)


def read_file(path: Path, root: Path, earlier: tuple[SourceFile, ...] = ()) -> Document:
    names = (root.resolve().name, path.relative_to(root).as_posix())
    # A file's name need not be Unicode, but it goes through the tokenizer.
    repository, inside = (name.encode(errors="replace").decode() for name in names)
    file = SourceFile(repository, inside, read_text(path))
    is_code = suffix_of(path) not in PROSE_SUFFIXES
    return Document(Place(str(path)), {"text": file.text}, file=file, is_code=is_code, earlier_files=earlier)


def repository_of(path: Path, folder: Path) -> Path:
    inside = (folder / parent for parent in path.relative_to(folder).parents)
    return next((parent for parent in inside if (parent / ".git").exists()), folder)
