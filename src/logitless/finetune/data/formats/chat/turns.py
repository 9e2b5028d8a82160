"""Find the assistant's turns in a rendered chat.

A turn is what the template writes after the generation prompt while that turn is the last: the text that the model
would have to generate. Rendering every prefix of a chat to learn that would take quadratic time, so each turn is
rendered after a few messages only. Sentinels then carry its two ends over to the whole chat: it starts a known text
after the previous message's last sentinel, and ends a known text after its own.

Templates rewrite a turn once it is history. If that loses any data, such as its reasoning, the turn is not placed, and
becomes the last turn of another sample.
"""

import bisect
import dataclasses
import re
from collections.abc import Sequence

from logitless.finetune.data.formats.chat.messages import Chat, Message
from logitless.finetune.data.formats.chat.sentinels import Piece, Span, Tagged, Trace, shared_characters
from logitless.finetune.data.formats.chat.template import Template
from logitless.finetune.errors import RowError

INSTRUCTIONS = ("system", "developer")
OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")


class DroppedTargetError(RowError):
    def __init__(self, message: Message, piece: Piece) -> None:
        self.what = describe(message, piece)
        super().__init__(f"the chat template drops the {self.what} of message {message.number}")


def describe(message: Message, piece: Piece) -> str:
    names = {"call": "tool call", "reasoning": "reasoning", "tools": "tools"}
    return names.get(piece.what, f"{message.role}'s text")


def head_length(messages: Sequence[Message]) -> int:
    """Count the system messages that open a chat."""
    return next((index for index, message in enumerate(messages) if message.role not in INSTRUCTIONS), 0)


def contexts(messages: Sequence[Message]) -> dict[int, list[int]]:
    """Return the fewest earlier messages with which each of the assistant's turns makes sense, by their indices.

    They are the opening system messages, the request, and the previous step if the turn goes on from one.
    """
    head = head_length(messages)
    found: dict[int, list[int]] = {}
    request: list[int] = []
    previous = head - 1
    for index in (index for index, message in enumerate(messages) if message.role == "assistant"):
        between = range(previous + 1, index)
        if found and all(messages[at].role != "user" for at in between):
            step = [previous, *between]
        else:
            first = next((at for at in between if messages[at].role != "tool" or not found), index)
            request, step = list(range(first, index)), []
        found[index], previous = [*range(head), *request, *step], index
    return found


@dataclasses.dataclass(frozen=True)
class Opening:
    """How a turn's prompt ends: with `lead`, after the piece `anchor`."""

    anchor: Piece | None
    lead: str
    is_near: bool  # Whether the message before the turn has a piece, so that no whole message lies in `lead`.
    follows_turn: bool  # Whether that message is the assistant's too.

    @classmethod
    def of(cls, prompt: Trace, index: int, chat: Chat) -> "Opening":
        anchor = next(reversed(prompt.ends), None)
        lead = prompt.text[prompt.ends[anchor] :] if anchor else prompt.text
        is_near = any(piece.message == index - 1 and piece.what != "tools" for piece in prompt.ends)
        return cls(anchor, lead, is_near, chat.messages[index - 1].role == "assistant")

    def start_in(self, trace: Trace, template: Template) -> int | None:
        at, lead = trace.ends.get(self.anchor) if self.anchor else 0, self.lead
        if at is None:
            return None
        if self.follows_turn and self.is_near:
            # The prompt ends the turn before as the last one, which may be with another token than it has here.
            stop, own = template.stop_pattern.search(trace.text, at, trace.next_end(at)), template.controls.search(lead)
            if stop and own and trace.text[at : stop.start()] == lead[: own.start()] and stop[0] != own[0]:
                lead = lead[own.end() :].lstrip()
                rest = trace.text[stop.end() : trace.next_end(at)]
                at = stop.end() + len(rest) - len(rest.lstrip())
        agreed = agreed_length(lead, trace.text[at : at + len(lead)])
        return at + agreed if self.is_near or agreed == len(lead) else None


def agreed_length(prompt: str, text: str) -> int:
    """Count how much of `prompt` opens `text`. A prompt may end with `<think>` where the turn has another tag."""
    if text.startswith(prompt):
        return len(prompt)
    return len(OPEN_TAG.sub("", prompt[: shared_characters(prompt, text)]))


@dataclasses.dataclass(frozen=True)
class Turn:
    """A turn as the model would generate it."""

    opening: Opening
    visible: frozenset[Piece]  # Its own pieces, and those of its prompt.
    last: Piece | None  # Of its own.
    closing: str  # From `last` to the end of its stop token.


class Turns:
    """Renders the beginnings of one chat, and places its turns in them."""

    def __init__(self, chat: Chat, template: Template) -> None:
        self.chat, self.template, self.tagged = chat, template, Tagged(chat)
        self.contexts, self.head = contexts(chat.messages), head_length(chat.messages)
        self.turns: dict[int, Turn | None] = {}
        self.seen: set[Piece] = set()
        self.masked: list[Piece] = []  # Of targets, but outside the template's own blocks.
        self.stops: set[str] = set()  # The control tokens that end its turns, as they are generated.

    def text(self, count: int) -> str:
        """Render the first `count` messages."""
        return self.template.render(self.chat.messages[:count], self.chat.tools)

    def place(self, count: int, text: str, wanted: list[int]) -> dict[int, list[Span]]:
        """Return the spans of targets for each of the `wanted` turns that is whole in `text`.

        `text` is that of the first `count` messages. If they end with a wanted turn, that one is always placed.
        """
        trace = self.template.trace(self.tagged, range(count))
        self.seen.update(trace.ends)
        is_exact = trace.text == text  # Else the template has acted on a sentinel, and no position can be trusted.
        spans: dict[int, Span] = {}
        if wanted[-1] == count - 1:
            self.require_whole(count - 1, trace)
            start = self.last_start(count - 1, trace if is_exact else None, text)
            spans[count - 1] = start, len(self.through_stop(text, count - 1))
        if is_exact:
            spans |= self.earlier_spans([index for index in wanted if index < count - 1], trace)
        if is_exact and trace.generated:
            return {index: self.marked(index, span, trace, index == count - 1) for index, span in spans.items()}
        return {index: [span] for index, span in spans.items()}

    def marked(self, index: int, span: Span, trace: Trace, is_last: bool) -> list[Span]:
        """Return the template's own blocks for the turn at `span`, unless it has none or they hold other messages."""
        blocks = trace.generated
        first = last = bisect.bisect_right(blocks, span[0], key=lambda block: block[1])
        while last < len(blocks) and (is_last or blocks[last][0] < span[1]):
            last += 1
        own = blocks[first:last]
        if not own or any(piece.message != index for block in own for piece in trace.within(*block)):
            return [span]
        inside = {piece for block in own for piece in trace.within(*block)}
        self.masked += [piece for piece in self.tagged.pieces[index] if piece not in inside]
        return [*own, (own[-1][1], span[1])] if self.template.borrowed else own

    def through_stop(self, text: str, index: int) -> str:
        """Cut the `text` of a chat that ends with the turn `index` after that turn's stop token."""
        text, stops = self.template.through_stop(text, self.chat.messages[index])
        self.stops.update(stops)
        return text

    def require_whole(self, index: int, trace: Trace) -> None:
        for piece in self.tagged.pieces[index]:
            if piece not in trace.ends:
                raise DroppedTargetError(self.chat.messages[index], piece)

    def last_start(self, index: int, trace: Trace | None, text: str) -> int:
        if trace:
            opening = Opening.of(self.template.trace(self.tagged, range(index), prompt=True), index, self.chat)
            if (start := opening.start_in(trace, self.template)) is not None:
                return start
        prompt = self.template.render(self.chat.messages[:index], self.chat.tools, prompt=True)
        start = agreed_length(prompt, text)
        if start < agreed_length(self.text(index), prompt):
            raise RowError(
                f"cannot tell where message {self.chat.messages[index].number} starts, because the chat template "
                "writes the earlier messages differently once it follows. Set `chat_template:` in the config to "
                "another, or give the rendered texts as 'prompt' and 'completion'."
            )
        return start

    def earlier_spans(self, wanted: list[int], trace: Trace) -> dict[int, Span]:
        spans: dict[int, Span] = {}
        lacking: set[int] = set()
        for index in wanted:
            turn = self.turn(index)
            span = turn and self.span(turn, index, trace)
            if not turn or not span:
                continue
            # What the previous step lacks here, this one lacks too, if the template shows it that step whole.
            steps = lacking.intersection(self.contexts[index])
            inherits = any(turn.visible.issuperset(self.tagged.pieces[step]) for step in steps)
            if inherits or any(trace.ends.get(piece, span[1] + 1) > span[1] for piece in turn.visible):
                lacking.add(index)
            else:
                spans[index] = span
        return spans

    def span(self, turn: Turn, index: int, trace: Trace) -> Span | None:
        start = turn.opening.start_in(trace, self.template)
        if start is None:
            return None
        at = max([start, *(trace.ends.get(piece, start) for piece in self.tagged.pieces[index])])
        if any(piece.message != index for piece in trace.within(start, at)):
            return None
        limit = trace.next_end(at)
        if turn.last in trace.ends and trace.text.startswith(turn.closing, at, limit):
            return start, at + len(turn.closing)
        stop = self.template.stop_pattern.search(trace.text, at, limit)
        return (start, stop.end()) if stop else None

    def turn(self, index: int) -> Turn | None:
        """Render a turn after its few messages. None if the template refuses those, or drops a part of the turn."""
        if index not in self.turns:
            try:
                prompt = self.template.trace(self.tagged, self.contexts[index], prompt=True)
                through = self.template.trace(self.tagged, [*self.contexts[index], index])
                self.require_whole(index, through)
            except RowError:
                self.turns[index] = None
                return None
            text = self.through_stop(through.text, index)
            last = max(self.tagged.pieces[index], key=through.ends.__getitem__, default=None)
            closing = text[through.ends[last] :] if last else ""
            # A later system message opens these few, and so may be written here though the whole chat never has it.
            late = {at for at in self.contexts[index] if at > self.head and self.chat.messages[at].role in INSTRUCTIONS}
            visible = frozenset(piece for piece in through.ends if piece.message not in late)
            self.turns[index] = Turn(Opening.of(prompt, index, self.chat), visible, last, closing)
        return self.turns[index]

    def dropped_context(self, count: int) -> list[Piece]:
        """List what no sample has of the tools and the first `count` messages. Old reasoning is dropped on purpose."""
        pieces = [*self.tagged.tool_pieces, *(piece for own in self.tagged.pieces[:count] for piece in own)]
        return [piece for piece in pieces if piece not in self.seen and piece.what not in ("empty", "reasoning")]
