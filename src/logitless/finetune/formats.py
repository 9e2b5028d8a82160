"""Turn a document into token ids and labels. Its fields say what it is: a chat, a prompt and completion, or text."""

from typing import Any

from logitless.finetune.chat import encode_chat
from logitless.finetune.documents import Document
from logitless.finetune.errors import InputError, brief, suggestion
from logitless.finetune.samples import Sample, cut_to_length, shared_length, split_into_windows
from logitless.finetune.tally import Tally

# In order of precedence: exported chat sets often repeat a part of the conversation as `prompt` or `text`.
FORMATS = {"chat": ("messages",), "completion": ("prompt", "completion"), "text": ("text",)}


def encode(document: Document, tokenizer: Any, max_length: int, tally: Tally) -> list[Sample]:
    """The samples that a document gives: none if it has nothing to learn from."""
    where, name = document.where, format_of(document)
    used = (*FORMATS[name], "tools") if name == "chat" else FORMATS[name]
    if unused := sorted(key for key, value in document.fields.items() if key not in used and value is not None):
        tally.note(f"with fields that are not trained on: {brief(unused)}", "row", where)
    if name == "text":
        return split_into_windows(encode_text(document, tokenizer), max_length)
    sample = encode_chat(document, tokenizer) if name == "chat" else encode_completion(document, tokenizer)
    if not sample.targets:
        return []
    kept = cut_to_length(sample, max_length, tokenizer.bos_token_id)
    if lost := len(sample) - len(kept):
        lost_targets = sample.targets - kept.targets
        tally.note(f"cut to max_length {max_length}", "row", where)
        tally.note("of context lost to that cut", "token", where, lost - lost_targets)
        tally.note("lost to that cut", "target token", where, lost_targets)
    return [kept]


def format_of(document: Document) -> str:
    # A table exported to JSON has null in the columns that a row does not use.
    present = {key for key, value in document.fields.items() if value is not None}
    for name, keys in FORMATS.items():
        if present.issuperset(keys):
            return name
    known = [key for keys in FORMATS.values() for key in keys]
    hints = (suggestion(key, known) for key in document.fields if key not in known)
    raise InputError(
        f"{document.where}: a row needs 'text', 'messages', or both 'prompt' and 'completion', "
        f"but this is {brief(document.fields)}.{next(filter(None, hints), '')}"
    )


def text_field(document: Document, key: str) -> str:
    value = document.fields[key]
    if not isinstance(value, str):
        raise InputError(f"{document.where}: {key!r} must be text, not {brief(value)}.")
    return value


def encode_text(document: Document, tokenizer: Any) -> Sample:
    text = text_field(document, "text")
    if not text.strip():
        return Sample([], [])
    # A row may be formatted with special tokens on purpose. A source file that spells one only mentions it.
    ids = with_end(tokenizer(text, split_special_tokens=document.is_file, verbose=False)["input_ids"], tokenizer)
    return Sample.of(ids, [True] * len(ids))


def encode_completion(document: Document, tokenizer: Any) -> Sample:
    prompt, completion = text_field(document, "prompt"), text_field(document, "completion")
    if not completion:
        return Sample([], [])
    # Tokenised alone, a completion would gain a leading space from some tokenizers. A token that straddles the
    # boundary is a target, since the model has to produce a part of it.
    prompt_ids, ids = tokenizer([prompt, prompt + completion], verbose=False)["input_ids"]
    shared = shared_length(prompt_ids, ids)
    ids = with_end(ids, tokenizer)
    return Sample.of(ids, [position >= shared for position in range(len(ids))])


def with_end(ids: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]
