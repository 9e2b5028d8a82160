"""The tokenizer as training uses it: content can never become a control token, and markers go in by their ids."""

import copy
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from logitless.finetune.data.formats.markers import FAMILIES, closest_family, known_triples
from logitless.finetune.errors import InputError

# The tokenizer takes some hundred bytes for each character, so a long text goes through it in blocks.
BLOCK_CHARACTERS = 2**18
KNOWN_MARKERS = frozenset(marker for family in FAMILIES.values() for marker in family.markers()).union(*known_triples())


class Vocabulary:
    """`tokenizer` is the user's. `extended` is a copy with the `missing` markers, for a run whose samples use them."""

    def __init__(self, tokenizer: Any, family: str = "auto", for_repositories: bool = False) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(f"{tokenizer.name_or_path} has no tokenizer.json, which tells where each token lies.")
        self.tokenizer = tokenizer
        self.ids: dict[str, int] = tokenizer.get_vocab()
        self.own_family = closest_family(self.ids)
        self.family = self.own_family if family == "auto" else FAMILIES[family]
        self.missing = [marker for marker in self.family.markers(for_repositories) if not self.is_whole(marker)]
        self.extended = copy.deepcopy(tokenizer) if self.missing else tokenizer
        if self.missing:
            self.extended.add_tokens(self.missing, special_tokens=True)
        self.marker_ids = {
            marker: self.extended.convert_tokens_to_ids(marker) for marker in self.family.markers(for_repositories)
        }
        self.triple = [self.marker_ids[marker] for marker in self.family.triple]
        self.end: int | None = tokenizer.eos_token_id
        self.infill_end = self.ids.get(self.family.end or "", self.end)
        self.start = start_tokens(tokenizer)

        # Rows that spell markers get the added ones only if the config has chosen their family.
        self.spelling = tokenizer if family == "auto" else self.extended
        added = self.spelling.added_tokens_decoder.items()
        self.controls = {token.content: index for index, token in added if is_control(token.content, token.special)}
        # Templates end a turn with tokens of their own, so any control token but a marker counts as an end.
        ends = {index for token, index in self.controls.items() if token not in KNOWN_MARKERS}
        self.endings = ends | {self.end, self.infill_end}
        self.own_triple = [self.controls.get(marker, -1) for marker in self.family.triple]
        self.control_pattern = any_of(list(self.controls))
        self.marker_pattern = any_of([*self.controls, *KNOWN_MARKERS])
        self.with_controls, self.opening, self.continuing = backends(self.spelling)

    def is_whole(self, marker: str) -> bool:
        return marker in self.ids and self.ids[marker] in self.tokenizer.encode(marker, add_special_tokens=False)

    def text(self, text: str, with_controls: bool = False) -> np.ndarray:
        """Encode a text from its beginning, with the start token once."""
        first = text if with_controls else blocks(text)[0]
        rest = self.pieces([text[len(first) :]]) if len(first) < len(text) else []
        ids = np.concatenate(encode(self.with_controls if with_controls else self.opening, [first]) + rest)
        return ids if ids[: len(self.start)].tolist() == self.start else joined(self.start, ids)

    def pieces(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encode texts that follow a marker, and so must not gain the leading space that some tokenizers give."""
        if max(map(len, texts)) <= BLOCK_CHARACTERS:
            return encode(self.continuing, texts)
        return [joined(*(encode(self.continuing, [block])[0] for block in blocks(text))) for text in texts]

    def name(self, index: int) -> str:
        """Return the token as text, or its number if the tokenizer has none for it."""
        return (self.with_controls.id_to_token(index) if 0 <= index < 2**32 else None) or str(index)


def is_control(token: str, is_special: bool) -> bool:
    # Qwen2.5-Coder does not flag its markers as special, so the tokenizer's own switch would let them through.
    return is_special or token in KNOWN_MARKERS


def any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")


def start_tokens(tokenizer: Any) -> list[int]:
    bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []


def backends(tokenizer: Any) -> tuple[Tokenizer, Tokenizer, Tokenizer]:
    """Return copies that read control tokens as tokens; as text; and as text with no leading space."""
    settings = json.loads(tokenizer.backend_tokenizer.to_str())
    settings |= {"truncation": None, "padding": None, "post_processor": None}
    for token in settings["added_tokens"]:
        token["special"] = is_control(token["content"], token["special"])
    front = {key: without_leading_space(settings[key]) for key in ("normalizer", "pre_tokenizer")}
    written = json.dumps(settings)
    with_controls, opening = Tokenizer.from_str(written), Tokenizer.from_str(written)
    continuing = opening if settings | front == settings else Tokenizer.from_str(json.dumps(settings | front))
    opening.encode_special_tokens = continuing.encode_special_tokens = True
    return with_controls, opening, continuing


def without_leading_space(step: Any) -> Any:
    if isinstance(step, list):
        return [each for each in map(without_leading_space, step) if each is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return None
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off[key] if key in off else without_leading_space(value) for key, value in step.items()}


def encode(backend: Tokenizer, texts: Sequence[str]) -> list[np.ndarray]:
    """The batch call is the one that releases the interpreter's lock."""
    return [np.array(each.ids, np.int32) for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def joined(*parts: Any) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def blocks(text: str) -> list[str]:
    """Cut at the ends of lines where there are any."""
    parts, start = [], 0
    while len(text) - start > BLOCK_CHARACTERS:
        end = text.rfind("\n", start, start + BLOCK_CHARACTERS) + 1 or start + BLOCK_CHARACTERS
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
