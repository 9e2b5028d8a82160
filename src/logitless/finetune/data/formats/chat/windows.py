"""Make a chat's samples: one if that loses nothing, and otherwise as few as train every turn once.

A chat that is too long is halved between turns until each window fits. Every window has the system messages and tools.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from logitless.finetune.config import Config
from logitless.finetune.data.formats.chat.disguise import encode_disguised
from logitless.finetune.data.formats.chat.messages import Chat, Message, as_context, as_json
from logitless.finetune.data.formats.chat.sentinels import Piece, Span
from logitless.finetune.data.formats.chat.template import Template
from logitless.finetune.data.formats.chat.turns import INSTRUCTIONS, Turns, contexts, describe
from logitless.finetune.data.formats.vocabulary import BLOCK_CHARACTERS, Vocabulary, encode
from logitless.finetune.data.samples import Sample
from logitless.finetune.errors import counted
from logitless.finetune.findings import Findings, Place

# Twice what prose has. A text with more than this for each token of room is counted in blocks before it is tokenised.
CHARACTERS_PER_TOKEN = 8
# The most that cutting a text in two adds to its count, as when the cut falls inside a control token.
TOKENS_PER_CUT = 32
OTHER_TEMPLATE = "Set `chat_template:` in the config to a template that writes it, or remove it from the data."
WARNINGS = {
    "dropped-context": ("the chat template drops the {}, so the answers are trained without it.", OTHER_TEMPLATE),
    "masked-target": (
        "the chat template's generation marks leave out the {}, so it is context and is not learnt.",
        "Templates do so with reasoning while thinking is off: try `chat_template_kwargs: {enable_thinking: true}`.",
    ),
}


class ChatSample(NamedTuple):
    sample: Sample
    kind: str


@dataclasses.dataclass
class Windows:
    chat: Chat
    template: Template
    originals: dict[int, str]  # Of the control tokens that are disguised in `chat`.
    config: Config
    vocabulary: Vocabulary
    place: Place
    findings: Findings

    def __post_init__(self) -> None:
        self.contexts = contexts(self.chat.messages)
        self.reported: set[tuple[str, str]] = set()  # A row counts once in each finding.
        self.stops: set[int] = set()
        self.loses_history = False  # Whether a window that is trained starts after the chat does.

    def samples(self) -> list[ChatSample]:
        messages = self.chat.messages
        end = len(messages) if self.config.loss_on == "all" else self.chat.targets[-1] + 1
        windows = [
            window for window in self.windows([index for index in self.contexts if index < end], 0, end) if window
        ]
        if self.loses_history:
            self.findings.warn(
                "split-chat",
                self.place,
                f"the chat is longer than max_length, {self.config.max_length:,}, and is trained as "
                f"{counted(len(windows), 'window')}. A window has the system messages and the tools, but not the turns "
                "before it.",
                "Raise max_length if later answers depend on earlier turns.",
            )
        if windows:
            self.check_stops()
        return [sample for window in windows for sample in window]

    def check_stops(self) -> None:
        if not self.stops:
            message = (
                "the chat template ends a turn with none of the tokenizer's control tokens, so nothing stops the model."
            )
            fix = "Set `chat_template:` in the config to a template that ends each answer with `eos_token`."
            self.findings.warn("no-end-token", self.place, message, fix)

    def windows(self, turns: list[int], start: int, end: int) -> list[list[ChatSample]]:
        """Return each window's samples for the messages from `start` to `end`, which hold the assistant's `turns`."""
        messages = self.chat.messages
        if not any(messages[index].is_target and index for index in turns):
            return []
        context = [as_context(messages[index]) for index in self.contexts[turns[0]]] if start else []
        window = Chat(context + messages[start:end], self.chat.tools)
        samples = self.fitting(window)
        if samples or len(turns) == 1:
            through_answer = window.messages[: len(context) + turns[0] + 1 - start]
            samples = samples or self.shortened(Chat(through_answer, window.tools))
            self.loses_history |= bool(start and samples)
            return [samples]
        # Before a request if there is one, since the steps that answer it build on each other.
        requests = [at for at in range(1, len(turns)) if turns[at - 1] not in self.contexts[turns[at]]]
        half = min(requests or range(1, len(turns)), key=lambda at: abs(2 * at - len(turns)))
        return self.windows(turns[:half], start, turns[half - 1] + 1) + self.windows(turns[half:], turns[half], end)

    def fitting(self, window: Chat) -> list[ChatSample]:
        """Return the samples of a window, the shortest history first, or none if one of them is too long."""
        if len(window.messages) > self.config.max_length:
            return []
        turns, waiting, samples = Turns(window, self.template), window.targets, []
        is_all = self.config.loss_on == "all"
        count = first_count = len(window.messages) if is_all else waiting[-1] + 1
        while waiting:
            text = turns.text(count)
            tokens = self.tokens(self.template.ended(text, window.messages[count - 1]))
            if tokens is None:
                return []
            placed = turns.place(count, text, waiting)
            ids, starts, ends = tokens.T.copy()
            is_target = overlapping(starts, ends, [span for spans in placed.values() for span in spans])
            sample = Sample.of(ids, is_target | (is_all and count == first_count))
            samples.append(ChatSample(sample, kind_of(window.messages[:count], list(placed))))
            waiting = [index for index in waiting if index not in placed]
            count = waiting[-1] + 1 if waiting else 0
        for piece in turns.dropped_context(first_count):
            self.report_piece("dropped-context", window.messages[piece.message], piece)
        for piece in turns.masked:
            self.report_piece("masked-target", window.messages[piece.message], piece)
        self.stops.update(self.vocabulary.controls[stop] for stop in turns.stops)
        return samples[::-1]

    def report_piece(self, code: str, message: Message, piece: Piece) -> None:
        what = describe(message, piece)
        if (code, what) not in self.reported:
            self.reported.add((code, what))
            of = f" of message {message.number}" if message.number and piece.what != "tools" else ""
            text, fix = WARNINGS[code]
            self.findings.warn(code, self.place, text.format(what + of), fix, token=what)

    def tokens(self, text: str) -> np.ndarray | None:
        """Return each token's id, start and end, as [tokens, 3], or None if there are more than `max_length`."""
        room = limit = self.config.max_length
        size = min(CHARACTERS_PER_TOKEN * max(limit, TOKENS_PER_CUT), BLOCK_CHARACTERS)
        if len(text) > CHARACTERS_PER_TOKEN * limit:
            for start in range(0, len(text), size):
                block = text[start : start + size].translate(self.originals)
                room -= max(len(encode(self.vocabulary.with_controls, [block])[0]) - TOKENS_PER_CUT, 0)
                if room < 0:
                    return None
        tokens = encode_disguised(text, self.originals, self.vocabulary)
        return tokens if len(tokens) <= limit else None

    def shortened(self, window: Chat) -> list[ChatSample]:
        """Fit a window with one answer by cutting the starts of its longest messages, and system messages last."""
        limit, number = self.config.max_length, window.messages[-1].number
        over = f"message {number} and its prompt are longer than max_length, {limit:,}."
        whole = self.count(window)
        for spared in (INSTRUCTIONS, ()):
            fits, fails = 1, 2 * CHARACTERS_PER_TOKEN * limit
            samples = self.fitting(cut(window, fits, spared))
            while samples and fails - fits > max(1, fits // 32):
                middle = (fits + fails) // 2
                if longer := self.fitting(cut(window, middle, spared)):
                    samples, fits = longer, middle
                else:
                    fails = middle
            if samples:
                lost = max(whole - len(samples[0].sample), 1)
                message = f"{over} The prompt's longest messages lose their first {counted(lost, 'token')}."
                self.findings.warn("truncated", self.place, message, needs(whole), lost_tokens=lost)
                return samples
        message = f"{over} The answer does not fit whole, so it is left out."
        self.findings.warn("target-too-long", self.place, message, needs(whole), lost_tokens=whole)
        return []

    def count(self, window: Chat) -> int:
        """Count a window's tokens, in bounded memory."""
        text = self.template.ended(self.template.render(window.messages, window.tools), window.messages[-1])
        blocks = (text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS))
        return sum(len(encode_disguised(block, self.originals, self.vocabulary)) for block in blocks)


def needs(length: int) -> str:
    return f"Raise max_length: this one needs {length}."


def cut(window: Chat, characters: int, spared: tuple[str, ...]) -> Chat:
    """Keep only the last `characters` of each text before the last message, but for the `spared` roles."""

    def tails(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: tails(each) for key, each in value.items()}
        if isinstance(value, list):
            return [tails(each) for each in value]
        return value[-characters:] if isinstance(value, str) else value

    def tail(message: Message) -> Message:
        text = message.content if isinstance(message.content, str) else as_json(message.content)
        content = text[-characters:] if len(text) > characters else message.content
        calls = tuple(dataclasses.replace(call, arguments=tails(call.arguments)) for call in message.calls)
        return dataclasses.replace(message, content=content, reasoning=tails(message.reasoning), calls=calls)

    *earlier, last = window.messages
    return Chat([*(message if message.role in spared else tail(message) for message in earlier), last], window.tools)


def overlapping(starts: np.ndarray, ends: np.ndarray, spans: list[Span]) -> np.ndarray:
    """Mark the tokens that overlap a span, since the model has to produce a part of each."""
    marked = np.zeros(len(starts), bool)
    for start, end in spans:
        if start < end:
            marked[np.searchsorted(ends, np.int32(start), "right") : np.searchsorted(starts, np.int32(end))] = True
    return marked


def kind_of(messages: list[Message], trained: list[int]) -> str:
    turns = [messages[index] for index in trained]
    features = {
        "several turns": sum(message.role == "assistant" for message in messages) > 1,
        "tool calls": any(turn.calls for turn in turns),
        "reasoning": any(turn.reasoning or "</think>" in turn.content for turn in turns),
    }
    present = ", ".join(name for name, is_there in features.items() if is_there)
    return f"chat: {present}" if present else "chat"
