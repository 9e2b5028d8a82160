"""Random chats on every template that TRL ships, against plain renderings of each prefix and TRL's own masks."""

import collections
import functools
import importlib.metadata
import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest

from logitless.finetune.data.formats.chat.messages import read_chat
from logitless.finetune.data.formats.chat.template import template_for
from tests.finetune.chats import TEMPLATES, TOOLS, Encoding, assistant, result, system, user, vocabulary_for

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
CHATS_A_TEMPLATE = 3
WORD = re.compile(r"W\d{4}")
# As long as a numbered word. Templates write these themselves.
REPEATED = ["final", "think", "tools", "model", "<tab>"]


def random_chat(seed, words):
    """The shape depends on `seed` alone, and the texts come from `words`."""
    dice = random.Random(seed)
    with_calls, reasoning, empty = (
        dice.random() < 0.5,
        dice.choice(["", "", "field", "inline"]),
        dice.choice([0, 0, 0.3]),
    )

    def text():
        return "" if dice.random() < empty else dice.choice(["", "", "  "]) + next(words) + dice.choice(["", "", "\n"])

    def answer(content, *arguments):
        if reasoning == "field" and dice.random() < 0.7:
            return assistant(content, *arguments, reasoning_content=next(words))
        if reasoning == "inline" and dice.random() < 0.7:
            content = f"<think>\n{next(words)}\n</think>\n\n{content or ''}"
        return assistant(content, *arguments)

    messages = [system(next(words))] if dice.random() < 0.4 else []
    for _ in range(dice.randint(1, 3)):
        messages += [user(text()) for _ in range(1 + (dice.random() < 0.05))]
        for _ in range(dice.randint(0, 2) if with_calls else 0):
            count = 1 + (dice.random() < 0.15)
            messages.append(
                answer(text() if dice.random() < 0.25 else None, *({"city": next(words)} for _ in range(count)))
            )
            messages += [result(text(), number) for number in range(count)]
        messages += [answer(text()) for _ in range(1 + (dice.random() < 0.05))]
        messages += [system(next(words))] if dice.random() < 0.05 else []
    return {"messages": [*messages, user(next(words)), answer(next(words))], "tools": TOOLS if with_calls else []}


class Reference:
    """Renders each prefix of a chat in full."""

    def __init__(self, name, row):
        self.tokenizer, self.tools = vocabulary_for(name).tokenizer, row["tools"] or None
        spelling = template_for(vocabulary_for(name), row["tools"], {}).spelling
        self.messages = [spelling.message(message) for message in read_chat(row, "messages").messages]
        self.turns = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        self.words = {index: set(WORD.findall(str(self.messages[index]))) for index in self.turns}
        try:
            self.through = {index: self.render(index + 1) for index in self.turns}
            self.prompts = {index: self.render(index, add_generation_prompt=True) for index in self.turns}
        except Exception:
            self.through = None

    def render(self, count, **options):
        return self.tokenizer.apply_chat_template(self.messages[:count], self.tools, **{"tokenize": False} | options)

    def drops_a_target(self):
        return any(word not in self.through[index] for index in self.turns for word in self.words[index])


def check_chat(name, seed):
    """Return whether the template could train the chat."""
    row = random_chat(seed, (f"W{number:04}" for number in itertools.count()))
    encoding, reference = Encoding(name, row), Reference(name, row)
    if reference.through is None:
        return False
    # After an answer that the template writes as nothing, there may be no telling where a second one starts.
    answers_twice = any(index + 1 in reference.turns for index in reference.turns)
    if not encoding.samples:
        (finding,) = [finding for finding in encoding.findings if finding.severity == "error"]
        is_lost = finding.code == "dropped-target" and reference.drops_a_target()
        assert is_lost or (answers_twice and "cannot tell where" in finding.message)
        return False
    trained = collections.Counter(word for parts in encoding.trained for part in parts for word in WORD.findall(part))
    wanted = collections.Counter(word for words in reference.words.values() for word in words)
    assert trained < wanted if "masked-target" in encoding.codes else trained == wanted
    has_marks = re.search(r"{%-?\s*generation", reference.tokenizer.chat_template)
    for sample, text in zip(encoding.samples, encoding.texts, strict=True):
        last = max((index for index in reference.turns if text.startswith(reference.through[index])), default=None)
        assert last is not None
        expected = reference.render(
            last + 1, tokenize=True, return_dict=True, return_assistant_tokens_mask=bool(has_marks)
        )
        ids, is_target = sample.input_ids.tolist(), sample.labels != -100
        assert ids[: len(expected["input_ids"])] == expected["input_ids"]
        assert text.removeprefix(reference.through[last]) in ("", "<|user|>", "<|observation|>")
        if has_marks:
            mask = np.array(expected["assistant_masks"], bool)
            assert (is_target == mask).all() if len(encoding.samples) == 1 else not (is_target & ~mask).any()
    if not has_marks:
        check_boundaries(name, encoding, reference)
    # Gemma 4 moves a call's text behind its result, Mistral moves the system message to the last request, and others
    # move the tools to a late system message. Anywhere else only a loss of text makes several samples.
    moves = name.startswith(("gemma4", "diffusion_gemma", "mistral")) or "system" in [
        each["role"] for each in row["messages"][1:]
    ]
    if len(encoding.samples) > 1 and not answers_twice and not moves:
        whole = reference.through[reference.turns[-1]]
        assert any(word not in whole for text in reference.through.values() for word in WORD.findall(text))
    repeated = Encoding(name, random_chat(seed, itertools.repeat(random.Random(seed).choice(REPEATED))))
    assert [(each.labels != -100).tolist() for each in repeated.samples] == [
        (each.labels != -100).tolist() for each in encoding.samples
    ]
    return True


def check_boundaries(name, encoding, reference):
    """Each turn is one stretch, which starts where its generation prompt ends and ends with a control token."""
    controls = tuple(vocabulary_for(name).controls)
    parts = [part for parts in encoding.trained for part in parts]
    assert all(part.endswith(controls) for part in parts)
    if all(index + 1 not in reference.turns for index in reference.turns):
        assert len(parts) == len(reference.turns)
    for shown, text in zip(encoding.shown, encoding.texts, strict=True):
        for index, prompt in reference.prompts.items():
            word = min(reference.words[index], default=None)
            stretches = [
                found for found in re.finditer(r"\[\[(.*?)\]\]", shown, re.DOTALL) if word and word in found[1]
            ]
            if stretches and text.startswith(prompt) and index - 1 not in reference.turns:
                assert re.sub(r"\[\[(.*?)\]\]", r"\1", shown[: stretches[0].start()], flags=re.DOTALL) == prompt


@pytest.mark.parametrize("name", NAMES)
def test_random_chats(name):
    # Asked for here, while the template is compiled: transformers does not keep this many.
    assert outcomes_of(name)["Several turns"] == 1
    trainable = 0
    for attempt in range(60 * CHATS_A_TEMPLATE):
        trainable += check_chat(name, f"{name} {attempt}")
        if trainable == CHATS_A_TEMPLATE:
            return
    pytest.fail(f"only {trainable} chats were trained")


KINDS = {
    "Several turns": [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")],
    "A system message": [system("S"), user("Q1"), assistant("A1"), user("Q2"), assistant("A2")],
    "A tool call": [
        user("Q1"),
        assistant(None, {"city": "Oslo"}),
        result("3"),
        assistant("A1"),
        user("Q2"),
        assistant("A2"),
    ],
    "Text with a tool call": [
        user("Q1"),
        assistant("A0", {"city": "Oslo"}),
        result("3"),
        assistant("A1"),
        user("Q2"),
        assistant("A2"),
    ],
    "Two calls at once": [
        user("Q1"),
        assistant(None, {"city": "Oslo"}, {"city": "Rome"}),
        result("3"),
        result("9", 1),
        assistant("A1"),
    ],
    "Reasoning in its own field": [
        user("Q1"),
        assistant("A1", reasoning_content="R1"),
        user("Q2"),
        assistant("A2", reasoning_content="R2"),
    ],
    "Reasoning in `<think>` tags": [
        user("Q1"),
        assistant("<think>\nR1\n</think>\n\nA1"),
        user("Q2"),
        assistant("<think>\nR2\n</think>\n\nA2"),
    ],
}


@functools.cache
def outcomes_of(name):
    outcomes = {}
    for kind, messages in KINDS.items():
        encoding = Encoding(name, {"messages": messages, "tools": TOOLS if "call" in kind else []})
        is_masked = "masked-target" in encoding.codes
        outcomes[kind] = "masked" if is_masked else min(len(encoding.samples), 2) or encoding.codes[0]
    return outcomes


def table_row(kind):
    outcomes = collections.Counter(outcomes_of(name)[kind] for name in NAMES)
    counts = [outcomes[key] for key in (1, 2, "masked", "dropped-target", "broken-row")]
    assert sum(counts) == len(NAMES)
    return f"| {kind} | {' | '.join(map(str, counts))} |"


def test_the_manual_counts_the_templates_that_train_each_kind_of_chat():
    manual = (Path(__file__).parents[5] / "docs" / "chats.md").read_text()
    if f"TRL {importlib.metadata.version('trl')} ships {len(NAMES)} " not in manual:
        pytest.skip("the manual counts the templates of another TRL")
    table = "\n".join(map(table_row, KINDS))
    assert table in manual, table
