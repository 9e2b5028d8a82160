"""Several sources: no row is lost, invented or on both sides, and the shares that are shown are the real ones."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitless.finetune.checks.run import check_config
from logitless.finetune.config import read_config
from logitless.finetune.data.mixing import MixSampler, Portion
from logitless.finetune.tasks.sft import Collator
from tests.finetune.after.commands import command, refusal
from tests.finetune.tiny import curve, run_check, run_train, succeed, write_rows

pytestmark = pytest.mark.usefixtures("no_plot")
SOURCE = st.tuples(st.lists(st.integers(1, 5), max_size=8), st.sampled_from([0.01, 0.2, 0.5, 1, 1.5, 3]))


def rows(letter, count):
    return [{"prompt": f"{letter}{n}:", "completion": "x"} for n in range(count)]


@pytest.fixture
def mixed(configure, tmp_path):
    write_rows(tmp_path / "a.jsonl", rows("a", 20))
    write_rows(tmp_path / "b.jsonl", rows("b", 4))

    def write(a=0.5, b=2.5, training=(), **changes):
        data = [{"path": "a.jsonl", "weight": a}, {"Path": "b.jsonl", "Weight": str(b)}]
        epochs = {"max_steps": -1, "num_train_epochs": 2, "lr_scheduler_type": "constant"}
        return configure(epochs | dict(training), **{"data": data, "eval_fraction": 0} | changes)

    return write


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(SOURCE, min_size=1, max_size=3), st.integers(1, 4))
def test_after_every_epoch_a_source_s_rows_have_been_taken_evenly(sources, batch_size):
    portions = [Portion("", weight, sum(sizes), 0) for sizes, weight in sources]
    sizes, seen = [size for its, _ in sources for size in its], Counter()
    sampler = MixSampler(portions, sizes, batch_size, 3, iter(range(6)).__next__)
    for epochs in range(1, 7):
        seen.update(order := list(sampler))
        assert len(order) == len(sampler) and order == list(
            MixSampler(portions, sizes, batch_size, 3, lambda at=epochs - 1: at)
        )
        start = 0
        for portion in portions:
            counts = [seen[row] for row in range(start, start + portion.rows)]
            start += portion.rows
            assert sum(counts) == epochs * portion.in_an_epoch and max(counts, default=0) - min(counts, default=0) <= 1


def test_a_run_trains_on_the_shares_that_it_shows(mixed, tokenizer, capsys, monkeypatch):
    seen, collate = [], Collator.__call__
    monkeypatch.setattr(Collator, "__call__", lambda self, batch: seen.extend(batch) or collate(self, batch))
    printed = succeed(mixed(), capsys)
    assert "a.jsonl: 20 rows, 10 in an epoch, 50.0% of its targets" in printed
    assert "b.jsonl: 4 rows, 10 in an epoch, 50.0% of its targets" in printed
    prompts = [tokenizer.decode(row["input_ids"]).partition(":")[0] for row in seen]
    assert Counter(prompts) == {f"a{n}": 1 for n in range(20)} | {f"b{n}": 5 for n in range(4)}
    assert Counter(prompt[0] for prompt in prompts[:20]) == {"a": 10, "b": 10}


@pytest.mark.parametrize("step", [5, 7])
def test_it_resumes_with_the_same_rows_and_only_with_the_same_weights(mixed, tmp_path, capsys, step):
    succeed(mixed(), capsys)
    whole = curve(tmp_path / "out")
    succeed(mixed(training={"max_steps": step}), capsys, "--overwrite")
    status, printed = run_train(mixed(a=0.25), capsys, "--resume")
    assert status == 1 and "([10, 10], now [5, 10])" in printed
    succeed(mixed(), capsys, "--resume")
    assert curve(tmp_path / "out") == whole and len(whole) == 10


def test_every_source_is_evaluated_and_no_row_is_on_both_sides(configure, tmp_path, capsys):

    write_rows(tmp_path / "a.jsonl", rows("a", 200))
    write_rows(tmp_path / "copies.jsonl", rows("a", 200)[::2])
    write_rows(tmp_path / "b.jsonl", rows("b", 20))
    write_rows(tmp_path / "one.jsonl", rows("o", 1))
    (tmp_path / "c").mkdir()
    write_rows(tmp_path / "c" / "train.jsonl", rows("c", 30))
    write_rows(tmp_path / "c" / "test.jsonl", rows("t", 2))
    data = ["a.jsonl", "copies.jsonl", {"path": "b.jsonl", "weight": 10}, "c", "one.jsonl"]
    for fraction, evaluated in ((None, set("abt")), (0.1, set("abc"))):
        checked = check_config(read_config(configure(data=data, eval_fraction=fraction)), will_train=True)
        train, held = (
            {checked.tokenizer.decode(each.sample.input_ids) for each in checked.data.samples(split)}
            for split in ("train", "eval")
        )
        assert not train & held and {text[0] for text in held} == evaluated
        assert {text[0] for text in train} == set("abco")


@pytest.mark.parametrize("packing", [False, True])
def test_a_glob_reads_its_files_and_not_the_evaluation_data(configure, tmp_path, capsys, packing):
    (folder := tmp_path / "rows" / "deep").mkdir(parents=True)
    write_rows(tmp_path / "rows" / "a.jsonl", rows("a", 3))
    write_rows(folder / "b.jsonl", rows("b", 4))
    write_rows(folder / "held.jsonl", rows("h", 2))
    pq.write_table(pa.Table.from_pylist([{"text": "other columns"}]), folder / "c.parquet")
    data = ["rows/**/*.jsonl", "rows/*/*.parquet"]
    config = configure(data=data, eval_data="rows/*/held*", eval_fraction=None, packing=packing)
    printed = command(capsys, "check", config).out
    assert "Training data: 8 samples" in printed and "Evaluation data: 2 samples" in printed
    assert "*.parquet: 1 row," in printed and "1 file skipped as the run's own or its evaluation data" in printed


def test_a_source_with_no_target_is_named(configure, tmp_path, capsys):
    write_rows(tmp_path / "a.jsonl", rows("a", 3))
    write_rows(tmp_path / "b.jsonl", [row | {"label": False} for row in rows("b", 3)])
    status, findings = run_check(configure(data=["a.jsonl", {"path": "b.jsonl", "weight": 2}]), capsys)
    assert status == 1 and [each["file"][-7:] for each in findings if each["code"] == "no-data"] == ["b.jsonl"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": 0}, "entry 1: weight must be above 0 and at most 1000, not 0"),
        ({"b": 1e9}, "entry 2: weight must be above 0"),
        ({"data": [{"path": "a.jsonl", "wieght": 2}]}, "unknown key 'wieght'"),
        ({"data": [{"weight": 2}]}, "entry 1 has no path"),
        ({"data": ["a.jsonl", 3]}, "entry 2: path must be text, not 3"),
        ({"data": []}, "'data' is missing"),
        ({"data": ["a.jsonl", "x/*.jsonl"]}, "x/*.jsonl does not exist"),
        ({"data": ["a.jsonl", "[ab].jsonl"]}, "a.jsonl twice"),
        ({"data": "t*.jsonl"}, "matches both a train split and"),
        ({"training": {"train_sampling_strategy": "sequential"}}, "need Trainer's random order"),
    ],
)
def test_a_mistake_is_named(mixed, tmp_path, capsys, changes, message):
    for name in ("train", "test"):
        write_rows(tmp_path / f"{name}.jsonl", rows(name, 2))
    assert message in refusal(capsys, "check", mixed(**changes))


def test_a_glob_over_rows_skips_their_description(build, tmp_path):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set" / "rows.jsonl", [{"text": "import json"}])
    (tmp_path / "set" / "README.md").write_text("About the rows")
    built = build(tmp_path / "set" / "*")
    assert built.texts == ["import json<end>"] and "1 file skipped as a description" in built.notes
    assert build(tmp_path / "set" / "*.md").texts == ["About the rows<end>"]
