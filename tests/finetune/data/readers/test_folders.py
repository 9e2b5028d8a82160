import json

import fsspec
import pandas as pd
import pytest

from logitless.finetune.errors import InputError
from tests.finetune.data.files import lines_of, names_in, rows_of, write_files

TABLE = pd.DataFrame(rows_of("a"))
ARRAY, CSV, PARQUET = json.dumps(rows_of("a")), TABLE.to_csv(), TABLE.to_parquet()
SCRIPTS = {f"src/{name}.py": f"{name} = 1\n" * 50 for name in ("x", "y", "z")}


@pytest.mark.parametrize(
    "files",
    [
        {"train.json": ARRAY},
        {"train.csv": CSV},
        {"train.jsonl": lines_of("a"), "prepare.py": "x = 1"},
        {"train.jsonl": lines_of("a"), "test_prepare.py": "x = 1"},
        {"a.json": ARRAY, "prepare.py": "x = 1", "LICENSE": "Free"},
        {"data/train-00000-of-00001.parquet": PARQUET, "LICENSE": "Free", "dataset_infos.json": "{}"},
    ],
    ids=" ".join,
)
def test_what_lies_beside_the_rows_is_not_trained_on(build, tmp_path, files):
    built = build(write_files(tmp_path / "d", files | {"README.md": "About"}))
    assert (built.texts, built.findings) == (["a 0: x<end>", "a 1: x<end>"], [])


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_shards_are_read_and_one_cut_short_is_refused(build, tmp_path, suffix):
    shard = write_files(tmp_path / "d", {"README.md": "About"}) / f"a.jsonl.{suffix}"
    with fsspec.open(shard, "wt", compression="infer") as file:
        file.write(lines_of("a", 3))
    assert build(tmp_path / "d").texts == build(rows_of("a", 3)).texts
    shard.write_bytes(shard.read_bytes()[:-4])
    with pytest.raises(InputError, match=f"cannot read .*a.jsonl.{suffix}"):
        build(tmp_path / "d")


def test_files_of_rows_of_every_type_are_read_together(build, tmp_path):
    files = {"a.jsonl": lines_of("a", 10), "b.json": json.dumps(rows_of("b", 100)), "c.csv": "text\nc d"}
    assert len(build(write_files(tmp_path / "d", files)).samples) == 111


def test_a_table_of_other_fields_is_skipped_with_a_warning_or_refused(build, tmp_path):
    folder = write_files(tmp_path / "d", {"a.jsonl": lines_of("a"), "stats.csv": "rows,mean\n2,1", "meta.json": "{}"})
    built = build(folder)
    assert (names_in(built), built.codes, built.findings[0].count) == (["a"], ["skipped-file"], 2)
    with pytest.raises(InputError, match=r"stats.csv, line 1: there is no header"):
        build(write_files(folder, {"b.csv": CSV}))


@pytest.mark.parametrize("content", ['[{"q": "a"}, {"q": "b"}]', '{"rows": []}', '{"text": "cut'])
def test_rows_that_cannot_be_read_are_not_trained_on_as_source(build, tmp_path, content):
    built = build(write_files(tmp_path / "d", {"a.json": content, "README.md": "About"}))
    assert not built.samples and "broken-row" in built.codes


@pytest.mark.parametrize(
    "rows",
    [{"a.jsonl": lines_of("a")}, {"data/a.json": ARRAY}, {"b/train.csv": CSV}, {"b/a.jsonl": lines_of("a", 99)}],
    ids=" ".join,
)
def test_a_folder_that_could_be_either_is_refused_until_the_config_says(build, tmp_path, rows):
    folder = write_files(tmp_path / "d", SCRIPTS | rows)
    with pytest.raises(InputError, match=rf"rows \({next(iter(rows))}\) or source files \(src/x.py.*read_as: rows"):
        build(folder)
    assert names_in(build(folder, folder={"read_as": "rows"})) == ["a"]
    assert {"x", "y", "z"} < set(names_in(build(folder, folder={"read_as": "source"}, fim={"rate": 0})))


def test_a_source_tree_keeps_its_fixtures_settings_and_tests(build, tmp_path):
    files = {"package.json": '{"name": "a"}', "tests/rows.jsonl": lines_of("a"), "train.py": "train = 1"}
    built = build(write_files(tmp_path / "d", SCRIPTS | files), fim={"rate": 0}, max_length=999)
    assert len(built.samples) == 6 and "1 data file read as a file among source files" in built.notes


@pytest.mark.parametrize(
    "files", [{"train.xlsx": b"PK\3\4\0\0"}, {"a.txt": "text", ".gitignore": "a.txt"}], ids=" ".join
)
def test_a_card_is_not_trained_on_in_place_of_data_that_cannot_be_read(build, tmp_path, files):
    with pytest.raises(InputError, match=f"no data that can be read: {next(iter(files))}"):
        build(write_files(tmp_path / "d", files | {"README.md": "About"}))


def test_an_archive_beside_the_rows_is_a_warning(build, tmp_path):
    assert build(write_files(tmp_path / "d", {"a.jsonl": lines_of("a"), "b.zip": b"PK"})).codes == ["skipped-file"]


def test_settings_with_a_known_field_do_not_make_a_folder_one_of_rows(build, tmp_path):
    folder = write_files(tmp_path / "d", {"x.py": "x = 1\n" * 9, "en.json": '{"text": "OK"}'})
    assert len(build(folder, fim={"rate": 0}).samples) == 2


def test_a_broken_file_beside_good_ones_is_an_error(build, tmp_path):
    assert build(write_files(tmp_path / "d", {"a.json": ARRAY, "b.json": '[{"text": "cut'})).codes == ["broken-row"]
