"""The samples of one chat land together, and a run computes their history once."""

import itertools
import random
import shutil

import numpy as np
import pytest

from logitless.finetune.data.histories import HistorySampler, related
from logitless.finetune.data.packing import pack
from logitless.finetune.data.samples import Sample
from logitless.finetune.data.store import Stored
from tests.finetune.tiny import curve, record_reports, succeed, write_rows

# As a reasoning model's does, it drops a part of an answer once that is history.
FORGETFUL = (
    "{% for m in messages %}{{ m.role }}: "
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def stored(*documents):
    return [
        Stored(Sample.trained_from(np.array(list(text.encode()), np.int32), 1), text, number)
        for number, texts in enumerate(documents)
        for text in texts.split()
    ]


def texts(groups):
    return [" ".join(each.source for each in group) for group in groups]


def test_only_samples_of_one_document_with_much_in_common_are_related():
    assert texts(related(stored("abc abde abdfg", "abc", "suvwxyz sabcdef"))) == [
        "abc abde abdfg",
        "abc",
        "suvwxyz",
        "sabcdef",
    ]


def test_packing_keeps_a_history_in_one_row_as_far_as_it_fits():
    assert texts(pack(stored("ab abcd abcefg", "uvwxy", "z"), 7)) == ["ab abcd z", "abcefg", "uvwxy"]


@pytest.mark.parametrize("seed", range(20))
def test_every_row_comes_once_in_each_epoch_and_runs_that_can_stay_in_one_batch(seed):
    chance, epoch = random.Random(seed), itertools.count()
    sizes, batch_size = [chance.randint(1, 9) for _ in range(30)], chance.randint(2, 8)
    sampler = HistorySampler(sizes, batch_size, seed, epoch.__next__)
    first, second = list(sampler), list(sampler)
    assert first != second and sorted(first) == sorted(second) == list(range(len(sampler))) == list(range(sum(sizes)))
    assert list(HistorySampler(sizes, batch_size, seed, lambda: 1)) == second

    order = list(HistorySampler([3] * 20 + [1] * 20, 4, seed, lambda: 0))
    whole = [len({order.index(row) // 4 for row in range(start, start + 3)}) == 1 for start in range(0, 60, 3)]
    assert all(whole)


@pytest.fixture
def chats(configure, tmp_path, no_plot):
    def chat(number):
        asked = [f"{number} {number * 7919} is the {word} number of all" for word in ("first", "next")]
        turns = [(question, f"<think>hm</think>yes {len(question)}") for question in asked]
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]

    write_rows(tmp_path / "chats.jsonl", [{"messages": chat(number)} for number in range(6)])
    (tmp_path / "template.jinja").write_text(FORGETFUL)
    settings = {"data": "chats.jsonl", "chat_template": "template.jinja", "eval_fraction": 0, "max_length": 200}
    return lambda training, **changes: configure({"per_device_train_batch_size": 2, **training}, **settings | changes)


@pytest.mark.parametrize("packing", [False, True])
def test_a_run_computes_a_history_once_and_learns_the_same(chats, tmp_path, capsys, monkeypatch, packing):
    reports = record_reports(monkeypatch)
    for name, unpad in (("whole", False), ("unpadded", True)):
        printed = succeed(chats({"output_dir": name, "max_steps": 3}, packing=packing, unpad=unpad), capsys)
    assert "12 samples" in printed and "unpad    computed" in printed
    whole, unpadded = reports
    assert whole.tokens_computed == unpadded.tokens_given and unpadded.unpadded_calls == 3
    assert unpadded.tokens_computed < 0.8 * unpadded.tokens_given
    for key in ("loss", "grad_norm"):
        assert curve(tmp_path / "unpadded", key) == pytest.approx(curve(tmp_path / "whole", key), abs=1e-4)


def test_a_resumed_run_keeps_the_order_that_it_began_in(chats, tmp_path, capsys, monkeypatch):
    def losses(name, *flags):
        succeed(chats({"output_dir": name, "max_steps": 10, "save_steps": 8, "save_total_limit": 2}), capsys, *flags)
        return curve(tmp_path / name)

    grouped = losses("grouped")
    with monkeypatch.context() as patcher:
        patcher.setattr("logitless.finetune.tasks.sft.sampler_for", lambda *_: None)
        shuffled = losses("shuffled")
    assert grouped != shuffled
    for name, want in (("grouped", grouped), ("shuffled", shuffled)):
        shutil.rmtree(tmp_path / name / "checkpoint-10")
        assert losses(name, "--resume") == want
