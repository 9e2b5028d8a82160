import copy
import re

import pytest
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from logitless.finetune.data.formats.markers import FAMILIES
from tests.finetune.tiny import LIBRARY, MID, PRE, SUF

SOURCE = (LIBRARY / "json" / "scanner.py").read_text()
PARTS = re.compile("(?s)" + "(.*)".join(map(re.escape, (PRE, SUF, MID, "<end>"))))
ROW = {"prefix": "a", "middle": "b", "suffix": "c"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "scanner.py").write_text(SOURCE)
    return tmp_path / "repo"


@pytest.mark.parametrize("spm_rate", [0, 1])
@pytest.mark.parametrize("max_length", [24, 100])
def test_the_samples_of_a_file_add_up_to_it(build, folder, spm_rate, max_length):
    built = build(folder, fim={"rate": 1, "spm_rate": spm_rate}, max_length=max_length)
    parts = [PARTS.fullmatch(text).groups() for text in built.texts]
    assert "".join(prefix + middle + suffix for prefix, suffix, middle in parts) == SOURCE and not built.findings
    assert max(map(len, built.ids)) <= max_length and all(len(text) > len("<end>") for text in built.trained)
    if spm_rate:
        assert all(not prefix for prefix, _, _ in parts)
        assert built.trained == build(folder, fim={"rate": 1}, max_length=max_length).trained
    else:
        assert built.trained == [f"{middle}<end>" for _, _, middle in parts]


def test_a_stretch_is_named_by_its_first_line(build, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "a.py").write_text("".join(f"x = {line}\n" for line in range(1, 60)))
    built = build(tmp_path / "src", max_length=48)
    lines = [int(each.source.rpartition("a.py, line ")[2]) for each in built.data.first_samples("train", 99)]
    whole = [(line, text) for line, text in zip(lines, built.texts, strict=True) if MID not in text]
    assert lines[0] == 1 and lines == sorted(set(lines)) and len(whole) > 1
    assert all(text.startswith(f"x = {line}\n") for line, text in whole)


def test_the_rates_are_kept_and_the_seed_decides_the_spans(build):
    def texts(seed, **fim):
        return build(LIBRARY / "json", fim=fim, max_length=64, training={"seed": seed}).texts

    first = texts(1, rate=0.7)
    assert sum(PRE in text for text in first) / len(first) == pytest.approx(0.7, abs=0.06)
    assert first == texts(1, rate=0.7, text=True) != texts(2, rate=0.7)


def test_middles_can_be_whole_lines(build, folder):
    assert all(text.endswith("\n<end>") for text in build(folder, fim={"rate": 1, "line_rate": 1}).trained)


def test_prose_and_rows_of_text_are_infilled_only_on_request(build, tmp_path):
    (tmp_path / "notes.md").write_text("some words")
    for data in (tmp_path / "notes.md", [{"text": "some words"}]):
        assert [PRE in build(data, fim={"rate": 1, "text": text}).texts[0] for text in (False, True)] == [False, True]


def test_a_repository_sample_has_the_files_before_it(build, tmp_path):
    for name in ("one/.git/HEAD", "one/a.py", "one/b/c.py", "two/.git/HEAD", "two/d.py"):
        (tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "all" / name).write_text(f"# {name}\n")
    fim = {"rate": 1, "level": "repo", "line_rate": 1}
    built = build(tmp_path / "all", fim=fim)
    assert built.texts[1:] == [
        f"<|repo_name|>one\n<|file_sep|>a.py\n# one/a.py\n<|file_sep|>b/c.py\n{PRE}{SUF}{MID}# one/b/c.py\n<end>",
        f"<|repo_name|>two\n<|file_sep|>d.py\n{PRE}{SUF}{MID}# two/d.py\n<end>",
    ]
    assert built.trained[1] == "# one/b/c.py\n<end>" and built.ids[1].count(504) == 2
    starcoder = build(tmp_path / "all", fim=fim | {"family": "starcoder2"})
    assert starcoder.texts[2] == "<repo_name>two\n<file_sep><fim_prefix>d.py\n<fim_suffix><fim_middle># two/d.py\n<end>"


def test_repository_samples_fit(build):
    built = build(LIBRARY / "json", fim={"rate": 1, "level": "repo"}, max_length=200)
    assert max(map(len, built.ids)) == 200 and not built.findings
    assert all(text.startswith("<|repo_name|>json\n<|file_sep|>") and text.endswith("<end>") for text in built.texts)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_the_family_comes_from_the_tokenizer(build, tokenizer, family):
    marked = copy.deepcopy(tokenizer)
    marked.add_tokens([*family.markers(), *filter(None, [family.end])])
    built = build([ROW], marked)
    prefix, suffix, middle = family.triple
    assert built.tokenizer is marked
    assert built.texts == [f"{prefix}{family.before_prefix}a{suffix}c{middle}b{family.end or '<end>'}"]


def test_no_part_gains_a_leading_space(build):
    pieces = SentencePieceBPETokenizer()
    pieces.train_from_iterator(["a b c abc"], special_tokens=["<end>"], show_progress=False)
    built = build([ROW], PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>"))
    assert built.tokenizer.convert_ids_to_tokens(built.ids[0]) == [PRE, "a", SUF, "c", MID, "b", "<end>"]
