"""Problem sizes: N tokens, hidden size H, vocabulary V."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    vocab: int

    def __str__(self) -> str:
        return f"{self.tokens}x{self.hidden}x{self.vocab}"

    @property
    def name(self) -> str:
        return next((name for name, shape in NAMED.items() if shape == self), str(self))


NAMED = {
    "A": Shape(16384, 4096, 128256),
    "B": Shape(8192, 3584, 152064),
    "C": Shape(16384, 896, 151936),
    "D": Shape(8192, 2304, 256000),
}
MODELS = {"A": "Llama-3-8B", "B": "Qwen2.5-7B", "C": "Qwen2.5-0.5B", "D": "Gemma-2-2B"}
CPU_SHAPE = Shape(1024, 64, 8192)


def parse_shape(text: str) -> Shape:
    if text.upper() in NAMED:
        return NAMED[text.upper()]
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    if match is None:
        raise ValueError(f"unknown shape {text!r}: give {', '.join(NAMED)}, or three positive sizes as NxHxV")
    return Shape(*map(int, match.groups()))
