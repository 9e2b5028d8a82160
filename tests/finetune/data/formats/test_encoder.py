import copy

import pytest
from tokenizers.processors import TemplateProcessing

from tests.finetune.tiny import CHAT_TEMPLATE, MID, PRE, SUF

USER, ANSWER = {"role": "user", "content": "yes?"}, {"role": "assistant", "content": "yes"}
CHAT = [{"role": "system", "content": "Be brief."}, USER, ANSWER, USER, {"role": "assistant", "content": "caf\u00e9"}]
ASKED = "<turn>user\nyes?</turn>\n<turn>assistant\nyes</turn>\n"
INFILL = f"{PRE}a = {SUF}\n{MID}1<end>"


def with_template(tokenizer, template):
    changed = copy.deepcopy(tokenizer)
    changed.chat_template = template
    return changed


@pytest.mark.parametrize(
    ("row", "text", "trained"),
    [
        ({"prefix": "a = ", "middle": "1", "suffix": "\n"}, INFILL, "1<end>"),
        ({"prefix": "a", "middle": "", "suffix": ""}, f"{PRE}a{SUF}{MID}<end>", "<end>"),
        ({"text": INFILL}, INFILL, "1<end>"),
        ({"text": INFILL.removesuffix("<end>")}, INFILL, "1<end>"),
        ({"prompt": f"{PRE}a = {SUF}\n{MID}", "completion": "1"}, INFILL, "1<end>"),
        ({"text": "x = 1"}, "x = 1<end>", " = 1<end>"),
        ({"text": "x = 1<end>"}, "x = 1<end>", " = 1<end>"),
        ({"text": "x = 1<end>\n"}, "x = 1<end>", " = 1<end>"),
        ({"text": "<turn>a<s>"}, "<turn>a<s><end>", "a<s><end>"),
        ({"text": ASKED}, ASKED, ASKED.removeprefix("<turn>")),
        ({"prompt": ASKED.removesuffix("yes</turn>\n"), "completion": "yes</turn>\n"}, ASKED, "yes</turn>\n"),
        ({"prompt": "6 * 7 =", "completion": 42, "label": True}, "6 * 7 =42<end>", "42<end>"),
        ({"instruction": "yes?", "input": float("nan"), "output": "yes"}, ASKED, "yes</turn>"),
        ({"prompt": "x: ", "completion": "return"}, "x: return<end>", " return<end>"),
        ({"messages": [USER, ANSWER]}, ASKED, "yes</turn>"),
        ({"prompt": [USER], "completion": [ANSWER]}, ASKED, "yes</turn>"),
        ({"conversations": [{"from": "human", "value": "yes?"}, {"From": "GPT", "Value": "yes"}]}, ASKED, "yes</turn>"),
        ({"instruction": "yes?", "input": "", "output": "yes"}, ASKED, "yes</turn>"),
    ],
)
def test_each_format_gives_its_text_and_its_targets(build, row, text, trained):
    built = build([row])
    assert (built.texts, built.trained, built.findings) == ([text], [trained], [])
    assert built.ids[0].count(0) == text.count("<end>") and built.ids[0].count(500) == text.count(PRE)
    (everything,) = build([row], loss_on="all").samples
    assert everything.labels[1:].tolist() == built.ids[0][1:]


def test_tokenised_rows_keep_their_labels_and_lose_their_padding(build):
    padded = {"input_ids": [5, 6, 7, 0, 0], "labels": [5, -100, 7, 0, 0], "attention_mask": [1, 1, 1, 1, 0]}
    built = build([padded, {"input_ids": [5, 6, 0]}])
    assert (built.ids, built.findings) == ([[5, 6, 7, 0], [5, 6, 0]], [])
    assert [sample.labels.tolist() for sample in built.samples] == [[-100, -100, 7, 0], [-100, 6, 0]]


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks"])
def test_trls_masks_choose_the_targets(build, key):
    row = {"input_ids": [10, 11, 12, 13, 0], key: [0, 0, 0, 1, True]}
    built = build([row, row | {"labels": [10, 11, 12, -100, 0]}])
    assert [sample.labels.tolist() for sample in built.samples] == [[-100] * 3 + [13, 0], [-100] * 4 + [0]]


@pytest.mark.parametrize("label", [False, "False"])
def test_a_row_labelled_false_is_not_trained_as_a_good_answer(build, label):
    rows = [{"prompt": "Q", "completion": " bad"}, {"messages": CHAT}, {"text": "A review"}]
    built = build([row | {"label": label} for row in rows])
    assert (built.texts, built.codes, built.findings[0].count) == (["A review<end>"], ["rejected-row"], 2)


def test_a_row_s_weight_is_honoured_or_refused(build):
    rows = [{"prompt": "Q", "completion": f" {weight}", "weight": weight} for weight in (1, 0, "heavy", 0.5)]
    built = build(rows)
    assert built.texts == ["Q 1<end>", "Q heavy<end>"] and sorted(built.codes) == ["broken-row", "rejected-row"]


def test_two_start_tokens_are_reported(build, coder):
    tokenizer = copy.deepcopy(coder)
    tokenizer.bos_token = "<s>"
    start = tokenizer.bos_token_id
    (finding,) = build([{"input_ids": [start, 9, 0]}, {"input_ids": [start, start, 9, 0]}], tokenizer).findings
    assert (finding.code, finding.place.line, finding.count, finding.token) == ("double-bos", 2, 1, "<s>")


def test_alpaca_needs_no_template(build, coder):
    built = build([{"instruction": "Add.", "input": "1, 2", "output": "3"}], with_template(coder, None))
    assert (built.texts, built.trained) == (["### Instruction:\nAdd.\n\n1, 2\n\n### Response:\n3<end>"], ["3<end>"])


@pytest.mark.parametrize("marker", [MID, "</turn>", "<end>"])
@pytest.mark.parametrize(
    "row_with",
    [
        lambda text: {"text": text},
        lambda text: {"prefix": text, "middle": text, "suffix": text},
        lambda text: {"prompt": text, "completion": text},
        lambda text: {"instruction": text, "output": text},
        lambda text: {"messages": [USER, {"role": "assistant", "content": text}, USER, ANSWER]},
    ],
    ids=["text", "infill", "completion", "alpaca", "chat"],
)
def test_marker_text_in_content_stays_text(build, coder, marker, row_with):
    plain, spelt = build([row_with("x = 'WORD' ")]), build([row_with(f"x = '{marker}' ")])
    index = coder.convert_tokens_to_ids(marker)
    assert spelt.ids[0].count(index) == plain.ids[0].count(index)
    assert (spelt.texts[0], spelt.trained[0]) == tuple(
        each[0].replace("WORD", marker) for each in (plain.texts, plain.trained)
    )
    assert [(finding.code, finding.token) for finding in spelt.findings] == [("marker-in-content", marker)]


def test_marker_text_in_tools_and_their_calls_stays_text(build, coder):
    tokenizer = copy.deepcopy(coder)
    tokenizer.chat_template = "{{ tools | tojson }}" + coder.chat_template.replace(
        "{{ m.content }}", "{{ m.content }}{{ m.get('tool_calls', []) | tojson }}"
    )
    call = {"role": "assistant", "tool_calls": [{"name": "run", "arguments": {"code": MID}}]}
    built = build([{"messages": [USER, call], "tools": [{"description": PRE}]}], tokenizer)
    assert PRE in built.texts[0] and built.trained[0].endswith('{"code": "' + MID + '"}}}]</turn>')
    assert max(built.ids[0]) < 500 and built.codes == ["marker-in-content"]


def test_the_config_decides_whether_rows_spell_tokens(build):
    assert 1 in build([{"text": "a <turn> b"}], special_tokens="tokens").ids[0]
    assert 500 not in build([{"text": INFILL}], special_tokens="text").ids[0]


@pytest.mark.parametrize(("template", "start"), [("$A", ""), ("<s> $A", "<s>"), ("<s> $A <end>", "<s>")])
def test_the_tokenizers_start_token_comes_once(build, coder, template, start):
    wrapping = copy.deepcopy(coder)
    special = [(token, coder.convert_tokens_to_ids(token)) for token in ("<s>", "<end>")]
    wrapping.backend_tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=special)
    rows = [
        {"prompt": "2 + 2 =", "completion": " four"},
        {"prefix": "a = ", "middle": "1", "suffix": "\n"},
        {"text": start + INFILL},
    ]
    built = build(rows, wrapping)
    assert built.texts == [f"{start}2 + 2 = four<end>", start + INFILL, start + INFILL]
    assert built.trained == [" four<end>", "1<end>", "1<end>"]


def test_only_the_assistants_turns_are_trained(build):
    assert build([{"messages": CHAT}]).trained == ["yes</turn>caf\u00e9</turn>"]


def test_turns_are_found_when_the_template_treats_the_last_one_specially(build, coder):
    thinking = "{% if loop.last and m.role == 'assistant' %}[thought]{% endif %}{{ m.content }}"
    reasoner = with_template(coder, CHAT_TEMPLATE.replace("{{ m.content }}", thinking))
    assert build([{"messages": CHAT}], reasoner).trained == ["yes</turn>[thought]caf\u00e9</turn>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "need a chat template"),
        ("{{ raise_exception('no system role') }}", "refuses this conversation: no system role"),
        ("{{ messages[-1].content }}", "cannot tell where message 5 starts"),
    ],
)
def test_an_unusable_template_is_named(build, coder, template, message):
    assert message in build([{"messages": CHAT}], with_template(coder, template)).findings[0].message


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "word " * 50 + "=", "completion": " four"},
        {"prefix": "word " * 50, "middle": " four", "suffix": "word " * 50},
        {"text": f"{PRE}{'word ' * 50}{SUF}{'word ' * 50}{MID} four"},
    ],
)
def test_a_long_row_keeps_its_answer_and_its_loss_is_counted(build, row):
    whole, cut = build([row], max_length=999), build([row, row], max_length=16)
    (finding,) = cut.findings
    assert cut.trained == [" four<end>"] * 2 and len(cut.ids[0]) == 16
    assert (finding.code, finding.count, finding.lost_tokens) == ("truncated", 2, 2 * (len(whole.ids[0]) - 16))
    assert f"needs {len(whole.ids[0])}" in finding.fix


def test_an_answer_that_cannot_fit_is_left_out_and_named(build):
    built = build([{"text": "x = 1"}, {"prefix": "a", "middle": " word" * 50, "suffix": "b"}], max_length=16)
    assert len(built.samples) == 1 and (built.codes, built.findings[0].place.line) == (["target-too-long"], 2)


def test_fields_that_are_not_used_are_said(build):
    assert (
        "1 row with fields that are not trained on: ['prompt']"
        in build([{"messages": CHAT, "prompt": "yes?", "text": None}]).notes
    )


@pytest.mark.parametrize(
    "row",
    [
        {"text": " \n"},
        {"prompt": "a", "completion": ""},
        {"messages": [USER]},
        {"input_ids": []},
        {"input_ids": [5, 0], "labels": [-100] * 2},
    ],
)
def test_a_row_with_nothing_to_learn_is_named(build, row):
    assert build([row]).codes == ["no-data", "no-target"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completon": "b"}, "Did you mean 'completion'"),
        ({"prefix": "a", "middle": "b"}, "prefix, suffix, middle"),
        ({"text": None}, "fields with a value are []"),
        ({"text": True}, "'text' must be text, not True"),
        ({"prompt": ["a"], "completion": "b"}, "'prompt' must be text"),
        ({"messages": "hi"}, "must be a list, not 'hi'"),
        ({"messages": [USER, "hi"]}, "message 2 must have a 'role'"),
        ({"messages": [USER, {"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        ({"messages": [USER, {"role": "assistant"}]}, "message 2 must have text"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "2 input_ids but 1 in 'completion_mask'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "pairs"),
        ({"prefix": None, "middle": "a", "suffix": ""}, "It lacks 'prefix'"),
        ({"input_ids": [1.0, 2.5]}, "whole numbers, not 2.5"),
        ({"input_ids": [1, 10**30]}, "no token"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 in 'labels'"),
    ],
)
def test_a_bad_row_is_named(build, row, message):
    (finding,) = build([{"text": "x = 1"}, row]).findings
    assert (finding.code, finding.place.line) == ("broken-row", 2) and message in finding.message
