"""What datasets knows of a data set's content."""

import uuid
from typing import Any


def fingerprint(dataset: Any) -> str:
    """Return a text that changes with the rows. If datasets has none, it is new each time, and so nothing is reused."""
    return getattr(dataset, "_fingerprint", None) or uuid.uuid4().hex
