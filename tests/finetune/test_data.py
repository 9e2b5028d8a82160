import pytest

from logitless.finetune import data
from logitless.finetune.config import Config
from logitless.finetune.errors import InputError
from tests.finetune.tiny import write_rows

TEXTS = [{"text": f"row {number} " * 12} for number in range(40)]


@pytest.fixture
def build(tmp_path, tokenizer):
    def build_from(rows, seed=0, **settings):
        write_rows(tmp_path / "rows.jsonl", rows)
        config = Config(file=tmp_path / "c.yaml", model="unused", data="rows.jsonl", max_length=16, **settings)
        scratch = tmp_path / f"scratch-{len(list(tmp_path.iterdir()))}"
        scratch.mkdir()
        return data.build_data(config, tokenizer, output_dir=tmp_path / "out", scratch=scratch, seed=seed)

    return build_from


def test_whole_documents_are_held_out_and_nothing_is_lost(build, tokenizer, monkeypatch):
    monkeypatch.setattr(data, "SAMPLES_PER_WRITE", 7)
    built = build(TEXTS, eval_fraction=0.25)
    trained, held = set(built.train["document"]), set(built.eval["document"])
    assert (len(trained), len(held), len(trained | held)) == (30, 10, 40)
    tokens = sum(len(tokenizer(row["text"])["input_ids"]) for row in TEXTS)
    assert sum(built.train["targets"]) + sum(built.eval["targets"]) == tokens


def test_the_seed_decides_the_split(build):
    first, again, other = (list(build(TEXTS, seed=seed).eval["document"]) for seed in (0, 0, 1))
    assert first == again != other


def test_a_single_long_text_is_split_by_window(build):
    built = build([{"text": "word " * 200}])
    assert 0 < len(built.eval) < len(built.train)


def test_a_single_sample_is_trained_on(build):
    assert build([{"text": "x = 1"}]).eval is None
    with pytest.raises(InputError, match="only one sample"):
        build([{"text": "x = 1"}], eval_fraction=0.5)


def test_evaluation_data_leaves_the_training_data_whole(build, tmp_path):
    write_rows(tmp_path / "eval.jsonl", [{"text": "x = 1"}])
    built = build(TEXTS, eval_data="eval.jsonl")
    assert (len(set(built.train["document"])), len(built.eval)) == (40, 1)


def test_empty_rows_are_counted(build):
    (note,) = build([*TEXTS, {"text": ""}, {"text": ""}]).notes
    assert "2 rows skipped" in note and "line 41" in note


@pytest.mark.parametrize("rows", [[], [{"messages": [{"role": "user", "content": "anyone?"}]}]])
def test_data_without_targets_is_refused(build, rows):
    with pytest.raises(InputError, match=r"rows\.jsonl has no target tokens"):
        build(rows)


def test_padding_is_neither_attended_to_nor_trained():
    rows = [{"input_ids": [5, 6, 0], "labels": [-100, 6, 0]}, {"input_ids": [7, 0], "labels": [-100, 0]}]
    assert {name: tensor.tolist() for name, tensor in data.pad_batch(rows, pad_id=0).items()} == {
        "input_ids": [[5, 6, 0], [7, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[-100, 6, 0], [-100, 0, -100]],
    }
