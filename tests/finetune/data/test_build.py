import os

import pytest

from logitless.finetune.data import build as building
from logitless.finetune.data import encoding, store
from logitless.finetune.data.formats import vocabulary
from logitless.finetune.errors import InputError
from logitless.finetune.tasks.sft import Collator
from tests.finetune.tiny import infill_rows, write_rows

TEXTS = [{"text": f"row {number} " * 12} for number in range(40)]


def documents(built, split):
    return list(built.data.dataset(split)["document"])


def test_whole_documents_are_held_out_and_nothing_is_lost(build, coder, monkeypatch):
    monkeypatch.setattr(store, "TOKENS_PER_BLOCK", 100)
    monkeypatch.setattr(encoding, "DOCUMENTS_PER_TASK", 3)
    built = build(TEXTS, eval_fraction=0.25, max_length=16)
    trained, held = (documents(built, split) for split in ("train", "eval"))
    assert (len(set(trained)), len(set(held)), len({*trained, *held})) == (30, 10, 40) and trained == sorted(trained)
    tokens = sum(len(coder(row["text"])["input_ids"]) for row in TEXTS)
    assert sum(totals.targets for totals in built.data.totals.values()) == tokens


def test_the_seed_decides_the_split(build):
    choices = [{"training": {"seed": seed}, "cache_dir": name} for seed, name in ((0, "a"), (0, "b"), (1, "a"))]
    first, again, other = (documents(build(TEXTS, eval_fraction=None, **each), "eval") for each in choices)
    assert first == again != other


def test_a_single_long_text_is_split_by_window(build, monkeypatch):
    monkeypatch.setattr(vocabulary, "BLOCK_CHARACTERS", 64)
    totals = build([{"text": "word\n" * 200}], eval_fraction=None, max_length=16).data.totals
    assert 0 < totals["eval"].samples < totals["train"].samples
    assert build([{"text": "word\n" * 200}], max_length=999).texts == ["word\n" * 200 + "<end>"]


def test_a_single_sample_is_trained_on(build):
    assert build([{"text": "x = 1"}], eval_fraction=None).data.dataset("eval") is None
    with pytest.raises(InputError, match="only one sample"):
        build([{"text": "x = 1"}], eval_fraction=0.5)


def test_evaluation_data_leaves_the_training_data_whole(build, tmp_path):
    write_rows(tmp_path / "eval.jsonl", [{"text": "x = 1"}])
    built = build(TEXTS, eval_data="eval.jsonl", eval_fraction=None)
    assert (len(documents(built, "train")), len(documents(built, "eval"))) == (40, 1)


def test_samples_are_mapped_from_a_cache_that_follows_their_inputs(build, tmp_path, tokenizer, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "x = 1"}, {"text": ""}])
    first, times = build(path), path.stat()
    assert first.data.dataset("train").cache_files == [{"filename": str(first.data.folder / "train.arrow")}]
    with monkeypatch.context() as patched:
        patched.setattr(building, "encode_all", None)
        again = build(path)
    assert (again.texts, again.findings, again.data.uses) == (first.texts, first.findings, first.data.uses)
    others = [build(path, max_length=9), build(path, tokenizer), build(path, fim={"text": True})]
    assert len({each.data.folder for each in [first, *others]}) == 4
    write_rows(path, [{"text": "x = 2"}, {"text": ""}])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert build(path).texts == ["x = 2<end>"]


def test_each_kinds_first_sample_and_the_stop_tokens_are_kept(build, coder):
    built = build([*TEXTS[:2], *infill_rows(2)])
    assert [each.sample.input_ids.tolist() for each in built.data.examples.values()] == built.ids[::2]
    assert built.data.stop_tokens == [coder.eos_token_id]


def test_an_interrupted_build_is_not_used(build, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(TypeError):
        patched.setattr(building.Builder, "summary", None)
        build(TEXTS)
    assert len(build(TEXTS).samples) == 40


def test_packing_keeps_every_sample_whole(build):
    apart, packed = (build(infill_rows(50), max_length=100, packing=packing) for packing in (False, True))
    assert sorted(zip(packed.texts, packed.trained, strict=True)) == sorted(
        zip(apart.texts, apart.trained, strict=True)
    )
    lengths = list(packed.data.dataset("train")["length"])
    assert max(lengths) <= 100 and sum(lengths) > 80 * len(lengths)


def test_padding_is_neither_attended_to_nor_trained():
    rows = [{"input_ids": [5, 6, 0], "labels": [-100, 6, 0]}, {"input_ids": [7, 0], "labels": [-100, 0]}]
    assert {name: tensor.tolist() for name, tensor in Collator(pad_id=0)(rows).items()} == {
        "input_ids": [[5, 6, 0], [7, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[-100, 6, 0], [-100, 0, -100]],
    }
