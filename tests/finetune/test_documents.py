import pytest

from logitless.finetune.documents import read_documents
from logitless.finetune.errors import InputError
from logitless.finetune.tally import Tally

GOOD = '{"text": "caf\u00e9\u2028one"}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_survive_encodings_line_endings_and_blank_lines(tmp_path, encoding, newline):
    path = tmp_path / "rows.jsonl"
    path.write_bytes((GOOD + '\n  \n\ufeff{"text": "two"}').replace("\n", newline).encode(encoding))
    assert [(document.where, document.fields["text"]) for document in read_documents(path, Tally())] == [
        (f"{path}, line 1", "caf\u00e9\u2028one"),
        (f"{path}, line 4", "two"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"{'text': 'a'}", "not valid JSON"),
        (b'["a"]', "one JSON object"),
        (b'{"text": "a", "text": "b"}', "'text' is given twice"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        pytest.param(b"[" * 100_000, "recursion", id="nested"),
    ],
)
def test_a_broken_row_is_named_with_its_line(tmp_path, line, message):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(GOOD.encode() + b"\n" + line + b"\n" + GOOD.encode())
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3: .*{message}"):
        list(read_documents(path, Tally()))


def test_a_folder_gives_its_text_files_and_counts_the_rest(tmp_path):
    files = {
        "b.py": b"\xef\xbb\xbfb = 1\r\n",
        "a/deep.txt": "wide\n".encode("utf-16"),
        "image.png": b"PNG\0\1",
        "latin.txt": b"caf\xe9",
        ".git/config": b"hidden",
        "out/vocab.txt": b"ours",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    tally = Tally()
    documents = read_documents(tmp_path, tally, frozenset({(tmp_path / "out").resolve()}))
    assert [document.fields["text"] for document in documents] == ["wide\n", "b = 1\n"]
    assert f"2 files skipped as binary or not UTF-8 (first: {tmp_path / 'image.png'})" in tally.lines()
    assert sum(tally.counts.values()) == 5


def test_a_folder_of_rows_is_not_taken_for_text(tmp_path):
    (tmp_path / "train.jsonl").write_bytes(GOOD.encode())
    with pytest.raises(InputError, match=r"train\.jsonl"):
        list(read_documents(tmp_path, Tally()))
