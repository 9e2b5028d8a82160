"""Sizes of memory as people write them."""

import re
from typing import Any

MIB, GIB = 2**20, 2**30
AUTO = "auto"
_UNITS = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z]*)")


def parse_budget(value: Any, name: str = "memory") -> int | str | None:
    """Return None, "auto" or a number of bytes."""
    if value is None:
        return None
    return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else parse_size(value, name, '"auto", ')


def parse_size(value: Any, name: str, others: str = "") -> int:
    """Read a number of bytes, or text such as "22GiB" and "23.5 GB". `others` are more choices for the message."""
    wrong = f'{name} must be {others}a number of bytes or a size such as "22GiB", not {value!r}'
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TypeError(wrong)
    written = _SIZE.fullmatch(str(value).strip().lower())
    if written is None or written[2] not in _UNITS:
        raise ValueError(wrong)
    size = int(float(written[1]) * _UNITS[written[2]])
    if size < MIB:
        advice = f': for gigabytes, write "{written[1]}GiB"' if size and not written[2] else ""
        raise ValueError(f"{name} must be at least 1 MiB, and {value!r} is {size:,} bytes{advice}")
    return size


def in_units(size: float) -> str:
    """Write a number of bytes in the largest binary unit that it fills."""
    power = min(max(int(abs(size)).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.1f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
