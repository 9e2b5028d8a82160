import datasets
import pytest

from logitless.finetune.errors import InputError
from tests.finetune.data.files import lines_of, names_in, rows_of, write_files

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: "en/a*"}
  - {split: test, path: en/b.jsonl}
- config_name: fr
  data_files: "fr/*"
---
About
"""


@pytest.fixture
def splits(build, tmp_path):
    """Builds a folder in which each file's rows open with its name, and gives the names in each split."""

    def names_by_split(names, **settings):
        folder = write_files(tmp_path / "d [1]", {f"{name}.jsonl": lines_of(name) for name in names.split()})
        built = build(folder, **{"eval_fraction": None} | settings)
        return " ".join(names_in(built)), " ".join(names_in(built, "eval")), built.codes

    return names_by_split


@pytest.mark.parametrize(
    ("names", "trained", "held"),
    [
        ("train test validation", "train", "validation"),
        ("train test", "train", "test"),
        ("Train_1 Train_2 DEV", "Train_1 Train_2", "DEV"),
        ("train/a train/b test/a", "train/a train/b", "test/a"),
        ("train/dev_chats test/a", "train/dev_chats", "test/a"),
        ("data/train-00000-of-00001 data/test-00000-of-00001", "data/train-00000-of-00001", "data/test-00000-of-00001"),
        ("chats latest test", "chats latest", "test"),
        ("dev_tools_train dev_tools_test", "dev_tools_train", "dev_tools_test"),
        ("training_data/train training_data/test", "training_data/train", "training_data/test"),
        ("train test dev/a", "train", "dev/a"),
    ],
)
def test_a_folder_trains_on_its_train_split_and_evaluates_on_another(splits, names, trained, held):
    assert splits(names) == (trained, held, [])


@pytest.mark.parametrize(
    ("settings", "trained", "held"),
    [
        ({"hub": {"eval_split": "test"}}, "train", "test"),
        ({"hub": {"split": "train+validation"}}, "train validation", "test"),
        ({"hub": {"split": "all"}, "eval_fraction": 0}, "test train validation", ""),
        ({"eval_fraction": 0}, "train", ""),
        ({"eval_fraction": 0.5}, "train", "train"),
        ({"eval_data": "d [1]/validation.jsonl"}, "train", "validation"),
        ({"eval_data": "d [1]"}, "train", "validation"),
        ({"eval_data": "d [1]", "hub": {"split": "validation", "eval_split": "test"}}, "validation", "test"),
    ],
)
def test_the_config_chooses_among_the_splits(splits, settings, trained, held):
    assert splits("train test validation", **settings) == (trained, held, [])


def test_files_that_share_one_split_are_all_read(splits):
    assert splits("test_a test_b", eval_fraction=0) == ("test_a test_b", "", [])


def test_a_file_of_no_split_is_not_dropped_silently(splits):
    assert splits("train test everything") == ("train", "test", ["no-split"])


def test_an_evaluation_folder_that_holds_the_training_file_gives_its_other_split(build, tmp_path):
    write_files(tmp_path / "d", {f"{name}.jsonl": lines_of(name) for name in ("train", "test")})
    built = build(tmp_path / "d/train.jsonl", eval_data="d", eval_fraction=None)
    assert (names_in(built), names_in(built, "eval")) == (["train"], ["test"])


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        ("train test", {"hub": {"split": "trian"}}, "no split 'trian'.*Did you mean 'train'"),
        ("validation test", {}, "no split 'train'"),
        ("a b", {"hub": {"eval_split": "test"}}, "no split 'test'"),
        ("a", {"hub": {"subset": "en"}}, "no subset 'en'"),
        ("data/train_sft-00000-of-00001 data/test_sft-00000-of-00001", {}, r"only \['test_sft', 'train_sft'\]"),
        ("train test train_test", {}, "train_test.jsonl is named as if it were in each"),
    ],
)
def test_a_split_that_cannot_be_told_is_refused(splits, names, settings, message):
    with pytest.raises(InputError, match=message):
        splits(names, **settings)


def test_a_cards_subsets_and_splits_are_followed(splits, tmp_path):
    write_files(tmp_path / "d [1]", {"README.md": CARD})
    assert splits("en/a en/b fr/a") == ("en/a", "en/b", [])
    assert splits("", hub={"subset": "fr"}, eval_fraction=0) == ("fr/a", "", [])
    write_files(tmp_path / "d [1]", {"README.md": CARD.replace("  default: true\n", "")})
    with pytest.raises(InputError, match=r"no default subset.*\['en', 'fr'\]"):
        splits("")


def test_a_saved_data_set_gives_its_rows_and_not_what_was_cached_beside_them(build, tmp_path):
    datasets.Dataset.from_list(rows_of("a", 4)).save_to_disk(tmp_path / "d", num_shards=2)
    datasets.load_from_disk(tmp_path / "d").map(lambda row: {"prompt": "mapped"})
    assert list((tmp_path / "d").glob("cache-*.arrow"))
    built = build(tmp_path / "d")
    assert (built.texts, built.findings) == (build(rows_of("a", 4)).texts, [])
    assert build(tmp_path / "d/data-00000-of-00002.arrow").texts == built.texts[:2]


def test_a_saved_dictionary_of_data_sets_gives_its_splits(build, tmp_path):
    sets = {name: datasets.Dataset.from_list(rows_of(name)) for name in ("train", "test", "other")}
    datasets.DatasetDict(sets).save_to_disk(tmp_path / "d")
    built = build(tmp_path / "d", eval_fraction=None)
    assert (names_in(built), names_in(built, "eval"), built.findings) == (["train"], ["test"], [])
    assert names_in(build(tmp_path / "d", hub={"split": "other"})) == ["other"]


def test_a_text_corpus_has_splits_and_a_folder_of_notes_has_none(build, tmp_path):
    folder = write_files(tmp_path / "d", {"wiki.train.txt": "a b", "wiki.test.txt": "c d", "README.md": "About"})
    built = build(folder, eval_fraction=None)
    assert (names_in(built), names_in(built, "eval")) == (["a"], ["c"])
    assert len(build(write_files(folder, {"plans.txt": "e f"})).samples) == 4


def test_a_subset_is_not_asked_of_a_separate_evaluation_folder(splits, tmp_path):
    write_files(tmp_path, {"d [1]/README.md": CARD, "held/a.jsonl": lines_of("held")})
    assert splits("en/a fr/a", hub={"subset": "fr"}, eval_data="held") == ("fr/a", "held", [])
