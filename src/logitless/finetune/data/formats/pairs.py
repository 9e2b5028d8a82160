"""Turn a preference pair into two samples with one prompt. An answer is never cut, and both lose the same context."""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from logitless.finetune.data.documents import text_field
from logitless.finetune.data.formats.chat.messages import (
    Chat,
    Message,
    alpaca_prompt,
    as_context,
    read_alpaca,
    read_chat,
)
from logitless.finetune.data.formats.chat.sentinels import shared_characters
from logitless.finetune.data.formats.chat.turns import INSTRUCTIONS, head_length
from logitless.finetune.data.formats.chat.windows import CHARACTERS_PER_TOKEN, Windows, cut
from logitless.finetune.data.formats.encoder import Encoded, Encoder, Fields
from logitless.finetune.data.readers.json_rows import list_field
from logitless.finetune.data.samples import IGNORE, Sample, shared_length
from logitless.finetune.errors import RowError, brief
from logitless.finetune.findings import Finding

ROLES = ("chosen", "rejected")
SHORT_PROMPT = 32  # Characters. Two texts about different things often open with as many alike.
SAME_PROMPT = "Give both answers the same prompt, or remove the row."


class PromptsDifferError(Exception):
    """The two sides of a pair answer different things, so preferring one says nothing about the answers."""


@dataclasses.dataclass(frozen=True)
class ChatPair:
    prompt: Chat
    answers: list[list[Message]]

    @classmethod
    def of(cls, chosen: Chat, rejected: Chat) -> "ChatPair":
        """The prompt is all that the two chats open with, but for the last turn of either."""
        first, second = chosen.messages, rejected.messages
        if not (first and second and first[-1].role == second[-1].role == "assistant"):
            raise RowError("both 'chosen' and 'rejected' must end with an assistant's message.")
        last = min(len(first), len(second)) - 1
        start = next((at for at in range(last) if first[at] != second[at]), last)
        if others := [each[start] for each in (first, second) if each[start].role != "assistant"]:
            raise PromptsDifferError(
                f"'chosen' and 'rejected' part at a {others[0].role}'s message, {brief(others[0].content)}, "
                "so they answer different prompts."
            )
        if not start:
            raise RowError("the pair has no prompt: give it 'prompt', or open both answers with the same messages.")
        return cls(Chat(list(map(as_context, first[:start])), chosen.tools), [first[start:], second[start:]])

    def chats(self) -> list[Chat]:
        return [Chat(self.prompt.messages + answer, self.prompt.tools) for answer in self.answers]

    def with_prompt(self, messages: list[Message]) -> "ChatPair":
        return ChatPair(Chat(messages, self.prompt.tools), self.answers)

    def cut(self, characters: int, spared: tuple[str, ...]) -> "ChatPair":
        return self.with_prompt(
            cut(Chat([*self.prompt.messages, self.answers[0][0]]), characters, spared).messages[:-1]
        )


def read_side(fields: Fields, role: str) -> Chat:
    """Read one answer after its prompt. An answer that opens with another's message is a whole chat already."""
    given = fields[role]
    if not isinstance(given, list | dict):
        given = {"role": "assistant", "content": text_field(fields, role)}
    row: dict[str, Any] = {**fields, role: given if isinstance(given, list) else [given], "before": []}
    alone = read_chat({role: row[role]}, role).messages
    if not alone or alone[0].role != "assistant":
        return read_chat(row, role)
    if fields.get("messages"):
        row["before"] = list_field(fields, "messages")
        if "prompt" in fields and read_chat(row, "before").messages[-1].role == "assistant":
            row["before"] = []  # It repeats the chosen chat.
    if isinstance(prompt := fields.get("prompt", ""), list):
        row["before"] = row["before"] or prompt
    elif prompt != "":
        row["before"] = row["before"] or [{"role": "user", "content": prompt}]
    chat = read_chat(row, role, "before")
    if row["before"] or "instruction" not in fields:
        return chat
    return Chat(read_alpaca({**fields, "output": ""}).messages[:-1] + chat.messages[-len(alone) :], chat.tools)


def first_target(sample: Sample) -> int:
    return int(np.argmax(sample.labels != IGNORE))


def least(count: int, fits: Callable[[int], object]) -> int:
    """Return the least number below `count` that `fits`, given that all larger ones do, or else `count`."""
    return bisect.bisect_left(range(count), True, key=lambda number: bool(fits(number)))


class PairEncoder(Encoder):
    def encode(self) -> Encoded:
        try:
            return super().encode()
        except PromptsDifferError as error:
            return self.failed(Finding("error", "prompts-differ", self.place, str(error), SAME_PROMPT))

    def pair(self, fields: Fields) -> list[Sample]:
        """Return the chosen and the rejected sample, or neither."""
        has_messages = any(isinstance(fields.get(key), list | dict) for key in ("prompt", *ROLES))
        if fields["chosen"] in ("", []):
            return self.fitted(None)
        if has_messages or (fields.get("messages") and not fields.get("prompt")):
            kind, samples = "chat", self.chat_pair(fields)
        elif fields.get("instruction") and not fields.get("prompt"):
            kind, samples = self.alpaca_pair(fields)
        else:
            if context := [key for key in ("system", "tools", "functions", "history", "input") if fields.get(key)]:
                raise RowError(
                    f"a plain prompt is joined to its answers as it is, which would lose {context[0]!r}. "
                    "To make it a chat, name the prompt's field 'instruction'."
                )
            kind, samples = "completion", self.plain_pair(*(text_field(fields, key) for key in ("prompt", *ROLES)))
        if not samples or not self.are_distinct(*samples):
            return []
        self.kinds = [f"{kind}: {role} answer" for role in ROLES]
        return samples

    def are_distinct(self, chosen: Sample, rejected: Sample) -> bool:
        if np.array_equal(chosen.input_ids, rejected.input_ids):
            message = "the chosen and the rejected answer are the same, so there is nothing to prefer. It is left out."
            self.findings.warn("identical-answers", self.place, message, "Correct the row, or remove it.")
            return False
        if shared_length(chosen.input_ids, rejected.input_ids) < min(map(first_target, (chosen, rejected))):
            raise PromptsDifferError("the chat template writes the prompt differently before each of the two answers.")
        return True

    def alpaca_pair(self, fields: Fields) -> tuple[str, list[Sample]]:
        if self.vocabulary.tokenizer.chat_template:
            return "chat", self.chat_pair(fields)
        prompt = alpaca_prompt(read_alpaca({**fields, "output": ""}))
        return "alpaca", self.plain_pair(prompt, *(text_field(fields, role) for role in ROLES))

    def plain_pair(self, prompt: str, *answers: str) -> list[Sample]:
        if not prompt:
            prompt = answers[0][: shared_characters(*answers)].removesuffix(" ")  # The space opens the next token.
            if not prompt:
                raise PromptsDifferError("the row has no 'prompt', and 'chosen' and 'rejected' do not open alike.")
            answers = tuple(answer.removeprefix(prompt) for answer in answers)
            if len(prompt) < min(SHORT_PROMPT, max(map(len, answers))):
                message = (
                    f"the row has no 'prompt', and its two sides share only {brief(prompt)}, which is taken as it."
                )
                self.findings.warn("prompts-differ", self.place, message, SAME_PROMPT)
        elif all(answer.startswith(prompt) for answer in answers):
            message = "both answers open with the prompt, which the model so gets twice."
            self.findings.warn("repeated-prompt", self.place, message, "Remove 'prompt', or cut it from the answers.")
        with_controls = self.reads_controls([prompt, *map(self.without_end, answers)])
        samples = [self.completed(prompt, answer, with_controls) for answer in answers]
        if not all(sample.targets for sample in samples):
            return self.fitted(None)
        # Where one answer's first token straddles the boundary, the other is scored from that place too.
        start, head = (
            min(map(first_target, samples)),
            int(samples[0].input_ids[0] == self.vocabulary.tokenizer.bos_token_id),
        )
        samples = [Sample.trained_from(sample.input_ids, start) for sample in samples]
        self.stops = {stop for sample in samples for stop in self.stop_of(sample)}
        if (excess := max(map(len, samples)) - self.config.max_length) <= 0:
            return samples
        kept = [sample.take(np.r_[:head, head + excess : len(sample)]) for sample in samples]
        return self.reported(kept if head + excess < start else [], self.config.max_length + excess)

    def chat_pair(self, fields: Fields) -> list[Sample]:
        pair = ChatPair.of(*(read_side(fields, role) for role in ROLES))
        if not any(turn.content or turn.calls or turn.reasoning for turn in pair.answers[0]):
            return self.fitted(None)
        if not all(any(turn.is_target for turn in answer) for answer in pair.answers):
            return self.fitted(None)
        # All at once, so that the same text is disguised alike in both.
        start, (chosen, rejected) = len(pair.prompt.messages), pair.answers
        whole, originals = self.disguised(Chat(pair.prompt.messages + chosen + rejected, pair.prompt.tools))
        messages, middle = whole.messages, start + len(chosen)
        pair = ChatPair(Chat(messages[:start], whole.tools), [messages[start:middle], messages[middle:]])
        template = self.template(whole, fields)
        windows = Windows(whole, template, originals, self.config, self.vocabulary, self.place, self.findings)
        self.stops = windows.stops
        fitting = functools.partial(chat_samples, windows)
        samples = fitting(pair) or self.reported(self.shortened(pair, fitting), max(map(windows.count, pair.chats())))
        if samples:
            windows.check_stops()
        return samples

    def shortened(self, pair: ChatPair, fitting: Callable[[ChatPair], list[Sample]]) -> list[Sample]:
        """Drop the oldest exchanges, and if that is not enough, the starts of the longest messages."""
        messages = pair.prompt.messages
        head = head_length(messages)
        starts = [at for at, message in enumerate(messages) if message.role == "user"] or [head]

        def since(number: int) -> ChatPair:
            return pair.with_prompt(messages[:head] + messages[starts[number] :])

        if (number := least(len(starts), lambda number: fitting(since(number)))) < len(starts):
            return fitting(since(number))
        most, shortest = 2 * CHARACTERS_PER_TOKEN * self.config.max_length, since(-1)
        for spared in (INSTRUCTIONS, ()):
            if fitting(shortest.cut(1, spared)):
                break
        else:
            return []
        less = least(most - 1, lambda less: fitting(shortest.cut(most - less, spared)))
        return fitting(shortest.cut(most - less, spared))

    def reported(self, kept: list[Sample], length: int) -> list[Sample]:
        """Report that a pair of `length` tokens is too long, and return what is `kept` of it."""
        over = f"the pair's longer side has {length:,} tokens, and max_length is {self.config.max_length:,}."
        fix, lost = f"Raise max_length: this one needs {length}.", length - max(map(len, kept), default=0)
        if kept:
            message = f"{over} Both sides lose the same start of the prompt, and keep their answers."
            self.findings.warn("truncated", self.place, message, fix, lost_tokens=lost)
        else:
            message = f"{over} An answer would be cut off, so the pair is left out."
            self.findings.warn("target-too-long", self.place, message, fix, lost_tokens=lost)
        return kept


def chat_samples(windows: Windows, pair: ChatPair) -> list[Sample]:
    """Return the two samples, or none if one is too long."""
    made = [windows.fitting(chat) for chat in pair.chats()]
    if any(len(each) > 1 for each in made):
        raise RowError(
            "the chat template rewrites an answer's earlier turns once others follow, so they cannot be scored as "
            "one text. End both answers after their first turn."
        )
    return [through_end(each[0].sample) for each in made] if all(made) else []


def through_end(sample: Sample) -> Sample:
    """Also score what the template writes after the last stop token, such as a line break, as TRL does."""
    is_target = sample.labels != IGNORE
    is_target[len(sample) - int(np.argmax(is_target[::-1])) :] = True
    return Sample.of(sample.input_ids, is_target)
