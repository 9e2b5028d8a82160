"""Read the ways to write a conversational preference pair, so that no part of its context is lost or doubled."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from logitless.finetune.data.documents import ANSWERS, text_field
from logitless.finetune.data.formats.chat.messages import (
    Chat,
    Message,
    as_context,
    read_alpaca,
    read_chat,
    read_tools,
    system_message,
    without_nulls,
)
from logitless.finetune.data.formats.chat.windows import cut
from logitless.finetune.errors import RowError, brief


class PromptsDifferError(Exception):
    """The two sides of a pair answer different things, so preferring one says nothing about the answers."""


@dataclasses.dataclass(frozen=True)
class ChatPair:
    prompt: Chat
    answers: list[list[Message]]

    @classmethod
    def of(cls, first: list[Message], second: list[Message], tools: list[Any]) -> "ChatPair":
        """The prompt is all that the two chats open with, but for the last turn of either."""
        last = min(len(first), len(second)) - 1
        start = next((at for at in range(last) if said([first[at]]) != said([second[at]])), last)
        if others := [each[start] for each in (first, second) if each[start].role != "assistant"]:
            raise PromptsDifferError(
                f"'chosen' and 'rejected' part at a {others[0].role}'s message, {brief(others[0].content)}, "
                "so they answer different prompts."
            )
        if not start:
            raise RowError("the pair has no prompt: give it 'prompt', or open both answers with the same messages.")
        for role, chat in zip(ANSWERS, (first, second), strict=True):
            is_text = [turn.role == "assistant" and not turn.calls for turn in chat[start:]]
            if any(map(all, itertools.pairwise(is_text))):
                raise RowError(f"{role!r} has two answers in a row. Give each a pair of its own.")
        return cls(Chat(list(map(as_context, first[:start])), tools), [first[start:], second[start:]])

    def chats(self) -> list[Chat]:
        return [Chat(self.prompt.messages + answer, self.prompt.tools) for answer in self.answers]

    def with_prompt(self, messages: list[Message]) -> "ChatPair":
        return ChatPair(Chat(messages, self.prompt.tools), self.answers)

    def cut(self, characters: int, spared: tuple[str, ...]) -> "ChatPair":
        return self.with_prompt(
            cut(Chat([*self.prompt.messages, self.answers[0][0]]), characters, spared).messages[:-1]
        )


def read_pair(fields: Mapping[str, Any]) -> ChatPair:
    sides = [messages_in(fields, role, "assistant") for role in ANSWERS]
    if not all(side and side[-1].role == "assistant" for side in sides):
        raise RowError("both 'chosen' and 'rejected' must end with an assistant's message.")
    earlier = messages_in(fields, "messages")
    # Sets that also serve SFT have one of the answers there too.
    repeats = (
        min(len(side), len(earlier)) for side in sides if said(earlier[-len(side) :]) == said(side[-len(earlier) :])
    )
    earlier = earlier[: len(earlier) - next(repeats, 0)]
    requests, history = requests_in(fields)
    is_whole = bool(earlier) and earlier[-1].role in ("user", "tool")
    for key, context in {"messages": earlier if is_whole else [], **requests}.items():
        sides = [prefixed(side, context, key) for side in sides]
    asked = [message for message in sides[0] if message.role == "user"][-1:]
    if asked and said(earlier[-2:-1]) == said(asked) and earlier[-1].role == "assistant":
        earlier = earlier[:-1]  # A third answer to the same request.
    for key, context in {"messages": earlier, "history": history, "system": system_message(fields)}.items():
        sides = [prefixed(side, context, key) for side in sides]
    return ChatPair.of(sides[0], sides[1], read_tools(fields))


def messages_in(fields: Mapping[str, Any], key: str, role: str | None = None) -> list[Message]:
    """Read a list of messages, or a single one. Given a `role`, text is a message of that."""
    given = fields.get(key, [])
    if role and not isinstance(given, list | dict):
        given = {"role": role, "content": text_field(fields, key)}
    return read_chat({**fields, "system": "", key: [given] if isinstance(given, dict) else given}, key).messages


def requests_in(fields: Mapping[str, Any]) -> tuple[dict[str, list[Message]], list[Message]]:
    """Return the messages of `prompt` and `instruction`, and of `history`. A prompt in text can take an `input`."""
    prompt, row = fields.get("prompt", ""), {**fields, "system": "", "output": ""}
    if row.get("input") in (prompt, row.get("instruction")):
        row["input"] = ""
    is_instruction = not isinstance(prompt, list | dict) and not fields.get("instruction")
    *history, request, _ = read_alpaca(row | ({"instruction": prompt} if is_instruction else {})).messages
    own = [] if is_instruction or prompt == "" else messages_in(fields, "prompt", "user")
    name = "prompt" if is_instruction else "instruction"
    return {"prompt": own} | {name: [request] if request.content else []}, history


def prefixed(chat: list[Message], context: list[Message], key: str) -> list[Message]:
    """Put the `context` from the field `key` before `chat`, as far as that does not have it already."""
    has, wanted = said(chat[:-1]), said(context)
    if any(has[at : at + len(wanted)] == wanted for at in range(len(has) + 1)):
        return chat
    overlap = next((size for size in range(len(wanted), 0, -1) if has[:size] == wanted[-size:]), 0)
    if not overlap and chat[0].role in (context[-1].role, "system"):
        raise RowError(
            f"{key!r} ends with {brief(context[-1].content)}, which is neither in the rest of the pair nor can come "
            f"before its first message, {brief(chat[0].content)}. Keep one of the two."
        )
    return context + chat[overlap:]


def said(messages: list[Message]) -> list[tuple[Any, ...]]:
    """Return what messages are compared by: not ids, flags, a table's nulls or the white space around a text."""
    return [
        (
            each.role,
            each.content.strip() if isinstance(each.content, str) else each.content,
            each.reasoning,
            [(call.name, without_nulls(call.arguments)) for call in each.calls],
        )
        for each in messages
    ]
