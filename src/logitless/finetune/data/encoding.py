"""Encode documents on every core, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from logitless.finetune.config import Config
from logitless.finetune.data.bad_rows import BadRows
from logitless.finetune.data.documents import Document
from logitless.finetune.data.formats.encoder import Encoded
from logitless.finetune.data.formats.pairs import PairEncoder
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.findings import Findings

DOCUMENTS_PER_TASK = 128
SIZE_PER_TASK = 2**19
# The tokenizer runs outside the interpreter's lock. With more threads than this they only wait for it.
MOST_THREADS = 8


def encode_all(
    documents: Iterable[Document], config: Config, vocabulary: Vocabulary, findings: Findings
) -> Iterator[Encoded]:
    """Encode the documents of one source. Its bad rows are reported once all have been read."""
    bad_rows = BadRows()
    for encoded in in_threads(documents, config, vocabulary, findings):
        bad_rows.add(encoded.error)
        yield encoded
    bad_rows.report(config.skip_bad_rows, findings)


def in_threads(
    documents: Iterable[Document], config: Config, vocabulary: Vocabulary, findings: Findings
) -> Iterator[Encoded]:
    def encode(group: list[Document]) -> tuple[list[Encoded], Findings]:
        found = Findings()
        return [PairEncoder(document, config, vocabulary, found).encode() for document in group], found

    def finish(task: Future[tuple[list[Encoded], Findings]]) -> list[Encoded]:
        encoded, found = task.result()
        findings.merge(found)
        return encoded

    threads = min(os.cpu_count() or 1, MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[tuple[list[Encoded], Findings]]] = deque()
        for group in grouped(documents):
            running.append(pool.submit(encode, group))
            if len(running) > threads:
                yield from finish(running.popleft())
        while running:
            yield from finish(running.popleft())


def size_of(value: object) -> int:
    """Count the characters or ids in a field, those inside a chat's messages too."""
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], dict | list | str):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, str | list) else 0


def grouped(documents: Iterable[Document]) -> Iterator[list[Document]]:
    group: list[Document] = []
    size = 0
    for document in documents:
        group.append(document)
        size += sum(map(size_of, document.fields.values()))
        if len(group) == DOCUMENTS_PER_TASK or size >= SIZE_PER_TASK:
            yield group
            group, size = [], 0
    yield group
