"""Put several samples in one row, whole. The collator keeps them from attending to each other."""

import bisect
from collections.abc import Iterable, Iterator

from logitless.finetune.data.histories import related
from logitless.finetune.data.store import Stored


def pack(samples: Iterable[Stored], max_length: int) -> list[list[Stored]]:
    """Pack by best fit, longest first. Samples that share a history stay in one row as far as they fit."""
    rows: list[list[Stored]] = []
    rooms: list[tuple[int, int]] = []  # What each row has left and its index, in order.
    pieces = (piece for run in related(samples) for piece in _pieces(run, max_length))
    for length, piece in sorted(pieces, key=lambda each: -each[0]):
        at = bisect.bisect_left(rooms, (length, 0))
        if at == len(rooms):
            rooms.append((max_length, len(rows)))
            rows.append([])
        room, index = rooms.pop(at)
        rows[index] += piece
        bisect.insort(rooms, (room - length, index))
    return rows


def _pieces(run: list[Stored], max_length: int) -> Iterator[tuple[int, list[Stored]]]:
    """Cut a run into pieces that each fit a row, and yield them with their token counts."""
    length, piece = 0, list[Stored]()
    for each in run:
        if piece and length + len(each.sample) > max_length:
            yield length, piece
            length, piece = 0, []
        length += len(each.sample)
        piece.append(each)
    yield length, piece
