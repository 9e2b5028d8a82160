import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.finetune.after.commands import chat, command, logits, refusal
from tests.finetune.tiny import curve, infill_rows, record_reports, write_rows


def evaluated(capsys, *arguments):
    return json.loads(command(capsys, "eval", *arguments, "--json").out)


def test_it_repeats_the_run_s_own_evaluation_whatever_the_batch(chat_run, tmp_path, capsys, monkeypatch):
    reports, held = record_reports(monkeypatch), chat_run.parent / "held.jsonl"
    command(capsys, "merge", chat_run, tmp_path / "merged")
    for run, tokens in ((chat_run, 1), (chat_run, 8192), (tmp_path / "merged", 8192)):
        result = evaluated(capsys, run, held, "--batch-tokens", tokens)
        assert result["loss"] == pytest.approx(curve(chat_run, "eval_loss")[-1], rel=1e-5)
    assert [report.fused_calls for report in reports] == [2, 1, 1]
    assert evaluated(capsys, chat_run, held, "--set", "loss_on=last")["targets"] < result["targets"]


def test_the_loss_and_the_accuracy_are_those_of_the_logits(model_folder, tmp_path, capsys):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    greedy = model.generate(torch.tensor([[20, 21]]), max_new_tokens=5, do_sample=False)[0].tolist()
    rows = [greedy, list(range(30, 49))]
    scores = torch.cat([logits(model, torch.tensor([ids]))[0, :-1] for ids in rows])
    labels = torch.tensor([index for ids in rows for index in ids[1:]])
    result = evaluated(capsys, model_folder, write_rows(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in rows]))
    assert result["loss"] == pytest.approx(float(torch.nn.functional.cross_entropy(scores, labels)), rel=1e-5)
    assert result["accuracy"] == int((scores.argmax(-1) == labels).sum()) / len(labels) > 0
    assert (result["samples"], result["targets"]) == (2, len(labels))


def test_of_splits_it_takes_the_held_out_one(model_folder, tmp_path, capsys):
    write_rows(tmp_path / "train.jsonl", [chat("a", "b")] * 3)
    write_rows(tmp_path / "test.jsonl", [chat("c", "d")])
    assert evaluated(capsys, model_folder, tmp_path)["samples"] == 1
    assert evaluated(capsys, model_folder, tmp_path, "--set", "hub.eval_split=train")["samples"] == 3


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([chat("a", "b"), {"txt": "c"}], "rows.jsonl, line 2"),
        ([chat("a")], "no target tokens"),
        ([{"input_ids": [5, 6, 900]}], "the token 900"),
        (infill_rows(1), "has no marker"),
    ],
)
def test_data_that_cannot_be_evaluated_whole_is_refused(model_folder, tmp_path, capsys, rows, expected):
    assert expected in refusal(capsys, "eval", model_folder, write_rows(tmp_path / "rows.jsonl", rows))


def test_json_has_the_error_too(model_folder, capsys):
    printed = json.loads(command(capsys, "eval", model_folder, "absent.jsonl", "--json", status=1).out)
    assert not printed["ok"] and "absent.jsonl does not exist" in printed["error"]
