"""Encode a conversation with the tokenizer's chat template, with the loss on the assistant's turns.

Few templates mark those turns, so we find them: a turn is the text that the template adds to the conversation
before it, once that has been given its generation prompt.

A control token spelt in a message must stay text while the template's own become tokens. So it is disguised while
the template runs, by a stand-in for its first character, which keeps every position as it is.
"""

import dataclasses
from typing import Any

import jinja2
import numpy as np

from logitless.finetune.data.formats.chat.messages import Message
from logitless.finetune.data.formats.vocabulary import Vocabulary, joined
from logitless.finetune.data.samples import Sample, shared_length
from logitless.finetune.errors import RowError

PRIVATE_CHARACTERS = range(0x100000, 0x10FFFE)


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None
    vocabulary: Vocabulary

    def render(self, count: int, prompt: bool = False) -> str:
        try:
            return self.vocabulary.tokenizer.apply_chat_template(
                self.messages[:count], tools=self.tools, tokenize=False, add_generation_prompt=prompt
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the chat template refuses this conversation: {error}") from error

    def turn_span(self, index: int, text: str) -> tuple[int, int]:
        """Where in `text` the assistant's message `index` lies, up to and including its end-of-turn token."""
        before = self.render(index, prompt=True)
        through = (text if index + 1 == len(self.messages) else self.render(index + 1)).rstrip()
        if text.startswith(before) and text.startswith(through):
            return len(before), len(through)
        # Some templates write a turn differently while it is the last, with a reasoning block for one. Then it is
        # found by its content, and includes the special token that follows.
        content = self.messages[index]["content"].strip()
        start = text.find(content, shared_length(*map(code_points, (before, text)))) if content else -1
        if start < 0:
            raise RowError(
                f"cannot tell which tokens belong to message {index + 1}, because the chat template rewrites it. "
                "Give this conversation as rows of 'prompt' and 'completion'."
            )
        end = start + len(content)
        control = self.vocabulary.control_pattern.search(text, end)
        return start, control.end() if control and not text[end : control.start()].strip() else end


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def chat_sample(messages: list[Message], tools: Any, vocabulary: Vocabulary, with_controls: bool) -> Sample | None:
    """None if the assistant says nothing."""
    if not vocabulary.tokenizer.chat_template:
        raise RowError(
            f"rows of 'messages' need a chat template, which {vocabulary.tokenizer.name_or_path} does not have. "
            "Set `tokenizer:` in the config to one that does, such as that of the model's instruction-tuned version."
        )
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not any(messages[index]["content"] or messages[index].get("tool_calls") for index in turns):
        return None
    originals: dict[int, str] = {}
    if not with_controls:
        (messages, tools), originals = disguised([messages, tools], vocabulary)
    conversation = Conversation(messages, tools, vocabulary)
    text = conversation.render(len(messages))
    ids, stops = encode_disguised(text, originals, vocabulary) if originals else encode(vocabulary.with_controls, text)
    is_target = np.zeros(len(ids), bool)
    for start, end in (conversation.turn_span(index, text) for index in turns):
        # Some tokenizers report a whitespace token as an empty range, so a token is placed by where it ends.
        is_target |= (start < stops) & (stops <= end)
    return Sample.of(ids, is_target)


def texts_in(value: Any) -> list[str]:
    """Tool calls, tools and reasoning reach the template too, however deep they lie."""
    if isinstance(value, dict | list):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in texts_in(each)]
    return [value] if isinstance(value, str) else []


def disguised(value: Any, vocabulary: Vocabulary) -> tuple[Any, dict[int, str]]:
    """`value` with no control token in its texts, and the table that brings them back."""
    contents = "\n".join(texts_in(value))
    firsts = sorted({token[0] for token in vocabulary.control_pattern.findall(contents)})
    unused = (chr(code) for code in PRIVATE_CHARACTERS if chr(code) not in contents)
    stand_ins = dict(zip(firsts, unused, strict=False))

    def hide(part: Any) -> Any:
        if isinstance(part, str):
            return vocabulary.control_pattern.sub(lambda found: stand_ins[found[0][0]] + found[0][1:], part)
        if isinstance(part, dict):
            return {key: hide(each) for key, each in part.items()}
        return [hide(each) for each in part] if isinstance(part, list) else part

    return hide(value) if firsts else value, {ord(stand_in): first for first, stand_in in stand_ins.items()}


def encode(backend: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and where in `text` each ends."""
    (encoded,) = backend.encode_batch([text], add_special_tokens=False)
    return np.array(encoded.ids, np.int32), np.array([stop for _, stop in encoded.offsets], np.int32)


def encode_disguised(text: str, originals: dict[int, str], vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    ids: list[Any] = []
    stops: list[Any] = []
    start = 0
    for control in [*vocabulary.control_pattern.finditer(text), None]:
        between = text[start : control.start() if control else None].translate(originals)
        its_ids, its_stops = encode(vocabulary.continuing if start else vocabulary.opening, between)
        ids.append(its_ids)
        stops.append(its_stops + start)
        if control:
            start = control.end()
            ids.append([vocabulary.controls[control[0]]])
            stops.append([start])
    return joined(*ids), joined(*stops)
