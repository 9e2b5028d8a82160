"""Keep a control token that a message spells as text, while the template's own become tokens.

It is disguised while the template runs, by a stand-in for its first character, which keeps every position as it is.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from logitless.finetune.data.formats.chat.messages import Call, Chat, Message
from logitless.finetune.data.formats.chat.sentinels import THINK_TAGS
from logitless.finetune.data.formats.vocabulary import Vocabulary

PRIVATE_CHARACTERS = range(0x100000, 0x10FFFE)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every text in a chat, however deep, but not to the tags of an answer's inline reasoning."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_texts(key, change): map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_texts(each, change) for each in value)
    if not isinstance(value, Chat | Message | Call):
        return value
    fields = dict(vars(value))
    if isinstance(value, Message) and value.role == "assistant":
        parts = THINK_TAGS.split(fields.pop("content"))
        parts[::2] = map(change, parts[::2])
        value = dataclasses.replace(value, content="".join(parts))
    return dataclasses.replace(value, **{name: map_texts(each, change) for name, each in fields.items()})


def texts_in(chat: Chat) -> list[str]:
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    map_texts(chat, collect)
    return texts


def disguised(chat: Chat, texts: list[str], vocabulary: Vocabulary) -> tuple[Chat, dict[int, str]]:
    """Return `chat` with no control token in its `texts`, and the table that brings them back."""
    pattern, contents = vocabulary.control_pattern, "\n".join(texts)
    firsts = sorted({found[0][0] for found in pattern.finditer(contents)})
    if not firsts:
        return chat, {}
    unused = (chr(code) for code in PRIVATE_CHARACTERS if chr(code) not in contents)
    stand_ins = dict(zip(firsts, unused, strict=False))
    hidden = map_texts(chat, lambda text: pattern.sub(lambda found: stand_ins[found[0][0]] + found[0][1:], text))
    return hidden, {ord(stand_in): first for first, stand_in in stand_ins.items()}


def encode_disguised(text: str, originals: dict[int, str], vocabulary: Vocabulary) -> np.ndarray:
    """Return [tokens, 3]: each token's id, and where in `text` it starts and ends."""
    if not originals:
        return encode_with_spans(vocabulary.with_controls, text, 0)
    parts, start = [], 0
    for control in [*vocabulary.control_pattern.finditer(text), None]:
        between = text[start : control.start() if control else None].translate(originals)
        parts.append(encode_with_spans(vocabulary.continuing if start else vocabulary.opening, between, start))
        if control:
            parts.append(np.array([[vocabulary.controls[control[0]], *control.span()]], np.int32))
            start = control.end()
    return np.concatenate(parts)


def encode_with_spans(backend: Any, text: str, start: int) -> np.ndarray:
    (encoded,) = backend.encode_batch([text], add_special_tokens=False)
    offsets = np.array(encoded.offsets, np.int32).reshape(-1, 2) + start
    return np.column_stack([np.array(encoded.ids, np.int32), offsets])
