"""Bring the ways to write a conversation to one: a list of messages with a role and a content."""

from collections.abc import Mapping
from typing import Any

from logitless.finetune.data.documents import normalised, plain_key, text_field
from logitless.finetune.data.readers.json_rows import list_field
from logitless.finetune.errors import RowError, brief, suggestion

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
SHAREGPT_KEYS = {"from": "role", "value": "content"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}


def chat_messages(fields: Mapping[str, Any], *keys: str) -> list[Message]:
    written = [message for key in keys for message in list_field(fields, key)]
    messages = [read_message(message, number) for number, message in enumerate(written, start=1)]
    messages = system_message(fields) + messages
    if messages and messages[0]["role"] == "assistant":
        raise RowError("the assistant speaks first. Put a system or user message before it.")
    return messages


def read_message(written: Any, number: int) -> Message:
    message = normalised(written.items(), SHAREGPT_KEYS) if isinstance(written, dict) else {}
    if "role" not in message:
        raise RowError(f"message {number} must have a 'role' and a 'content', but is {brief(written)}.")
    role = SHAREGPT_ROLES.get(plain_key(message["role"]), plain_key(message["role"]))
    if role not in ROLES:
        raise RowError(f"message {number} has the role {brief(role)}, not one of {ROLES}.{suggestion(role, ROLES)}")
    content = message.get("content", "" if message.get("tool_calls") else None)
    if not isinstance(content, str):
        raise RowError(f"message {number} must have text as its 'content', but is {brief(written)}.")
    return message | {"role": role, "content": content}


def system_message(fields: Mapping[str, Any]) -> list[Message]:
    return [{"role": "system", "content": text}] if (text := text_field(fields, "system")) else []


def alpaca_messages(fields: Mapping[str, Any]) -> list[Message]:
    request = "\n\n".join(filter(None, (text_field(fields, key) for key in ("instruction", "input"))))
    messages = system_message(fields)
    for pair in [*list_field(fields, "history"), [request, text_field(fields, "output")]]:
        if not (isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
            raise RowError(f"'history' must hold pairs of a request and an answer, not {brief(pair)}.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def alpaca_prompt(messages: list[Message]) -> str:
    """All but the last answer, in Alpaca's headings, for a tokenizer with no chat template."""
    headings = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
    earlier = "".join(f"{headings[message['role']]}{message['content']}\n\n" for message in messages[:-1])
    return earlier + headings["assistant"]
