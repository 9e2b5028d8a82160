"""Chats that are too long, and the work that a long chat takes."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitless.finetune.data.formats.chat import disguise, windows
from logitless.finetune.data.formats.chat.template import Template
from tests.finetune.chats import TOOLS, Encoding, assistant, result, system, user

RULES = "Always answer in Norwegian."


def long_chat(turns, steps=0, **others):
    messages = [system(RULES)]
    for turn in range(turns):
        messages.append(user(f"Q{turn}."))
        for step in range(steps):
            messages += [assistant(None, {"city": f"C{turn}-{step}."}, **others), result(f"R{turn}-{step}.")]
        messages.append(assistant(f"A{turn}.", **others))
    return messages


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.sampled_from(["qwen2_5", "qwen3", "gptoss", "glm4moe", "gemma4_v10_training"]),
    st.integers(1, 12),
    st.integers(0, 6),
    st.integers(1100, 1800),
    st.booleans(),
)
def test_windows_train_every_turn_once_with_what_it_answers(template, turns, steps, max_length, thinks):
    others = {"reasoning_content": "hm"} if thinks and template != "qwen2_5" else {}
    chat = long_chat(turns, steps, **others)
    encoding = Encoding(template, {"messages": chat, "tools": TOOLS}, max_length=max_length)
    trained = re.findall(r"[AC][\d-]+\.", str(encoding.trained))
    assert trained == re.findall(r"[AC][\d-]+\.", str(chat)) and set(encoding.codes) <= {"split-chat"}
    for sample, text, parts in zip(encoding.samples, encoding.texts, encoding.trained, strict=True):
        assert len(sample) <= max_length and RULES in text and "The temperature" in text
        for turn, step in re.findall(r"[AC](\d+)(?:-(\d+))?\.", str(parts)):
            previous = int(step or steps) - 1
            assert f"Q{turn}." in text and (previous < 0 or f"R{turn}-{previous}." in text)


def test_a_long_chat_loses_no_target():
    whole, cut = (Encoding("qwen2_5", long_chat(200), max_length=length) for length in (10**6, 1024))
    assert [part for parts in cut.trained for part in parts] == whole.trained[0] and cut.codes == ["split-chat"]
    assert all(text.startswith(f"<|im_start|>system\n{RULES}<|im_end|>\n<|im_start|>user\nQ") for text in cut.texts)


@pytest.mark.parametrize("as_completion", [False, True])
def test_the_only_answer_of_a_long_chat_does_not_lose_its_history_silently(as_completion):
    chat = long_chat(40)
    row, loss_on = ({"prompt": chat[:-1], "completion": chat[-1:]}, "targets") if as_completion else (chat, "last")
    encoding = Encoding("qwen2_5", row, max_length=256, loss_on=loss_on)
    assert (encoding.trained, encoding.codes) == ([["A39.<|im_end|>"]], ["split-chat"])
    assert RULES in encoding.texts[0] and "Q38." in encoding.texts[0] and "Q0." not in encoding.texts[0]


def test_a_long_request_loses_its_start_and_keeps_the_system_message_and_its_header():
    chat = [system(RULES), user("word " * 60 + "end?"), assistant("Ja")]
    encoding = Encoding("qwen2_5", chat, max_length=70)
    asked = f"<|im_start|>system\n{RULES}<|im_end|>\n<|im_start|>user\n word end?<|im_end|>\n"
    assert encoding.shown == [f"{asked}<|im_start|>assistant\n[[Ja<|im_end|>]]\n"]
    (finding,), whole = encoding.findings, len(Encoding("qwen2_5", chat).samples[0])
    assert (finding.code, finding.lost_tokens) == ("truncated", whole - 70) and f"needs {whole}" in finding.fix


def test_a_call_that_is_too_long_does_not_take_the_next_answer_with_it():
    chat = [system("S"), user("Q"), assistant(None, {"lines": ["x" * 300 + "end"]}), result("R"), assistant("Done")]
    encoding = Encoding("qwen2_5", chat, max_length=200)
    assert encoding.trained == [["Done<|im_end|>"]] and '{"lines": ["xx' in encoding.texts[0]
    assert {each.code: each.count for each in encoding.findings} == {
        "target-too-long": 1,
        "truncated": 1,
        "split-chat": 1,
    }


def test_a_system_message_is_cut_last_and_an_answer_never():
    encoding = Encoding("qwen2_5", [system("x" * 99), user("Q"), assistant("Ja")], max_length=64)
    assert (encoding.trained, encoding.codes) == ([["Ja<|im_end|>"]], ["truncated"])
    encoding = Encoding("qwen2_5", [*long_chat(1), user("Q"), assistant("x" * 200)], max_length=99)
    assert (encoding.trained, encoding.codes) == ([["A0.<|im_end|>"]], ["target-too-long"])


@pytest.mark.parametrize(
    ("chat_of", "max_length"),
    [
        (long_chat, 10**6),
        (long_chat, 512),
        (lambda size: long_chat(1, size), 10**6),
        (lambda size: long_chat(1, size, reasoning_content="hm"), 10**6),
        (lambda size: long_chat(size, reasoning_content="hm"), 256),
    ],
    ids=["one sample", "windows", "steps", "steps with reasoning", "windows with reasoning"],
)
def test_ten_times_the_turns_render_about_ten_times_the_messages(monkeypatch, chat_of, max_length):
    counts, render = [], Template.render
    Encoding("qwen3", chat_of(1))  # The template's probes are not counted.
    monkeypatch.setattr(
        Template,
        "render",
        lambda self, messages, *rest, **options: (
            counts.append(len(messages)) or render(self, messages, *rest, **options)
        ),
    )
    totals = []
    for size in (40, 400):
        counts.clear()
        assert Encoding("qwen3", chat_of(size), max_length=max_length).samples
        totals.append(sum(counts))
    assert totals[1] < 13 * totals[0]


def test_a_huge_message_is_never_tokenised_at_once(monkeypatch):
    sizes, with_offsets, plain = [], disguise.encode_with_spans, windows.encode
    monkeypatch.setattr(
        disguise,
        "encode_with_spans",
        lambda backend, text, start: sizes.append(len(text)) or with_offsets(backend, text, start),
    )
    monkeypatch.setattr(windows, "encode", lambda backend, texts: sizes.append(len(texts[0])) or plain(backend, texts))
    monkeypatch.setattr(windows, "BLOCK_CHARACTERS", 5000)
    encoding = Encoding("qwen2_5", [user("word " * 20_000), assistant("Ja")], max_length=256)
    assert (encoding.trained, encoding.codes) == ([["Ja<|im_end|>"]], ["truncated"]) and max(sizes) <= 5000
