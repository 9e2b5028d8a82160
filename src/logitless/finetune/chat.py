"""Encode a conversation with the tokenizer's chat template, with the loss on the assistant's turns.

Few templates mark those turns, so we find them: a turn is the text that the template adds to the conversation
before it, once that has been given its generation prompt.
"""

from typing import Any

import jinja2

from logitless.finetune.documents import Document
from logitless.finetune.errors import InputError, brief, suggestion
from logitless.finetune.samples import Sample, shared_length

ROLES = ("system", "developer", "user", "assistant", "tool")


def encode_chat(document: Document, tokenizer: Any) -> Sample:
    check_tokenizer(tokenizer, document.where)
    messages = document.fields["messages"]
    check_messages(messages, document.where)
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not turns:
        return Sample([], [])
    text = render(document, tokenizer, len(messages))
    spans = [turn_span(document, tokenizer, index, text) for index in turns]
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    # Some tokenizers report a whitespace token as an empty range, so a token is placed by where it ends.
    is_target = [any(start < stop <= end for start, end in spans) for _, stop in encoded["offset_mapping"]]
    return Sample.of(encoded["input_ids"], is_target)


def check_tokenizer(tokenizer: Any, where: str) -> None:
    lacking = "a chat template" if not tokenizer.chat_template else None if tokenizer.is_fast else "a tokenizer.json"
    if lacking:
        raise InputError(
            f"{where}: rows of 'messages' need {lacking}, which {tokenizer.name_or_path} does not have. "
            "Set `tokenizer:` in the config to one that does, such as that of the model's instruction-tuned version."
        )


def check_messages(messages: Any, where: str) -> None:
    if not isinstance(messages, list):
        raise InputError(f"{where}: 'messages' must be a list, not {brief(messages)}.")
    for number, message in enumerate(messages, start=1):
        place = f"{where}: message {number}"
        if not isinstance(message, dict) or "role" not in message:
            raise InputError(f"{place} must have a 'role' and a 'content', but is {brief(message)}.")
        role, content = message["role"], message.get("content")
        if role not in ROLES:
            raise InputError(f"{place} has the role {brief(role)}, not one of {ROLES}.{suggestion(role, ROLES)}")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f"{place} must have text as its 'content', but is {brief(message)}.")
    if messages and messages[0]["role"] == "assistant":
        raise InputError(f"{where}: the assistant speaks first. Put a system or user message before it.")


def render(document: Document, tokenizer: Any, count: int, prompt: bool = False) -> str:
    messages, tools = document.fields["messages"][:count], document.fields.get("tools")
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(f"{document.where}: the chat template refuses this conversation: {error}") from error


def turn_span(document: Document, tokenizer: Any, index: int, text: str) -> tuple[int, int]:
    """Where in `text` the assistant's message `index` lies, up to and including its end-of-turn token."""
    before = render(document, tokenizer, index, prompt=True)
    through = render(document, tokenizer, index + 1).rstrip()
    if text.startswith(before) and text.startswith(through):
        return len(before), len(through)
    # Some templates write a turn differently while it is the last, with a reasoning block for one. Then it is found
    # by its content, and includes the special token that follows.
    content = (document.fields["messages"][index].get("content") or "").strip()
    start = text.find(content, shared_length(before, text)) if content else -1
    if start < 0:
        raise InputError(
            f"{document.where}: cannot tell which tokens belong to message {index + 1}, because the chat template "
            "rewrites it. Give this conversation as rows of 'prompt' and 'completion'."
        )
    end = start + len(content)
    markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    ends = [at + len(marker) for marker in markers if (at := text.find(marker, end)) >= 0 and not text[end:at].strip()]
    return start, max(ends, default=end)
