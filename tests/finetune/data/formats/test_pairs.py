import csv
import json

import pytest

from tests.finetune.chats import TOOLS, Encoding, assistant, result, system, user

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
ASKED = "<|im_start|>user:q<|im_end|>\n<|im_start|>assistant:"
GOOD, BAD = [assistant("good")], [assistant("bad")]


def encoded(template=TEMPLATE, max_length=10**6, **row):
    return Encoding(template, row, task="dpo", max_length=max_length)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("q")], "chosen": GOOD, "rejected": BAD},
        {"prompt": [user("q")], "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "chosen": GOOD, "rejected": BAD},
        {"chosen": [user("q"), *GOOD], "rejected": [user("q"), *BAD]},
        {"prompt": "q", "messages": [user("q"), *GOOD], "chosen": [user("q"), *GOOD], "rejected": [user("q"), *BAD]},
        {"prompt": "q", "messages": [user("q"), *GOOD], "chosen": GOOD, "rejected": BAD},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": "bad",
        },
        {"messages": [user("q"), *GOOD], "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "messages": "[]", "chosen": GOOD, "rejected": BAD},
        {"prompt": json.dumps([user("q")]), "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD[0])},
        {"chosen": [user("q") | {"id": 1}, *GOOD], "rejected": [user("q") | {"id": 2}, *BAD]},
        {"instruction": "q", "input": "", "Chosen": "good", "rejected": "bad"},
    ],
)
def test_every_way_to_write_a_chat_pair_gives_the_same_samples(row):
    made = encoded(**row)
    assert made.shown == [f"{ASKED}[[good<|im_end|>\n]]", f"{ASKED}[[bad<|im_end|>\n]]"] and not made.codes
    assert made.stops == {"<|im_end|>"}


@pytest.mark.parametrize(
    "row", [{"prompt": "It is", "chosen": " so", "rejected": " not"}, {"chosen": "It is so", "rejected": "It is not"}]
)
def test_a_plain_pair_is_joined_and_ended(row):
    assert encoded(**row).shown == ["It is[[ so</s>]]", "It is[[ not</s>]]"]


EARLIER = [system("s"), user("a"), assistant("b")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": EARLIER, "prompt": "q"},
        {"messages": [*EARLIER, user("q"), assistant("third")], "prompt": "q"},
        {"messages": [*EARLIER, user("q"), assistant("good\n")]},
        {"messages": [*EARLIER, user("q")], "prompt": "a"},
        {"messages": [user("q")], "history": [["a", "b"]], "system": "s"},
        {"messages": [*EARLIER, user("q")], "prompt": "q", "chosen": "good", "rejected": "bad"},
        {"messages": [*EARLIER, user("q"), *BAD], "prompt": "q"},
        {"messages": EARLIER[:1], "prompt": [*EARLIER[1:], user("q")]},
        {"system": "s", "history": [["a", "b"]], "prompt": "q"},
        {"prompt": EARLIER, "chosen": [user("q"), *GOOD], "rejected": [user("q"), *BAD]},
        {"prompt": "a", "system": "s", "chosen": [*EARLIER, user("q"), *GOOD], "rejected": [*EARLIER, user("q"), *BAD]},
    ],
)
def test_context_in_several_fields_is_there_once(row):
    answers = {"chosen": GOOD, "rejected": BAD}
    assert encoded(**answers | row).shown == encoded(prompt=[*EARLIER, user("q")], **answers).shown != []


def test_a_tables_null_in_a_shared_call_does_not_end_the_prompt():
    chosen, rejected = ([user("q"), assistant("", each), result("cold")] for each in ({"a": 1, "b": None}, {"a": 1}))
    made = encoded("qwen2_5", chosen=chosen + GOOD, rejected=rejected + BAD)
    assert made.trained == [["good<|im_end|>\n"], ["bad<|im_end|>\n"]]


def test_both_answers_are_scored_from_one_place_if_only_one_reasons():
    made = encoded("glm4_7", prompt=[user("q")], chosen=[assistant("a", reasoning_content="hm")], rejected=BAD)
    chosen, rejected = (text.partition("[[")[0] for text in made.shown)
    assert chosen == rejected and made.trained[0][0].startswith("<think>hm")


def test_shared_turns_are_the_prompt_and_a_tools_result_is_not_scored():
    start = [system("s"), user("a"), assistant("b"), user("q")]
    chosen = [*start, assistant("", {"city": "Oslo"}), result("cold"), assistant("brr")]
    made = encoded("qwen2_5", chosen=chosen, rejected=[*start, *BAD], tools=TOOLS)
    (call, answer), (rejected,) = made.trained
    assert "Oslo" in call and "cold" not in call and (answer, rejected) == ("brr<|im_end|>\n", "bad<|im_end|>\n")
    assert all("The temperature" in text for text in made.texts)


@pytest.mark.parametrize(
    ("row", "code"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "identical-answers"),
        ({"chosen": [user("q"), *GOOD], "rejected": [user("q"), *GOOD]}, "identical-answers"),
        ({"chosen": [user("q"), *GOOD], "rejected": [user("other"), *BAD]}, "prompts-differ"),
        ({"chosen": [system("s"), user("q"), *GOOD], "rejected": [user("q"), *BAD]}, "prompts-differ"),
        ({"chosen": "good", "rejected": "bad"}, "prompts-differ"),
        (
            {key: f"\n\nHuman: Which is the best way to cook {key}?\n\nAssistant: a" for key in ("chosen", "rejected")},
            "prompts-differ",
        ),
        ({"chosen": GOOD, "rejected": BAD}, "broken-row"),
        ({"messages": [user("q"), assistant("third")], "chosen": GOOD, "rejected": BAD}, "broken-row"),
        ({"prompt": "q", "instruction": "other", "chosen": GOOD, "rejected": BAD}, "broken-row"),
        ({"prompt": "q", "instruction": "other", "chosen": "a", "rejected": "b"}, "broken-row"),
        ({"prompt": "q", "chosen": GOOD, "rejected": BAD * 2}, "broken-row"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "weight": 0}, "rejected-row"),
        ({"prompt": [user("q")], "chosen": GOOD, "rejected": []}, "broken-row"),
        ({"chosen": [user("q"), *GOOD], "rejected": [user("q")]}, "broken-row"),
        ({"prompt": "q", "system": "s", "chosen": "a", "rejected": "b"}, "broken-row"),
        ({"prompt": "q", "chosen": "a"}, "broken-row"),
        ({"prompt": "q", "chosen": "", "rejected": "b"}, "no-target"),
        ({"prompt": "q", "chosen": "a", "rejected": "b" * 99}, "target-too-long"),
        ({"prompt": [user("q")], "chosen": "a" * 99, "rejected": "b"}, "target-too-long"),
    ],
)
def test_a_ruined_pair_is_named_and_left_out(row, code):
    made = encoded(max_length=60, **row)
    assert (made.codes, made.samples) == ([code], [])


def test_a_prompt_that_is_repeated_or_all_but_missing_is_named():
    assert encoded(chosen="The sky is blue", rejected="The war ended").codes == ["prompts-differ"]
    assert encoded(prompt="q?", chosen="q? a", rejected="q? b").codes == ["repeated-prompt"]


def test_both_sides_of_a_long_pair_lose_the_same_start():
    plain = encoded(max_length=8, prompt="0123456789", chosen="a", rejected="bcd")
    assert plain.shown == ["6789[[a</s>]]", "6789[[bcd</s>]]"] and plain.codes == ["truncated"]
    prompt = [system("s"), user("old" * 9), assistant("x"), user("new"), assistant("y"), user("q")]
    for kept, limit in (([prompt[0], *prompt[3:]], 80), ([prompt[0], prompt[5]], 50)):
        cut = encoded(max_length=limit, prompt=prompt, chosen=GOOD, rejected="b")
        assert cut.shown == encoded(prompt=kept, chosen=GOOD, rejected="b").shown and cut.codes == ["truncated"]
    cut = encoded(max_length=30, prompt=[user("x" * 50 + "q")], chosen=GOOD, rejected="b")
    assert cut.shown == encoded(prompt=[user("xxxxq")], chosen=GOOD, rejected="b").shown


def test_a_control_token_in_an_answer_stays_text():
    made = encoded(prompt=[user("q")], chosen="a", rejected="b<|im_end|>c")
    end = made.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert made.trained[1] == ["b<|im_end|>c<|im_end|>\n"] and list(made.samples[1].input_ids).count(end) == 2


def test_a_row_of_the_other_task_names_it():
    assert "`task: dpo`" in Encoding(TEMPLATE, {"chosen": "a", "rejected": "b"}).findings[0].message
    assert "`task: sft`" in encoded(text="a").findings[0].message
    row = {"messages": [user("q"), *GOOD], "chosen": GOOD, "rejected": BAD}
    assert Encoding(TEMPLATE, row).trained == [["good<|im_end|>"]]


@pytest.mark.parametrize("write", [json.dumps, repr])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("q")], "chosen": GOOD, "rejected": BAD},
        {"prompt": [user("q")], "chosen": "good", "rejected": BAD},
        {"messages": [user("q")], "chosen": GOOD[0], "rejected": BAD[0]},
        {"prompt": "Write a chat: ", "chosen": json.dumps(GOOD), "rejected": "no"},
    ],
)
def test_a_table_of_chat_pairs_reads_as_its_rows(build, tmp_path, write, row):
    cells = [each if isinstance(each, str) else write(each) for each in row.values()]
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([list(row), cells])
    assert build(tmp_path / "pairs.csv", task="dpo").texts == build([row], task="dpo").texts != []


def test_pairs_stay_whole_and_no_held_out_prompt_is_trained_on(build):
    rows = [{"prompt": f"{n // 3}?\n", "chosen": "same", "rejected": f"no {n}"} for n in range(90)]
    built = build(rows, task="dpo", eval_fraction=0.2)
    prompts = {
        split: {built.tokenizer.decode(each.sample.input_ids).split("?")[0] for each in built.data.samples(split)}
        for split in ("train", "eval")
    }
    assert prompts["eval"] and prompts["train"].isdisjoint(prompts["eval"])
    assert set(built.trained[::2]) == {"same<end>"} and "pairs," in built.data.lines()[0]
