"""Small data folders for tests."""

import json


def rows_of(name, count=2):
    return [{"prompt": f"{name} {number}:", "completion": " x"} for number in range(count)]


def lines_of(name, count=2):
    return "".join(json.dumps(row) + "\n" for row in rows_of(name, count))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def texts_in(built, split):
    return [built.tokenizer.decode(each.sample.input_ids.tolist()) for each in built.data.samples(split)]


def names_in(built, split="train"):
    """The first word of each sample, without repeats. `rows_of` puts the name there."""
    return list(dict.fromkeys(text.split()[0] for text in texts_in(built, split)))


def call_rows():
    """Two chats whose calls and tools have different keys."""

    def chat(name, arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        properties = {key: {"type": "string"} for key in arguments}
        return {
            "messages": [{"role": "user", "content": "w"}, {"role": "assistant", "tool_calls": [call]}],
            "tools": [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}],
        }

    return [chat("weather", {"city": "Oslo", "day": "2024-05-17"}), chat("double", {"x": 1})]
