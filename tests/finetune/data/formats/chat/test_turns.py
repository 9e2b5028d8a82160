"""Which tokens of a chat are targets, on real templates."""

import pytest

from logitless.finetune.data.formats.vocabulary import Vocabulary
from tests.finetune.chats import TOOLS, Encoding, assistant, result, system, user

OSLO = {"city": "Oslo"}
CALL = '<tool_call>\n{"name": "temp", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
NO_THOUGHT = "<think>\n\n</think>\n\n"
FINAL = "<|channel|>final<|message|>"
TWO_TURNS = [user("Hi"), assistant("Hello"), user("Bye"), assistant("Ciao")]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def calling(text):
    return [user("Oslo?"), assistant(text, OSLO), result("3C"), assistant("It is 3C")]


@pytest.mark.parametrize(("text", "trained"), [("Checking.", f"Checking.\n{CALL}"), (None, CALL), ("", CALL)])
def test_a_call_and_the_end_of_its_turn_are_targets(text, trained):
    encoding = Encoding("qwen3", calling(text))
    assert (encoding.trained, encoding.findings) == ([[trained, f"{NO_THOUGHT}It is 3C<|im_end|>"]], [])
    longer = Encoding("qwen3", [*calling(text), user("Thanks"), assistant("Bye")])
    assert longer.trained == [[trained, "It is 3C<|im_end|>", f"{NO_THOUGHT}Bye<|im_end|>"]]


def test_an_empty_earlier_answer_is_its_end_token():
    assert Encoding("qwen3", [user("Q"), assistant(""), user("Q"), assistant("y")]).trained[0][0] == "<|im_end|>"


@pytest.mark.parametrize("as_completion", [False, True])
@pytest.mark.parametrize("is_inline", [False, True])
def test_reasoning_that_history_drops_gets_a_sample_of_its_own(is_inline, as_completion):
    written = [f"<think>\n{thought}\n</think>\n\n{text}" for thought, text in (("add", "4"), ("sum", "6"))]
    first, second = (
        map(assistant, written) if is_inline else (assistant("4", thinking="add"), assistant("6", reasoning="sum"))
    )
    chat = [user("2+2?"), first, user("3+3?"), second]
    encoding = Encoding("qwen3", {"prompt": chat[:1], "completion": chat[1:]} if as_completion else chat)
    assert encoding.trained == [[f"{text}<|im_end|>"] for text in written] and not encoding.findings
    assert "add" not in encoding.texts[1]


def test_the_steps_of_one_request_share_a_sample_and_see_each_others_reasoning():
    steps = [assistant(None, OSLO, reasoning_content="look"), result("1"), assistant(None, OSLO), result("2")]
    encoding = Encoding("qwen3", [user("Q"), *steps, assistant("A"), user("Q2"), assistant("B")])
    assert [len(parts) for parts in encoding.trained] == [3, 1] and "look" in encoding.trained[0][0]


def test_inline_reasoning_works_where_its_tags_are_control_tokens():
    template = CHATML.replace("<|im_end|>", "{# [THINK] #}<|im_end|>")
    tokenizer = Encoding(template, TWO_TURNS).tokenizer
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    encoding = Encoding(Vocabulary(tokenizer), [user("</think>"), assistant("<think>a</think>b")])
    assert encoding.samples[0].input_ids.tolist().count(tokenizer.convert_tokens_to_ids("</think>")) == 1
    assert encoding.trained == [["<think>a</think>b<|im_end|>"]]


@pytest.mark.parametrize("answer", ["final", "a", "n", "t"])
@pytest.mark.parametrize(
    ("template", "trained"),
    [("gptoss", FINAL + "{}<|end|>"), ("glm4_7", "</think>{}<|user|>"), ("nemotron_3_nano", "</think>{}<|im_end|>")],
)
def test_an_answer_that_the_template_also_spells(template, trained, answer):
    assert Encoding(template, [user("Q1"), assistant(answer), user("Q2"), assistant("y")]).trained[0][
        0
    ] == trained.format(answer)


def test_an_answer_that_a_user_or_a_tool_repeats():
    said = "<think>x</think>Yes"
    quoted = Encoding("qwen3", [user("Q1"), assistant(said), user(f'You wrote "{said}". Why?'), assistant("y")])
    assert quoted.trained == [["<think>\nx\n</think>\n\nYes<|im_end|>"], [f"{NO_THOUGHT}y<|im_end|>"]]
    echoed = Encoding("gptoss", [user("Q1"), assistant("Oslo", {"city": "Bergen"}), result("Oslo 3"), assistant("3")])
    call = '<|start|>assistant to=functions.temp<|channel|>commentary json<|message|>{"city": "Bergen"}<|call|>'
    assert echoed.trained == [[f"<|channel|>analysis<|message|>Oslo<|end|>{call}"], [f"{FINAL}3<|return|>"]]


def test_an_earlier_turn_has_all_that_follows_its_prompt():
    encoding = Encoding("gptoss", TWO_TURNS)
    assert encoding.trained == [[f"{FINAL}Hello<|end|>", f"{FINAL}Ciao<|return|>"]]
    assert encoding.stops == {"<|return|>"}  # <|end|> also ends its reasoning.
    for template, text in (("qwen3", "    return 1\n"), ("qwen3_5_think", "<table>")):
        assert Encoding(template, [user("Q"), assistant(text), *TWO_TURNS]).trained[0][0] == f"{text}<|im_end|>"


@pytest.mark.parametrize("chat", [calling("Checking."), calling(None), TWO_TURNS], ids=["text", "call", "turns"])
@pytest.mark.parametrize("template", ["gptoss_training", "glm4_7_training", "nemotron_3_nano_training"])
def test_the_templates_own_marks_are_the_mask(template, chat):
    encoding = Encoding(template, chat)
    expected = encoding.tokenizer.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)
    mask, sample = expected["assistant_masks"], encoding.samples[-1]
    assert sample.input_ids.tolist() == expected["input_ids"]
    if len(encoding.samples) == 1:
        assert (sample.labels != -100).tolist() == list(map(bool, mask))
    else:
        assert (template, chat) == ("gptoss_training", calling("Checking.")) and "Checking." in encoding.trained[0][0]


@pytest.mark.parametrize("template", ["llama3_1_v2", "llama3_1_v2_training"])
def test_a_header_that_the_template_always_adds_is_no_target(template):
    assert Encoding(template, TWO_TURNS).trained == [["Hello<|eot_id|>", "Ciao<|eot_id|>"]]


def test_marks_that_leave_out_reasoning_are_reported():
    chat = [user("Q"), assistant("A", reasoning_content="why")]
    assert Encoding("qwen3_5_nothink_training", chat).codes == ["masked-target"]
    thinking = Encoding("qwen3_5_nothink_training", chat, chat_template_kwargs={"enable_thinking": True})
    assert not thinking.findings and "why" in thinking.trained[0][0]


def test_a_role_token_ends_the_turn_where_nothing_else_does():
    encoding = Encoding("glm4moe", [*calling(None), *TWO_TURNS])
    ends = [part[part.rindex("<") :] for part in encoding.trained[0]]
    assert ends == ["<|observation|>", "<|user|>", "<|user|>", "<|user|>"] and not encoding.findings
    assert encoding.stops == {"<|observation|>", "<|user|>"}
    assert Encoding("glm4moe", calling(None)[:2]).shown[0].endswith("</tool_call><|observation|>]]")


@pytest.mark.parametrize(
    ("template", "last", "stops"),
    [
        ("gptoss", assistant("A", thinking="why"), {"<|return|>"}),
        ("gptoss", assistant(None, OSLO, thinking="why"), {"<|call|>"}),
        ("qwen2_5", assistant("A"), {"<|im_end|>"}),
        ("llama3", assistant("A"), {"<|eot_id|>"}),
    ],
)
def test_a_tokenised_chat_that_was_cut_anywhere_teaches_no_other_stop(template, last, stops):
    """One such row would make the saved model stop in the middle of every answer."""
    ids = Encoding(template, [user("Q"), last]).samples[0].input_ids.tolist()
    cuts = [end + 1 for end, token in enumerate(ids) if token >= 256]
    assert {stop for cut in cuts for stop in Encoding(template, {"input_ids": ids[:cut]}).stops} == stops


def test_a_template_with_no_end_token_is_reported():
    assert Encoding("{% for m in messages %}{{ m.content }}\n{% endfor %}", TWO_TURNS).codes == ["no-end-token"]


@pytest.mark.parametrize(
    ("template", "chat", "what"),
    [
        *((name, calling(None), "tool call") for name in ("smollm2", "llama3", "phi4")),
        ("gptoss", [user("Q"), assistant(None, OSLO, OSLO)], "tool call"),
        ("llama3_1", calling("Checking."), "assistant's text"),
        ("qwen2_5", [user("Q"), assistant("A", reasoning_content="why"), *TWO_TURNS], "reasoning"),
        ("gemma3", [user("Q"), assistant("A", reasoning_content="why")], "reasoning"),
        ("deepseek_r1_distill", [user("Q"), assistant("<think>why</think>A")], "reasoning"),
    ],
)
def test_a_target_that_the_template_drops_is_an_error(template, chat, what):
    encoding = Encoding(template, chat)
    (finding,) = encoding.findings
    assert (finding.severity, finding.code, encoding.samples) == ("error", "dropped-target", [])
    assert f"the {what} of message 2" in finding.message and "chat_template" in finding.fix


@pytest.mark.parametrize(
    "template",
    ["deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3", "deepseekv3_v2", "deepseekv3_v5", "deepseekv3_v6"],
)
def test_reasoning_that_deepseek_strips_trains_with_the_template_that_is_advised(template):
    chat = [user("2+2?"), assistant("<think>\nadd\n</think>\n\n4"), user("3+3?"), assistant("<think>\nsum\n</think>6")]
    (finding,) = Encoding(template, chat).findings
    assert finding.code == "dropped-target" and "_training.jinja" in finding.fix
    advised = Encoding(f"{template}_training", chat)
    ((first, second),) = advised.trained
    assert "add\n</think>\n\n4<" in first and "sum\n</think>6<" in second and not advised.findings


@pytest.mark.parametrize(
    ("template", "row", "what"),
    [
        ("gptoss", {"messages": [*TWO_TURNS, system("Late"), *TWO_TURNS]}, "system's text of message 5"),
        ("gptoss", {"system": "One", "messages": [system("Two"), *TWO_TURNS]}, "system's text of message 1"),
        ("smollm2", {"messages": TWO_TURNS, "tools": TOOLS}, "tools"),
        ("smollm2", {"prompt": calling(None)[:3], "completion": [assistant("A")]}, "tool call of message 2"),
    ],
)
def test_context_that_the_template_drops_is_a_warning(template, row, what):
    encoding = Encoding(template, row)
    assert encoding.codes == ["dropped-context"] and f"drops the {what}," in encoding.findings[0].message
    assert len(encoding.samples) == 1


def test_an_answer_sees_the_system_message_that_the_template_moves():
    encoding = Encoding("mistral_v2", [system("Rules"), *TWO_TURNS])
    assert all(shown.index("Rules") < shown.index("[[") for shown in encoding.shown)


def test_a_template_that_acts_on_a_sentinel_still_gives_its_own_text():
    counting = CHATML.replace("{{ m.content }}", "{{ m.content | length }}:{{ m.content }}")
    encoding = Encoding(counting, TWO_TURNS)
    assert encoding.trained == [["5:Hello<|im_end|>"], ["4:Ciao<|im_end|>"]]


def test_two_answers_in_a_row_do_not_train_the_header_between_them():
    encoding = Encoding("olmo3_think", [user("Q"), assistant("A"), assistant("<think>x</think>B"), *TWO_TURNS])
    assert encoding.trained[0][:2] == ["A<|im_end|>", "x</think>B<|im_end|>"]


def test_the_advice_for_a_template_that_rewrites_the_prompt_works():
    rewriting = CHATML.replace("{{ m.content }}", "{{ messages | length }}{{ m.content | length }}")
    rewriting = rewriting.replace("<|im_end|>", "{{ m.content }}<|im_end|>")
    assert "rendered texts as 'prompt' and 'completion'" in Encoding(rewriting, TWO_TURNS).findings[0].message
    row = {"prompt": "<|im_start|>user\n12Hi<|im_end|>\n<|im_start|>assistant\n", "completion": "25Hello<|im_end|>\n"}
    assert Encoding(rewriting, row).trained == [["25Hello<|im_end|>\n"]]
