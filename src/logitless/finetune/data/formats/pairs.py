"""Turn a preference pair into two samples with one prompt. An answer is never cut, and both lose the same context."""

import bisect
import functools
from collections.abc import Callable

import numpy as np

from logitless.finetune.data.documents import ANSWERS, text_field
from logitless.finetune.data.formats.chat.messages import Chat, alpaca_prompt, as_json, read_alpaca
from logitless.finetune.data.formats.chat.pair import ChatPair, PromptsDifferError, read_pair
from logitless.finetune.data.formats.chat.sentinels import shared_characters
from logitless.finetune.data.formats.chat.turns import INSTRUCTIONS, head_length
from logitless.finetune.data.formats.chat.windows import CHARACTERS_PER_TOKEN, Windows, needs
from logitless.finetune.data.formats.encoder import Encoded, Encoder, Fields
from logitless.finetune.data.formats.endings import stops_in, without_end
from logitless.finetune.data.readers.json_rows import list_field
from logitless.finetune.data.readers.tables import MESSAGE, chat_fields
from logitless.finetune.data.samples import Sample, shared_length
from logitless.finetune.errors import RowError, brief
from logitless.finetune.findings import Finding
from logitless.ops.checks import IGNORE_INDEX

SHORT_PROMPT = 32  # Characters. Two texts about different things often open with as many alike.
HUMAN, ASSISTANT = "\n\nHuman:", "\n\nAssistant:"  # As HH-RLHF writes a chat in plain text.
SAME_PROMPT = "Give both answers the same prompt, or remove the row."


def with_messages(fields: Fields) -> Fields:
    """Parse a prompt and answers that are messages in JSON text, as exported tables hold them."""
    given = {key: fields[key] for key in ("prompt", "messages", *ANSWERS) if fields.get(key) not in (None, [], "[]")}
    cells = dict.fromkeys(ANSWERS, "")
    cells |= {key: each if isinstance(each, str) else as_json(each) for key, each in given.items()}
    texts = {key: cells[key] for key in chat_fields(cells, is_pair=True) if isinstance(fields[key], str)}
    lists = {key: f"[{text}]" if MESSAGE.match(text) else text for key, text in texts.items()}
    return {**fields, **{key: list_field(lists, key) for key in lists}}


def require_plain(fields: Fields) -> None:
    prompt = text_field(fields, "prompt")
    for key in ("instruction", "system", "tools", "functions", "history", "input"):
        if (value := fields.get(key)) and value != "[]" and not (isinstance(value, str) and value in prompt):
            raise RowError(
                f"a plain prompt is joined to its answers as it is, which would lose {key!r}. "
                "To make it a chat, name the prompt's field 'instruction'."
            )


def least(count: int, fits: Callable[[int], object]) -> int:
    """Return the least number below `count` that `fits`, given that all larger ones do, or else `count`."""
    return bisect.bisect_left(range(count), True, key=lambda number: bool(fits(number)))


class PairEncoder(Encoder):
    """Adds the format `pair` to the others."""

    def encode(self) -> Encoded:
        try:
            return super().encode()
        except PromptsDifferError as error:
            return self.failed(Finding("error", "prompts-differ", self.place, str(error), SAME_PROMPT))

    def pair(self, fields: Fields) -> list[Sample]:
        """Return the chosen and the rejected sample, or neither."""
        if self.config.loss_on != "targets":
            raise RowError(f"a pair is scored on its whole answers, and loss_on is {self.config.loss_on!r}.")
        fields = with_messages(fields)
        if fields["chosen"] in ("", []):
            return self.no_target()
        has_messages = any(isinstance(fields.get(key), list | dict) for key in ("prompt", *ANSWERS))
        if has_messages or list_field(fields, "messages"):
            kind, samples = "chat", self.chat_pair(fields)
        elif fields.get("instruction") and not fields.get("prompt"):
            kind, samples = self.alpaca_pair(fields)
        else:
            require_plain(fields)
            kind, samples = "completion", self.plain_pair(*(text_field(fields, key) for key in ("prompt", *ANSWERS)))
        if not samples or not self.are_distinct(*samples):
            return []
        self.kinds = [f"{kind}: {role} answer" for role in ANSWERS]
        return samples

    def are_distinct(self, chosen: Sample, rejected: Sample) -> bool:
        if np.array_equal(chosen.input_ids, rejected.input_ids):
            message = "the chosen and the rejected answer are the same, so there is nothing to prefer. It is left out."
            self.findings.warn("identical-answers", self.place, message, "Correct the row, or remove it.")
            return False
        if shared_length(chosen.input_ids, rejected.input_ids) < min(chosen.first_target, rejected.first_target):
            raise PromptsDifferError("the chat template writes the prompt differently before each of the two answers.")
        return True

    def alpaca_pair(self, fields: Fields) -> tuple[str, list[Sample]]:
        if self.vocabulary.tokenizer.chat_template:
            return "chat", self.chat_pair(fields)
        prompt = alpaca_prompt(read_alpaca({**fields, "output": ""}))
        return "alpaca", self.plain_pair(prompt, *(text_field(fields, role) for role in ANSWERS))

    def common_prompt(self, chosen: str, rejected: str) -> str:
        prompt = chosen[: shared_characters(chosen, rejected)].removesuffix(" ")  # The space opens the next token.
        if not prompt:
            raise PromptsDifferError("the row has no 'prompt', and 'chosen' and 'rejected' do not open alike.")
        if prompt.rfind(HUMAN) > prompt.rfind(ASSISTANT):
            raise PromptsDifferError(
                f"'chosen' and 'rejected' part within a human's turn, after {brief(prompt[-40:])}."
            )
        if len(prompt) < SHORT_PROMPT:
            message = f"the row has no 'prompt', and its two sides share only {brief(prompt)}, which is taken as it."
            self.findings.warn("prompts-differ", self.place, message, SAME_PROMPT)
        return prompt

    def plain_pair(self, prompt: str, *answers: str) -> list[Sample]:
        if not prompt:
            prompt = self.common_prompt(*answers)
            answers = tuple(answer.removeprefix(prompt) for answer in answers)
        elif all(answer.startswith(prompt) for answer in answers):
            message = "both answers open with the prompt, which the model so gets twice."
            self.findings.warn("repeated-prompt", self.place, message, "Remove 'prompt', or cut it from the answers.")
        with_controls = self.reads_controls([prompt, *(without_end(each, self.vocabulary) for each in answers)])
        samples = [self.completed(prompt, answer, with_controls) for answer in answers]
        if not all(sample.targets for sample in samples):
            return self.no_target()
        # Where one answer's first token straddles the boundary, the other is scored from that place too.
        start, head = min(sample.first_target for sample in samples), self.kept_start(samples[0])
        samples = [Sample.trained_from(sample.input_ids, start) for sample in samples]
        self.stops = stops_in(samples, self.vocabulary, self.config.max_length)
        if (excess := max(map(len, samples)) - self.config.max_length) <= 0:
            return samples
        kept = [sample.take(np.r_[:head, head + excess : len(sample)]) for sample in samples]
        return self.reported(kept if head + excess < start else [], self.config.max_length + excess)

    def chat_pair(self, fields: Fields) -> list[Sample]:
        pair = read_pair(fields)
        if not any(turn.content or turn.calls or turn.reasoning for turn in pair.answers[0]):
            return self.no_target()
        if not all(any(turn.is_target for turn in answer) for answer in pair.answers):
            return self.no_target()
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
        fix, lost = needs(length), length - max(map(len, kept), default=0)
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
    if not all(made):
        return []
    # A template may open one answer's reasoning in the prompt, where the other answer has a token of its own.
    samples = [each[0].sample for each in made]
    start = min(each.first_target for each in samples) if all(answer[0].is_target for answer in pair.answers) else None
    return [widened(sample, start) for sample in samples]


def widened(sample: Sample, start: int | None) -> Sample:
    """Score from `start`, and also what the template writes after the last stop token, as TRL does."""
    is_target = sample.labels != IGNORE_INDEX
    if start is not None:
        is_target[start : sample.first_target] = True
    is_target[len(sample) - int(np.argmax(is_target[::-1])) :] = True
    return Sample.of(sample.input_ids, is_target)
