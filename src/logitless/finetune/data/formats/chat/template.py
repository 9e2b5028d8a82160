"""A chat template, and what a few probes show of it: the spelling of messages that it reads, and how it ends a turn."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from logitless.finetune.config import Config
from logitless.finetune.data.formats.chat.messages import REASONING_KEYS, Call, Chat, Message, as_json
from logitless.finetune.data.formats.chat.sentinels import (
    Piece,
    Tagged,
    Trace,
    shared_characters,
    with_generation_sentinels,
)
from logitless.finetune.data.formats.vocabulary import Vocabulary, any_of
from logitless.finetune.errors import InputError, RowError, brief
from logitless.finetune.text_files import read_text

# Mistral's templates take only ids of nine letters and digits.
CALL_ID, VALUE = "call00001", "probevalue"
RULES = Message("system", "Rules")
QUESTION, ANSWER = Message("user", "Question"), Message("assistant", "Answer")
CALLING = Message("assistant", "", calls=(Call("probe", {"key": VALUE}, {"id": CALL_ID}),))
RESULT = Message("tool", "Result", others={"name": "probe", "tool_call_id": CALL_ID})
AS_PYTHON = re.compile(r"\{'key'|None")
MOST_CACHED_TEMPLATES = 16
LONGEST_CONTROL = 128


@dataclasses.dataclass(frozen=True)
class Spelling:
    """The form in which a template wants its messages."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    flat_calls: bool = False
    results_as_text: bool = False
    needs_content: bool = True
    knows_developer: bool = True

    def message(self, message: Message) -> dict[str, Any]:
        content: Any = message.content
        if isinstance(content, dict) and self.results_as_text:
            content = as_json(content)
        if isinstance(content, str) and self.content_as_parts:
            content = [{"type": "text", "text": content}]
        role = "system" if message.role == "developer" and not self.knows_developer else message.role
        spelt = {"role": role, "content": content, **message.others}
        if message.calls and not (message.has_content or self.needs_content):
            del spelt["content"]
        if message.reasoning:
            spelt |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.calls:
            spelt["tool_calls"] = [self.call(call) for call in message.calls]
        return spelt

    def call(self, call: Call) -> dict[str, Any]:
        arguments = as_json(call.arguments) if self.arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return call.others | function if self.flat_calls else {"type": "function", **call.others, "function": function}


class Template:
    def __init__(self, vocabulary: Vocabulary, source: str, options: dict[str, Any]) -> None:
        self.tokenizer, self.controls = vocabulary.tokenizer, vocabulary.control_pattern
        self.source, self.traced_source, self.options = source, with_generation_sentinels(source), options
        self.spelling = Spelling()
        self.trailer = ""  # What follows the end of the last turn, such as a line break or another header.
        self.borrowed: dict[bool, str] = {}  # If a turn ends only as the next opens: how, by whether it has calls.
        self.stop_pattern = any_of([])  # What ends a turn once it is history.
        self.stops: list[str] = []  # What ends a turn, last or not.
        self.probe_spelling()
        self.probe_endings()

    def render(self, messages: Sequence[Message], tools: list[Any], prompt: bool = False, source: str = "") -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [self.spelling.message(message) for message in messages],
                tools=tools or None,
                chat_template=source or self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                **self.options,
            )
        except Exception as error:  # A template is a program, and fails as any does.
            raise RowError(f"the chat template refuses this conversation: {error}") from error

    def trace(self, tagged: Tagged, indices: Sequence[int], prompt: bool = False) -> Trace:
        messages = [tagged.messages[index] for index in indices]
        return Trace.of(self.render(messages, tagged.tools, prompt, self.traced_source))

    def probe(self, *messages: Message, prompt: bool = False) -> Trace:
        """Trace a chat of our own. The trace is empty if the template refuses it."""
        with contextlib.suppress(RowError):
            return self.trace(Tagged(Chat(list(messages))), range(len(messages)), prompt)
        return Trace("", {}, [])

    def probe_spelling(self) -> None:
        def choose(choices: list[dict[str, bool]], messages: list[Message], shows: str = "") -> None:
            """Keep the first choice under which the last message arrives, and nothing is printed as by Python."""
            before, usual = self.spelling, len(AS_PYTHON.findall(self.probe(QUESTION).text))
            for choice in choices:
                self.spelling = dataclasses.replace(before, **choice)
                trace = self.probe(*messages)
                arrives = any(piece.message == len(messages) - 1 for piece in trace.ends)
                if arrives and shows in trace.text and len(AS_PYTHON.findall(trace.text)) <= usual:
                    return
            self.spelling = before

        choose([{}, {"content_as_parts": True}], [QUESTION])
        both = itertools.product((False, True), repeat=2)
        choose([{"flat_calls": flat, "arguments_as_text": text} for flat, text in both], [QUESTION, CALLING], VALUE)
        choose([{"needs_content": False}], [QUESTION, dataclasses.replace(CALLING, has_content=False), RESULT], VALUE)
        result = dataclasses.replace(RESULT, content={"key": "proberesult"})
        self.spelling = dataclasses.replace(self.spelling, results_as_text=True)
        choose([{"results_as_text": False}], [QUESTION, CALLING, result], "proberesult")
        # Many templates print any role's name, though their models have never seen this one.
        is_named = re.search(r"""["']developer["']""", self.source)
        knows = is_named and Piece(0, "content") in self.probe(Message("developer", "Rules"), QUESTION).ends
        self.spelling = dataclasses.replace(self.spelling, knows_developer=bool(knows))

    def after_answer(self, *following: Message) -> str:
        """Return what the template writes after an answer's text, up to the next piece of data."""
        trace = self.probe(QUESTION, ANSWER, *following)
        end = trace.ends.get(Piece(1, "content"))
        return "" if end is None else trace.text[end : trace.next_end(end)]

    def probe_endings(self) -> None:
        closing, onward = self.after_answer(), self.after_answer(QUESTION)
        following = self.controls.search(onward)
        if following and not closing.strip():
            call, result = self.probe(QUESTION, CALLING).text.rstrip(), self.probe(QUESTION, CALLING, RESULT).text
            after_call = self.controls.search(result, len(call)) if result.startswith(call) else None
            self.borrowed = {False: following[0], True: (after_call or following)[0]}
            self.stops, self.stop_pattern = list(self.borrowed.values()), self.controls
            return
        # The turn ends with its first control token, or a later one that belongs neither to the end of the whole
        # chat alone nor to a generation prompt that the template always adds.
        prompt, shared = self.probe(QUESTION, prompt=True).text, shared_characters(closing, onward)
        stop, end = closing.strip(), len(closing.rstrip())
        for number, control in enumerate(self.controls.finditer(closing)):
            if number and (control.end() > shared or prompt.endswith(closing[control.start() :])):
                break
            stop, end = control[0], control.end()
        self.trailer = closing[end:]
        others = (self.after_answer(*messages) for messages in ([QUESTION], [RULES, QUESTION]))
        swapped = (self.controls.search(text) for text in others if not text.startswith(closing[:end]))
        self.stops = [stop, *(control[0] for control in swapped if control)]
        self.stop_pattern = any_of(self.stops)

    def ended(self, text: str, last: Message) -> str:
        """Complete the `text` of a chat whose `last` message is a turn that only the next one would end."""
        return text + self.borrowed[bool(last.calls)] if self.borrowed and last.role == "assistant" else text

    def through_stop(self, text: str, last: Message) -> tuple[str, list[str]]:
        """Cut the `text` of a chat after its `last` turn. Also return the control token that ends it, if one does."""
        text = self.ended(text, last).removesuffix(self.trailer).rstrip()
        controls = self.controls.finditer(text, max(len(text) - LONGEST_CONTROL, 0))
        return text, [control[0] for control in controls if control.end() == len(text)]


def template_for(vocabulary: Vocabulary, tools: list[Any], options: dict[str, Any]) -> Template:
    tokenizer = vocabulary.tokenizer
    if not tokenizer.chat_template:
        raise RowError(
            f"rows of 'messages' need a chat template, which {tokenizer.name_or_path} does not have. Set "
            "`chat_template:` in the config to a Jinja file, or `tokenizer:` to one that has a template, such as "
            "that of the model's instruction-tuned version."
        )
    try:
        source = tokenizer.get_chat_template(tools=tools or None)
    except ValueError as error:
        raise RowError(f"{error} Set `chat_template:` in the config to a file with one of them.") from error
    return probed_template(vocabulary, source, as_json(options))


@functools.lru_cache(MOST_CACHED_TEMPLATES)
def end_tokens(vocabulary: Vocabulary) -> frozenset[int | None]:
    """Return the tokens after which a text needs no other end: the tokenizer's, and those of its template's turns."""
    stops = []
    with contextlib.suppress(RowError):
        stops = template_for(vocabulary, [], {}).stops
    return frozenset([vocabulary.end, vocabulary.infill_end, *map(vocabulary.controls.get, stops)])


@functools.lru_cache(MOST_CACHED_TEMPLATES)
def inner_tokens(vocabulary: Vocabulary) -> frozenset[int | None]:
    """Return the control tokens after which a model must go on, such as gpt-oss's <|channel|> and <|end|>."""
    inner = {vocabulary.tokenizer.bos_token_id, vocabulary.tokenizer.unk_token_id}
    with contextlib.suppress(RowError):
        template = template_for(vocabulary, [], {})
        turns = [(template.probe(QUESTION, last).text, last) for last in (ANSWER, CALLING)]
        written = set(template.controls.findall(template.source + turns[0][0]))
        stops = {stop for turn in turns for stop in template.through_stop(*turn)[1]}
        inner.update(map(vocabulary.controls.get, written - stops))
    return frozenset(inner - {vocabulary.end, vocabulary.infill_end})


@functools.lru_cache(MOST_CACHED_TEMPLATES)
def probed_template(vocabulary: Vocabulary, source: str, options: str) -> Template:
    variables = json.loads(options)
    arguments = {*inspect.signature(vocabulary.tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
    if taken := sorted(arguments.intersection(variables)):
        raise RowError(f"chat_template_kwargs is for the template's own variables, and cannot set {brief(taken[0])}.")
    return Template(vocabulary, source, variables)


def set_chat_template(tokenizer: Any, config: Config) -> None:
    """Put the config's template, if it names one, on the tokenizer, with which it is saved."""
    if config.chat_template is None:
        return
    if "{{" in config.chat_template or "{%" in config.chat_template:
        raise InputError(f"{config.file}: chat_template names a file. Save the template as one, and give its path.")
    file = config.locate(config.chat_template)
    tokenizer.chat_template = read_text(file)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: not a valid Jinja template: {error.message}") from error
    except Exception:  # It compiles. What it makes of the real rows is reported with those.
        return
