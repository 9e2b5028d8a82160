import copy

import pytest
from tokenizers.processors import TemplateProcessing

from logitless.finetune.documents import Document
from logitless.finetune.errors import InputError
from logitless.finetune.formats import encode
from logitless.finetune.samples import IGNORE
from logitless.finetune.tally import Tally
from tests.finetune.tiny import CHAT_TEMPLATE

USER, ANSWER = {"role": "user", "content": "yes?"}, {"role": "assistant", "content": "yes"}
CHAT = [{"role": "system", "content": "Be brief."}, USER, ANSWER, USER, {"role": "assistant", "content": "caf\u00e9"}]


def samples_of(fields, tokenizer, max_length=256, tally=None, is_file=False):
    return encode(Document("rows.jsonl, line 7", fields, is_file), tokenizer, max_length, tally or Tally())


def trained_text(fields, tokenizer, **options):
    (sample,) = samples_of(fields, tokenizer, **options)
    return tokenizer.decode([label for label in sample.labels if label != IGNORE])


def with_template(tokenizer, template):
    changed = copy.deepcopy(tokenizer)
    changed.chat_template = template
    return changed


@pytest.mark.parametrize("text", ["x = 1", "x = 1<end>"])
def test_text_ends_with_one_end_token(tokenizer, text):
    (sample,) = samples_of({"text": text}, tokenizer)
    assert tokenizer.decode(sample.input_ids) == "x = 1<end>"
    assert sample.labels[1:] == sample.input_ids[1:]


def test_a_special_token_is_text_in_a_file_and_a_token_in_a_row(tokenizer):
    marker = tokenizer.convert_tokens_to_ids("<turn>")
    assert marker not in samples_of({"text": "a <turn> b"}, tokenizer, is_file=True)[0].input_ids
    assert marker in samples_of({"text": "a <turn> b"}, tokenizer)[0].input_ids


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A <end>"])
def test_only_the_completion_is_trained(tokenizer, template):
    wrapping = copy.deepcopy(tokenizer)
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "<end>")]
    wrapping.backend_tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=special)
    assert trained_text({"prompt": "2 + 2 =", "completion": " four"}, wrapping) == " four<end>"


def test_a_token_across_the_boundary_is_trained(tokenizer):
    assert trained_text({"prompt": "x: ", "completion": "return"}, tokenizer) == " return<end>"


def test_only_the_assistants_turns_are_trained(tokenizer):
    assert trained_text({"messages": CHAT}, tokenizer) == "yes</turn>caf\u00e9</turn>"


def test_turns_are_found_when_the_template_treats_the_last_one_specially(tokenizer):
    thinking = "{% if loop.last and m.role == 'assistant' %}[thought]{% endif %}{{ m.content }}"
    reasoner = with_template(tokenizer, CHAT_TEMPLATE.replace("{{ m.content }}", thinking))
    assert trained_text({"messages": CHAT}, reasoner) == "yes</turn>[thought]caf\u00e9</turn>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "need a chat template"),
        ("{{ raise_exception('no system role') }}", "refuses this conversation: no system role"),
        ("{{ messages[-1].content }}", "cannot tell which tokens belong to message 3"),
    ],
)
def test_an_unusable_template_is_named(tokenizer, template, message):
    with pytest.raises(InputError, match=f"line 7: .*{message}"):
        samples_of({"messages": CHAT}, with_template(tokenizer, template))


def test_a_long_prompt_is_cut_and_counted_and_its_completion_kept(tokenizer):
    tally, row = Tally(), {"prompt": "word " * 50 + "=", "completion": " four"}
    assert trained_text(row, tokenizer, max_length=16, tally=tally) == " four<end>"
    assert tally.lines() == [
        "1 row cut to max_length 16 (first: rows.jsonl, line 7)",
        f"{len(samples_of(row, tokenizer)[0]) - 16} tokens of context lost to that cut (first: rows.jsonl, line 7)",
    ]


def test_lost_targets_are_counted(tokenizer):
    tally, row = Tally(), {"prompt": "=", "completion": " word" * 50}
    (whole,), (cut,) = samples_of(row, tokenizer), samples_of(row, tokenizer, 16, tally)
    assert tally.lines()[-1].startswith(f"{whole.targets - cut.targets} target tokens lost")


def test_fields_that_are_not_used_are_said(tokenizer):
    tally = Tally()
    trained_text({"messages": CHAT, "prompt": "yes?", "text": None}, tokenizer, tally=tally)
    assert tally.lines() == ["1 row with fields that are not trained on: ['prompt'] (first: rows.jsonl, line 7)"]


@pytest.mark.parametrize("row", [{"text": " \n"}, {"prompt": "a", "completion": ""}, {"messages": [USER]}])
def test_a_row_with_nothing_to_learn_gives_no_sample(tokenizer, row):
    assert samples_of(row, tokenizer) == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Text": "a"}, "Did you mean 'text'"),
        ({"prompt": "a", "completon": "b"}, "Did you mean 'completion'"),
        ({"text": None}, "'text': None"),
        ({"text": 5}, "'text' must be text, not 5"),
        ({"prompt": ["a"], "completion": "b"}, "'prompt' must be text"),
        ({"messages": "hi"}, "must be a list, not 'hi'"),
        ({"messages": [USER, "hi"]}, "message 2 must have a 'role'"),
        ({"messages": [USER, {"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        ({"messages": [USER, {"role": "assistant"}]}, "message 2 must have text"),
        ({"messages": [ANSWER, USER]}, "speaks first"),
    ],
)
def test_a_bad_row_is_named(tokenizer, row, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 7: .*{message}"):
        samples_of(row, tokenizer)
