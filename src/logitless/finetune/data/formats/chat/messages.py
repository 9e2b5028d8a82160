"""Read the ways to write a conversation (OpenAI's, ShareGPT's, Alpaca's, TRL's) into one."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from logitless.finetune.data.documents import as_text, flag_field, normalised, plain_key, text_field
from logitless.finetune.data.readers.json_rows import checked_row, list_field, parse
from logitless.finetune.errors import RowError, brief, suggestion

ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
SHAREGPT_KEYS = {"from": "role", "value": "content"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# OpenAI's, and those of other trainers. 0 or false makes a message context only.
TRAINING_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask")
NULLABLE = ("default", "const")  # In a JSON Schema.
TEXT_PARTS = ("text", "input_text", "output_text")


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    others: dict[str, Any] = dataclasses.field(default_factory=dict)  # Such as its id.


@dataclasses.dataclass(frozen=True)
class Message:
    role: str
    content: str | dict[str, Any]  # Only a tool's result can be a mapping.
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    others: dict[str, Any] = dataclasses.field(default_factory=dict)  # They reach the template as they are.
    is_target: bool = False
    number: int = 0  # In its row, from 1. A `system` field has none.
    has_content: bool = True  # False if it was null or missing, which some templates tell from empty.


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] = dataclasses.field(default_factory=list)

    @property
    def targets(self) -> list[int]:
        """List the indices of the turns to train. An opening greeting answers nothing, so it is context."""
        return [index for index, message in enumerate(self.messages) if message.is_target and index]


def as_context(message: Message) -> Message:
    return dataclasses.replace(message, is_target=False)


def read_tools(fields: Mapping[str, Any]) -> list[Any]:
    functions = [{"type": "function", "function": function} for function in list_field(fields, "functions")]
    return without_nulls([*(as_object(tool, "each of 'tools'") for tool in list_field(fields, "tools")), *functions])


def read_chat(fields: Mapping[str, Any], key: str, context_key: str = "") -> Chat:
    """Read the messages under `key`, after those under `context_key`, of which none is a target."""
    context = list_field(fields, context_key)
    written = enumerate([*context, *list_field(fields, key)], start=1)
    messages = [read_message(message, number) for number, message in written]
    messages[: len(context)] = map(as_context, messages[: len(context)])
    tools = read_tools(fields)
    declared = dict(filter(None, map(declared_arguments, tools)))
    return Chat(system_message(fields) + [without_filler(message, declared) for message in messages], tools)


def without_nulls(schema: Any) -> Any:
    """Drop from tools the nulls that a table has filled in for other rows' keys. Only a few keywords can mean one."""
    if isinstance(schema, list):
        return [without_nulls(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: without_nulls(each) for key, each in schema.items() if each is not None or key in NULLABLE}


def declared_arguments(tool: dict[str, Any]) -> tuple[str, set[str]] | None:
    match tool.get("function", tool):
        case {"name": str(name), "parameters": {"properties": dict(properties)}}:
            return name, set(properties)
    return None


def without_filler(message: Message, declared: Mapping[str, set[str]]) -> Message:
    """Drop each null argument that the called tool does not have, which a table has filled in likewise."""

    def cleaned(call: Call) -> Call:
        own = declared.get(call.name, call.arguments)
        arguments = {key: value for key, value in call.arguments.items() if value is not None or key in own}
        return dataclasses.replace(call, arguments=arguments)

    return dataclasses.replace(message, calls=tuple(map(cleaned, message.calls))) if message.calls else message


def read_message(written: Any, number: int) -> Message:
    fields = normalised(written.items(), SHAREGPT_KEYS) if isinstance(written, dict) else {}
    if "role" not in fields:
        raise RowError(f"message {number} must have a 'role' and a 'content', but is {brief(written)}.")
    spelt = plain_key(fields["role"])
    role = OTHER_ROLES.get(spelt, spelt)
    if role not in ROLES:
        raise RowError(f"message {number} has the role {brief(role)}, not one of {ROLES}.{suggestion(role, ROLES)}")
    try:
        if spelt == "function_call":
            fields["function_call"] = fields.pop("content", None) or fields.get("function_call", {})
        calls = read_calls(fields)
        reasoning = next(filter(None, (text_field(fields, key) for key in REASONING_KEYS)), "")
        content = read_content(fields.get("content", "" if calls or reasoning else None), role)
        is_trained = all(flag_field(fields, key) for key in TRAINING_KEYS)
        if fields.get("tool_responses"):
            raise RowError("'tool_responses' must be given as messages with the role 'tool'.")
    except RowError as error:
        raise RowError(f"message {number}: {error}") from error
    if content is None:
        raise RowError(f"message {number} must have text as its 'content', but is {brief(written)}.")
    read = ("role", "content", "tool_calls", "function_call", *REASONING_KEYS, *TRAINING_KEYS)
    others = {key: value for key, value in fields.items() if key not in read}
    return Message(
        role, content, reasoning, calls, others, role == "assistant" and is_trained, number, "content" in fields
    )


def read_content(content: Any, role: str) -> str | dict[str, Any] | None:
    if isinstance(content, list):
        if all(map(is_text_part, content)) and (content or role != "tool"):
            return "".join(part["text"] for part in content)
        if role != "tool":
            odd = next(part for part in content if not is_text_part(part))
            raise RowError(f"only text can be trained on, but a part of its 'content' is {brief(odd)}.")
    if role == "tool" and isinstance(content, dict | list | bool):
        return content if content and isinstance(content, dict) else as_json(content)
    return as_text(content)


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)


def read_calls(fields: Mapping[str, Any]) -> tuple[Call, ...]:
    legacy = fields.get("function_call", "")
    legacy = from_json(legacy, "a function call") if isinstance(legacy, str) and legacy else legacy
    written = [*list_field(fields, "tool_calls"), *(legacy if isinstance(legacy, list | str) else [legacy])]
    return tuple(read_call(as_object(call, "a tool call")) for call in written)


def read_call(written: dict[str, Any]) -> Call:
    function = as_object(written.get("function") or written, "a tool call's 'function'")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise RowError(f"a tool call must have a 'name', but is {brief(written)}.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    read = ("function", "name", "arguments", "parameters")
    others = {key: value for key, value in written.items() if key not in read and value is not None}
    return Call(function["name"], as_object(arguments, "a tool call's 'arguments'"), others)


def as_object(value: Any, what: str) -> dict[str, Any]:
    """Return a mapping, which OpenAI and tables write as JSON text."""
    parsed = from_json(value, what) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise RowError(f"{what} must be a JSON object, not {brief(value)}.")
    return parsed


def from_json(text: str, what: str) -> Any:
    try:
        return checked_row({what: parse(text)}, text)[what]
    except RowError as error:
        raise RowError(f"{what} must be a JSON object: {error}") from error


def as_json(value: Any) -> str:
    """Write `value` as the `tojson` of chat templates does."""
    return json.dumps(value, ensure_ascii=False, default=str)


def system_message(fields: Mapping[str, Any]) -> list[Message]:
    return [Message("system", text)] if (text := text_field(fields, "system")) else []


def read_alpaca(fields: Mapping[str, Any]) -> Chat:
    request = "\n\n".join(filter(None, (text_field(fields, key) for key in ("instruction", "input"))))
    messages = system_message(fields)
    for number, pair in enumerate([*list_field(fields, "history"), [request, text_field(fields, "output")]]):
        asked, answer = map(as_text, pair) if isinstance(pair, list) and len(pair) == 2 else (None, None)
        if asked is None or answer is None:
            raise RowError(f"'history' must hold pairs of a request and an answer, not {brief(pair)}.")
        messages.append(Message("user", asked, number=2 * number + 1))
        messages.append(Message("assistant", answer, is_target=True, number=2 * number + 2))
    return Chat(messages, read_tools(fields))


def alpaca_prompt(chat: Chat) -> str:
    """Write all but the last answer under Alpaca's headings, for a tokenizer with no chat template."""
    if chat.tools:
        raise RowError("the row has 'tools', which only a chat template can write. Set `chat_template` in the config.")
    headings = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
    earlier = "".join(f"{headings[message.role]}{message.content}\n\n" for message in chat.messages[:-1])
    return earlier + headings["assistant"]
