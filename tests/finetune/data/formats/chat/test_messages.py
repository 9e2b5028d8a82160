"""The ways to write a chat, and what a row can say about its targets."""

import json

import pytest

from tests.finetune.chats import TOOL, TOOLS, Encoding, assistant, result, system, user

OSLO = {"city": "Oslo"}
FUNCTION = {"name": "temp", "arguments": OSLO}
PLAIN = [user("Q1"), assistant(None, OSLO), result('{"degrees": 3}'), assistant("3")]


def replaced(index, message):
    return [*PLAIN[:index], message, *PLAIN[index + 1 :]]


@pytest.mark.parametrize(
    "template", ["qwen2_5", "llama3_1", "gptoss", "gemma4", "qwen3_coder", "qwen3_5_think", "glm4moe", "deepseekv3"]
)
def test_arguments_as_text_and_as_a_mapping_give_the_same_tokens(template):
    mapping, text = (Encoding(template, [user("Q"), assistant(None, each)]) for each in (OSLO, '{"city":"Oslo"}'))
    assert mapping.shown == text.shown and not text.findings
    assert "Oslo" in text.trained[0][0] and '\\"' not in text.trained[0][0] and "{{" not in text.trained[0][0]


@pytest.mark.parametrize(
    "chat",
    [
        replaced(0, user([{"type": "text", "text": "Q"}, {"type": "text", "text": "1"}])),
        replaced(1, {"from": "function_call", "value": json.dumps(FUNCTION)}),
        replaced(1, {"from": "function_call", "value": json.dumps([FUNCTION])}),
        replaced(1, {"role": "assistant", "content": "", "function_call": FUNCTION | {"arguments": json.dumps(OSLO)}}),
        replaced(1, {"role": "assistant", "content": float("nan"), "tool_calls": [FUNCTION]}),
        replaced(1, {"role": "assistant", "tool_calls": json.dumps([FUNCTION])}),
        *(replaced(2, PLAIN[2] | {"role": role}) for role in ("function", "ipython", "observation")),
        replaced(2, result({"degrees": 3})),
        replaced(3, {"role": "model", "content": 3}),
        replaced(3, assistant("3", tool_calls=[], reasoning_content="", weight=1)),
    ],
)
def test_other_spellings_give_the_same_sample(chat):
    encoding = Encoding("qwen2_5", chat)
    assert encoding.shown == Encoding("qwen2_5", PLAIN).shown and not encoding.findings


def test_an_empty_list_of_calls_is_no_call():
    assert Encoding("llama3_1", [user("Q"), assistant("A", tool_calls=[])]).trained == [["A<|eot_id|>"]]


@pytest.mark.parametrize(
    ("template", "index", "message"), [("llama3_1", 2, result({"degrees": 3})), ("inkling", 1, PLAIN[1])]
)
def test_a_mapping_or_a_null_reaches_a_template_that_tells_it_from_text(template, index, message):
    encoding = Encoding(template, replaced(index, message))
    assert encoding.texts == [encoding.tokenizer.apply_chat_template(replaced(index, message), tokenize=False)]


def test_nulls_that_a_table_filled_in_are_dropped_and_meant_ones_stay():
    def row(arguments, properties):
        tool = {"name": "temp", "parameters": {"properties": {"city": {"default": None}} | properties}}
        return {"messages": [user("Q"), assistant(None, {"city": None} | arguments)], "tools": [tool]}

    filled, clean = Encoding("qwen2_5", row({"x": None}, {"x": None})), Encoding("qwen2_5", row({}, {}))
    assert (
        filled.shown == clean.shown and '{"city": null}' in clean.trained[0][0] and '"default": null' in clean.texts[0]
    )


def test_an_opening_greeting_is_context():
    encoding = Encoding("qwen2_5", [assistant("Welcome"), user("Q"), assistant("A")])
    assert encoding.trained == [["A<|im_end|>"]] and "Welcome" in encoding.texts[0] and not encoding.findings


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "smollm2", "gptoss"])
def test_a_developer_message_is_the_system_message(template):
    as_developer, as_system = (
        Encoding(template, [{"role": role, "content": "Speak Norwegian"}, user("Q"), assistant("Ja")])
        for role in ("developer", "system")
    )
    assert as_developer.shown == as_system.shown and "Speak Norwegian" in as_system.texts[0]


@pytest.mark.parametrize("template", ["qwen2_5", "gptoss_training", "glm4moe"])
@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ([user("Q1"), assistant("bad", weight=0), user("No"), assistant("good")], {}),
        ([user("Q1"), assistant("good"), user("No"), assistant("bad", train=False)], {}),
        *(
            ([user("Q1"), assistant("bad", **{key: False}), user("No"), assistant("good")], {})
            for key in ("trainable", "loss", "loss_mask")
        ),
        ([user("Q1"), {"from": "gpt", "value": "bad", "weight": 0.0}, user("No"), assistant("good")], {}),
        ({"prompt": [user("Q1"), assistant("bad"), user("No")], "completion": [assistant("good")]}, {}),
        ([user("Q1"), assistant("bad"), user("No"), assistant("good")], {"loss_on": "last"}),
        ({"instruction": "No", "output": "good", "history": [["Q1", "bad"]]}, {"loss_on": "last"}),
    ],
)
def test_an_answer_can_be_context_only(template, row, settings):
    ((trained,),) = Encoding(template, row, **settings).trained
    assert "good" in trained and "bad" not in trained


def test_loss_on_all_trains_a_shared_history_once():
    chat = [user("Q1"), assistant("A", thinking="why"), user("Q2"), assistant("B"), user("Bye")]
    encoding = Encoding("qwen3", chat, loss_on="all")
    trained = "".join(part for parts in encoding.trained for part in parts)
    assert [trained.count(text) for text in ("Q1", "why", "Q2", "B<", "Bye")] == [1] * 5


@pytest.mark.parametrize("tools", [{"tools": TOOLS}, {"tools": json.dumps(TOOLS)}, {"functions": [TOOL]}])
def test_tools_are_rendered_for_a_prompt_and_a_completion(tools):
    encoding = Encoding("qwen2_5", {"prompt": PLAIN[:1], "completion": PLAIN[1:2], **tools})
    assert encoding.texts == [encoding.tokenizer.apply_chat_template(PLAIN[:2], TOOLS, tokenize=False)]
    assert not encoding.notes


def test_tools_are_rendered_for_an_alpaca_row():
    encoding = Encoding("qwen2_5", {"instruction": "Q", "output": "A", "tools": TOOLS})
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert encoding.texts == [encoding.tokenizer.apply_chat_template(chat, TOOLS, tokenize=False)]


@pytest.mark.parametrize("own", [{"reasoning_effort": "high"}, '{"reasoning_effort": "high"}'])
def test_a_rows_template_variables_override_the_configs(own):
    row, settings = {"messages": PLAIN}, {"chat_template_kwargs": {"reasoning_effort": "low", "model_identity": "Me"}}
    assert "Reasoning: low" in Encoding("gptoss", row, **settings).texts[0]
    (text,) = Encoding("gptoss", row | {"chat_template_kwargs": own}, **settings).texts
    assert "Reasoning: high" in text and "<|message|>Me" in text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (replaced(1, assistant(None, "{city: Oslo")), "message 2: a tool call's 'arguments' must be a JSON object"),
        (replaced(1, assistant(None, tool_calls=[{"arguments": {}}])), "must have a 'name'"),
        (replaced(0, user([{"type": "image_url", "image_url": "a.png"}])), "only text can be trained on"),
        (replaced(3, assistant("3", weight=0.5)), "'weight' must be 0, 1, true or false, not 0.5"),
        (replaced(3, assistant("3", tool_responses=[{"response": 1}])), "messages with the role 'tool'"),
        ({"messages": PLAIN, "chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        ({"messages": [system("S"), *PLAIN], "label": 0}, "may mark a bad answer"),
    ],
)
def test_a_bad_chat_is_named(row, message):
    (finding,) = Encoding("qwen2_5", row).findings
    assert finding.code == "broken-row" and message in finding.message
