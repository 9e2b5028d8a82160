"""Put several samples in one row, whole. The collator keeps them from attending to each other."""

import bisect
from collections.abc import Iterable

from logitless.finetune.data.store import Stored


def pack(samples: Iterable[Stored], max_length: int) -> list[list[Stored]]:
    """Best fit, longest first."""
    rows: list[list[Stored]] = []
    rooms: list[tuple[int, int]] = []  # What each row has left and its index, in order.
    for each in sorted(samples, key=lambda each: -len(each.sample)):
        at = bisect.bisect_left(rooms, (len(each.sample), 0))
        if at == len(rooms):
            rooms.append((max_length, len(rows)))
            rows.append([])
        room, index = rooms.pop(at)
        rows[index].append(each)
        bisect.insort(rooms, (room - len(each.sample), index))
    return rows
