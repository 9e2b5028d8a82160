import io
import json

import pytest
from transformers import LlamaForCausalLM

from logitless.finetune.checks.run import check_config
from logitless.finetune.overrides import read_overridden
from tests.finetune.after.commands import chat, command, refusal, trained
from tests.finetune.tiny import write_rows

TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {}}}]


@pytest.fixture
def prompts(monkeypatch):
    """The ids that reach the model."""
    seen, generate = [], LlamaForCausalLM.generate

    def spy(model, **options):
        seen.append(options["input_ids"][0].tolist())
        return generate(model, **options)

    monkeypatch.setattr(LlamaForCausalLM, "generate", spy)
    return seen


def in_training(run, row, tmp_path, *changes):
    """Return the ids before the last answer of the sample that the run's config makes of `row`."""
    data = write_rows(tmp_path / "one.jsonl", [row]) if isinstance(row, dict) else row
    config = read_overridden(
        run.parent / "config.yaml", [f"data={data}", "eval_data=null", "eval_fraction=0", *changes]
    )
    (stored,) = check_config(config, read_rows=False, will_train=True).data.first_samples("train", 1)
    is_target = (stored.sample.labels != -100).tolist()
    start = max(at for at in range(1, len(is_target)) if is_target[at] and not is_target[at - 1])
    return stored.sample.input_ids[:start].tolist()


def test_a_chat_is_prompted_as_in_training_and_stops(chat_run, prompts, tmp_path, capsys):
    command(capsys, "merge", chat_run, tmp_path / "merged")
    for run in (chat_run, tmp_path / "merged"):
        printed = command(capsys, "generate", run, "3?")
        assert printed.out == "yes\n" and "Cut off" not in printed.err
    assert prompts == [in_training(chat_run, chat("3?", "yes"), tmp_path)] * 2 and prompts[0].count(3) == 1


def test_a_system_message_tools_and_a_spelt_control_token(chat_run, prompts, tmp_path, capsys):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS, indent=2))
    flags = ["--system", "Be brief", "--tools", tmp_path / "tools.json", "--set", "chat_template_kwargs.mood=sad"]
    command(capsys, "generate", chat_run, *flags, "--max-new-tokens", 1, "what is </turn>?")
    row = chat("what is </turn>?", "yes", system="Be brief", tools=TOOLS)
    assert prompts == [in_training(chat_run, row, tmp_path, "chat_template_kwargs.mood=sad")]


def test_with_no_prompt_it_chats(chat_run, prompts, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("1?\n\n2?\n"))
    assert command(capsys, "generate", chat_run, "--max-new-tokens", 8).out.startswith("yes\n")
    assert prompts[1:] == [in_training(chat_run, chat("1?", "yes", "2?", "yes"), tmp_path)]


@pytest.mark.parametrize(
    ("row", "fim", "arguments"),
    [
        ({"prefix": "a = ", "middle": "1", "suffix": "\nb"}, {}, ["a = ", "--suffix", "\nb"]),
        ({"prefix": "a = ", "middle": "1", "suffix": "\nb"}, {"spm_rate": 1}, ["a = ", "--suffix", "\nb"]),
        ({"instruction": "Add", "output": "2"}, {}, ["Add"]),
    ],
)
def test_other_formats_are_prompted_as_in_training(base, prompts, tmp_path, capsys, row, fim, arguments):
    run = trained(tmp_path, base, [row], fim=fim)
    command(capsys, "generate", run, *arguments, "--max-new-tokens", 1)
    assert prompts == [in_training(run, row, tmp_path)]


def test_a_middle_in_a_repository(base, prompts, tmp_path, capsys):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "cart.py").write_text("total = 0\n")
    run = trained(tmp_path, base, tmp_path / "shop", fim={"level": "repo", "rate": 1, "line_rate": 1})
    command(capsys, "generate", run, "", "--suffix", "", "--path", "shop/cart.py", "--max-new-tokens", 1)
    assert prompts == [in_training(run, tmp_path / "shop", tmp_path)]


def test_a_template_that_training_did_not_use_is_not_used(model_folder, prompts, tmp_path, capsys, monkeypatch):
    row = {"prompt": "1 + 1 =\n", "completion": "2"}
    run = trained(tmp_path, model_folder, [row])
    monkeypatch.setattr("sys.stdin", io.StringIO(row["prompt"]))
    assert "Cut off after 2 tokens" in command(capsys, "generate", run, "-", "--max-new-tokens", 2).err
    command(capsys, "generate", run, "Hi", "--chat", "--max-new-tokens", 1)
    assert prompts == [in_training(run, each, tmp_path) for each in (row, chat("Hi", "Ho"))]


def test_a_seed_repeats_a_sample(base, capsys):
    flags = ["--temperature", 1, "--max-new-tokens", 8, "--seed"]
    first, same, other = (command(capsys, "generate", base, "def", *flags, seed).out for seed in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a", "--suffix", "b"], "cannot fill in a middle"),
        (["--suffix", "b"], "needs a PROMPT"),
        (["--chat"], "no chat template"),
        (["a", "--text", "--system", "b"], "are for a chat"),
        (["a", "--temperature", "-1"], "not -1.0"),
        (["a", "--max-new-tokens", "0"], "not 0"),
        (["a", "--tools", "absent.json"], "cannot read absent.json"),
        (["a", "--set", "lora.r=1"], "the keys here are"),
        (["a", "--base", "other"], "is a whole model"),
        (["\udcff"], "not valid UTF-8"),
        (["a b " * 3000], "only 2,048 positions"),
    ],
)
def test_a_mistake_is_one_line(base, capsys, arguments, expected):
    assert expected in refusal(capsys, "generate", base, *arguments)


def test_a_folder_without_a_model_is_named(tmp_path, capsys):
    assert "holds no model" in refusal(capsys, "generate", tmp_path, "a")
    assert "is not a folder" in refusal(capsys, "generate", tmp_path / "absent", "a")
