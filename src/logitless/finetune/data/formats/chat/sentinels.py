"""Follow a chat's data through its template, without searching for it.

Each piece of data (a content, a reasoning, a call's name) gets a numbered sentinel at its end, and so do the
template's `{% generation %}` blocks. Taking the sentinels out of the rendered text gives the ordinary text, and tells
where each piece ended up, or that it was dropped.
"""

import bisect
import dataclasses
import functools
import os
import re
from typing import Any, NamedTuple

from logitless.finetune.data.formats.chat.messages import Chat, Message

# Lower-case letters and digits pass through every filter that templates use, `tojson` and `trim` among them.
STEM = "zq7vk2xj"
SENTINEL = re.compile(rf"{STEM}(?:(open|close)|(\d+)([a-z]+)(\d+)z)")
GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
# Templates split a content at these, and may keep only a part of it.
THINK_TAGS = re.compile(r"(</?think>)")

Span = tuple[int, int]


class Piece(NamedTuple):
    message: int  # Its index in the chat. For a tool's definition, that of the first message.
    what: str  # "content", "empty" (content), "reasoning", "call" or "tools".
    part: int = 0


@dataclasses.dataclass(frozen=True)
class Trace:
    text: str
    ends: dict[Piece, int]  # Where in `text` each piece that is there first ends, in that order.
    generated: list[Span]  # The template's own `{% generation %}` blocks.

    @classmethod
    def of(cls, rendered: str) -> "Trace":
        ends: dict[Piece, int] = {}
        generated = []
        removed = opened = 0
        for found in SENTINEL.finditer(rendered):
            position = found.start() - removed
            removed += len(found[0])
            if found[1] == "open":
                opened = position
            elif not found[1]:
                ends.setdefault(Piece(int(found[2]), found[3], int(found[4])), position)
            elif position > opened:
                generated.append((opened, position))
        return cls(SENTINEL.sub("", rendered), ends, generated)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return list(self.ends)

    def count_until(self, position: int) -> int:
        return bisect.bisect_right(self.pieces, position, key=self.ends.__getitem__)

    def within(self, start: int, end: int) -> list[Piece]:
        """List the pieces that end after `start`, and by `end`."""
        return self.pieces[self.count_until(start) : self.count_until(end)]

    def next_end(self, position: int) -> int:
        """Return where the first piece after `position` ends, or else the text."""
        count = self.count_until(position)
        return self.ends[self.pieces[count]] if count < len(self.pieces) else len(self.text)


def shared_characters(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are what is meant)


def with_generation_sentinels(source: str) -> str:
    """Rewrite a template's `{% generation %}` blocks to print sentinels, with the same scope and whitespace control."""

    def rewrite(tag: re.Match[str]) -> str:
        if tag[2]:
            return f"{{%{tag[1]} print '{STEM}close' %}}{{% endwith {tag[3]}%}}"
        return f"{{%{tag[1]} with %}}{{% print '{STEM}open' {tag[3]}%}}"

    return GENERATION.sub(rewrite, source)


class Tagged:
    """A chat with its sentinels. `pieces` lists those of each message, and `tool_pieces` those of the tools."""

    def __init__(self, chat: Chat) -> None:
        self.pieces: list[list[Piece]] = [[] for _ in chat.messages]
        self.tool_pieces: list[Piece] = []
        self.messages = [self.message(message, index) for index, message in enumerate(chat.messages)]
        self.tools = [self.tool(tool) for tool in chat.tools]

    def tag(self, text: str, index: int, what: str) -> str:
        """Put the sentinel before any trailing whitespace, which the template may trim."""
        pieces = self.tool_pieces if what == "tools" else self.pieces[index]
        pieces.append(Piece(index, what, len(pieces)))
        end = len(text.rstrip())
        return f"{text[:end]}{STEM}{index}{what}{pieces[-1].part}z{text[end:]}"

    def message(self, message: Message, index: int) -> Message:
        reasoning = self.tag(message.reasoning, index, "reasoning") if message.reasoning.strip() else message.reasoning
        content = self.content(message, index)
        calls = tuple(dataclasses.replace(call, name=self.tag(call.name, index, "call")) for call in message.calls)
        return dataclasses.replace(message, content=content, reasoning=reasoning, calls=calls)

    def content(self, message: Message, index: int) -> str | dict[str, Any]:
        content = message.content
        if isinstance(content, dict):
            *earlier, (key, value) = content.items()
            return dict([*earlier, (self.tag(str(key), index, "content"), value)])
        if not content.strip():
            # Whether a system message or an answer is empty often changes what the template writes.
            return self.tag(content, index, "empty") if message.role in ("user", "tool") else content
        if message.role != "assistant":
            return self.tag(content, index, "content")
        parts = THINK_TAGS.split(content)
        for at in range(0, len(parts), 2):
            if parts[at].strip():
                is_thought = parts[at + 1 : at + 2] == ["</think>"]
                parts[at] = self.tag(parts[at], index, "reasoning" if is_thought else "content")
        return "".join(parts)

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self.tool(tool["function"])}
        key = next((key for key in ("description", "name") if isinstance(tool.get(key), str) and tool[key]), None)
        return tool | {key: self.tag(tool[key], 0, "tools")} if key else tool
