import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logitless.finetune import text_files
from logitless.finetune.config import read_config
from logitless.finetune.data.build import build_data
from logitless.finetune.data.formats import vocabulary
from logitless.finetune.data.formats.vocabulary import Vocabulary
from logitless.finetune.data.readers import json_rows
from logitless.finetune.errors import InputError
from tests.finetune.tiny import MID, PRE, SUF, Built, write_config, write_rows

ROWS = [
    {"prefix": 'if a; b, "c":\n\t', "middle": "caf\u00e9\u2028", "suffix": "\n]}"},
    {"prefix": "", "middle": "007", "suffix": " NA "},
]
TEXTS = [f"{PRE}{row['prefix']}{SUF}{row['suffix']}{MID}{row['middle']}<end>" for row in ROWS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def as_csv(delimiter, rows=ROWS):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue()


FILES = {
    "plain.jsonl": "\n".join(LINES),
    "blank lines.jsonl": f"\n{LINES[0]}\n\n  \n\ufeff{LINES[1]}\n\n",
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "copied.jsonl": f"```jsonl\n// from a chat\n{LINES[0]}\n# another\n{LINES[1]}\n```",
    "copied.json": f"```json\n[\n// a remark of some length\n{LINES[0]},\n{LINES[1]},\n]\n```",
    "copied.csv": f"```csv\n{as_csv(',')}```\n",
    "case.jsonl": "\n".join(json.dumps({key.upper(): text for key, text in row.items()}) for row in ROWS),
    "commas.csv": as_csv(","),
    "semicolons.CSV": as_csv(";").replace("prefix;", " Prefix ;") + ";;\n\n",
    "excel.csv": "sep=;\n" + as_csv(";"),
    "tabs.tsv": as_csv("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n"), ("utf-32", "\r")],
)
def test_files_as_people_save_them_give_the_same_samples(build, tmp_path, monkeypatch, name, encoding, newline):
    monkeypatch.setattr(json_rows, "BLOCK", 7)
    (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
    built = build(tmp_path / name)
    assert (built.texts, built.findings) == (TEXTS, [])


def test_spaces_after_a_tables_delimiters_are_not_trained_on(build, tmp_path):
    (tmp_path / "rows.csv").write_text('prefix, middle, suffix\na, b, c\nd, "  e, f", g\n')
    built = build(tmp_path / "rows.csv")
    assert built.texts == [f"{PRE}a{SUF}c{MID}b<end>", f"{PRE}d{SUF}g{MID}  e, f<end>"]
    assert built.codes == ["spaced-table"]


def test_ids_that_a_table_library_wrote_with_a_point(build):
    built = build([{"input_ids": [5.0, 6.0, 0.0], "labels": [-100.0, 6.0, 0.0]}])
    assert built.ids == [[5, 6, 0]] and built.samples[0].labels.tolist() == [-100, 6, 0]


def test_a_long_part_goes_through_the_tokenizer_in_blocks(build, monkeypatch):
    sizes, encode = [], vocabulary.encode
    monkeypatch.setattr(vocabulary, "BLOCK_CHARACTERS", 20)
    monkeypatch.setattr(vocabulary, "encode", lambda by, texts: sizes.extend(map(len, texts)) or encode(by, texts))
    text = "x = 1\n" * 9
    built = build([{"prefix": text, "middle": "a", "suffix": text}, {"text": text}])
    assert built.texts == [f"{PRE}{text}{SUF}{text}{MID}a<end>", f"{text}<end>"] and max(sizes) <= 20


def test_parquet_gzip_and_a_folder_of_shards(build, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    pq.write_table(pa.Table.from_pylist([row | {"text": None} for row in ROWS]), shards / "a.parquet")
    (shards / "b.jsonl.gz").write_bytes(gzip.compress(FILES["plain.jsonl"].encode()))
    (shards / "README.md").write_text("About")
    assert build(shards / "a.parquet").texts == build(shards / "b.jsonl.gz").texts == TEXTS
    built = build(shards)
    assert built.texts == TEXTS * 2 and "1 file skipped in a folder of" in built.notes


def test_lists_in_a_table_and_renamed_columns(build, tmp_path):
    chat = json.dumps([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    (tmp_path / "rows.csv").write_text(as_csv(",", [{"messages": chat, "Code": ""}, {"messages": "", "Code": "x = 1"}]))
    assert build(tmp_path / "rows.csv", columns={"code": "text"}).trained == ["b</turn>", " = 1<end>"]


def test_a_hub_name_goes_to_datasets(tmp_path, coder, monkeypatch):
    asked = []

    def load(name, subset, **options):
        asked.append((name, subset, options["split"]))
        if name != "someone/code":
            raise FileNotFoundError("no such data set")
        return datasets.Dataset.from_list([*ROWS, {"prefix": "a", "middle": None, "suffix": ""}])

    monkeypatch.setattr(datasets, "load_dataset", load)
    config = read_config(write_config(tmp_path, model="m", data="someone/code", eval_fraction=0, hub={"subset": "py"}))
    built = Built(build_data(config, Vocabulary(coder)), coder)
    assert built.texts == TEXTS and asked == [("someone/code", "py", "train")]
    assert str(built.findings[0].place) == "someone/code (train), row 3"
    config = read_config(write_config(tmp_path, model="m", data="someone/code", eval_data="someone/code"))
    build_data(config, Vocabulary(coder))
    assert [split for _, _, split in asked[1:]] == ["train", "test"]
    with pytest.raises(InputError, match=r"does not exist, and .* did not load from the hub: no such"):
        build_data(read_config(write_config(tmp_path, model="m", data="scr/code")), Vocabulary(coder))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"{'text': 'a'}", "A single quote"),
        (b'{"text": "a",}', "A comma before the closing }"),
        (b'["a"]', "one JSON object"),
        (b'{"text": "a", "text": "b"}', "'text' is given twice"),
        (b'{"text": "a", "Text": "b"}', "'text' is given twice"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        pytest.param(b"[" * 100_000, "nested at most 64", id="very deep"),
        pytest.param(b'{"text": "a", "b": ' + b"[" * 64 + b"]" * 64 + b"}", "nested at most 64", id="deep"),
    ],
)
def test_a_broken_row_is_named_and_the_rest_are_read(build, tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_bytes(b"\n".join([LINES[0].encode(), b"", line, LINES[1].encode()]))
    built = build(tmp_path / "rows.jsonl")
    (finding,) = built.findings
    assert (finding.severity, finding.code, finding.place.line) == ("error", "broken-row", 3)
    assert message in finding.message and built.texts == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "line", "message"),
    [
        ("a.json", '[\n{"text": "a b"},\n{"text":\n oops}]', 4, "rest of the file was not read"),
        ("a.json", '[\n{"text": "a b"},\n5]', 3, "one JSON object"),
        ("a.json", '[\n{"text": "a b"},\n', 3, "cut short"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', 4, "3 cells for 2 columns"),
        ("a.csv", "prompt,completion\na,b\nd\n", 3, "1 cells for 2 columns"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', 3, "not valid CSV"),
    ],
)
def test_a_broken_array_or_table_is_named_with_its_line(build, tmp_path, name, content, line, message):
    (tmp_path / name).write_text(content)
    (finding,) = build(tmp_path / name).findings
    assert (finding.severity, finding.place.line) == ("error", line) and message in finding.message


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "promt,completion\na,b", "no header.*Did you mean 'prompt'"),
        ("a.csv", "text,Text\na,b", "'text' is given twice"),
        ("a.parquet", "text", "as Parquet"),
        ("a.arrow", "text", "as Arrow"),
        ("a.xlsx", "text", "save its rows as JSON Lines"),
        ("a.jsonl.gz", "text", "cannot read"),
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}' % ("a" * 100), "line 2: a row may have at most 50"),
        ("a.txt", "a" * 100, "at most 50"),
    ],
)
def test_an_unreadable_file_is_refused(build, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text_files, "SIZE_LIMIT", 50)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        build(tmp_path / name)


def test_a_row_too_large_in_an_array_is_refused(build, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "SIZE_LIMIT", 50)
    monkeypatch.setattr(json_rows, "BLOCK", 8)
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a b"}] * 9 + [{"text": "a" * 100}]))
    built = build(tmp_path / "a.json")
    assert len(built.samples) == 9 and "at most 50" in built.findings[0].message


def test_many_broken_rows_are_all_counted(build, tmp_path):
    built = build(write_rows(tmp_path / "rows.jsonl", [*ROWS, *[{"txt": "a"}] * 300]))
    assert len(built.findings) == 20 and sum(finding.count for finding in built.findings) == 300


def test_a_folder_gives_its_text_files_and_counts_the_rest(build, tmp_path):
    files = {
        "b.py": b"\xef\xbb\xbfb = 1\r\n",
        "a/deep.txt": "wide text\n".encode("utf-16"),
        "empty.py": b"",
        "image.png": b"PNG\0\1",
        "latin.txt": b"caf\xe9",
        ".git/config": b"hidden",
        "out/vocab.txt": b"ours",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    built = build(tmp_path, fim={"rate": 0})
    assert (built.texts, built.findings) == (["wide text\n<end>", "b = 1\n<end>"], [])
    assert f"2 files skipped as binary or not UTF-8 (first: {tmp_path / 'image.png'})" in built.notes
    assert all(
        f"1 {what}" in built.notes
        for what in (
            "file skipped as empty",
            "path skipped as hidden",
            "path skipped as a link",
            "path skipped as this run's",
        )
    )
