import copy
import importlib
import pkgutil
from pathlib import Path

import pytest

from logitless.finetune import data
from logitless.finetune.config import config_from
from logitless.finetune.data import cache
from logitless.finetune.data.build import build_data
from logitless.finetune.data.formats.vocabulary import Vocabulary
from tests.finetune.data.files import lines_of, rows_of, write_files

DAMAGES = {
    "deleted": Path.unlink,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_built_again(build, damage):
    first = build(rows_of("a"))
    for name in ("train.arrow", "summary.json", cache.CHECKSUMS):
        DAMAGES[damage](first.data.folder / name)
        again = build(rows_of("a"))
        assert again.texts == first.texts and "Samples cached in" in again.notes
    assert "Samples read from" in build(rows_of("a")).notes


def test_only_its_user_can_read_the_cache(build, tmp_path):
    entry = build(rows_of("a")).data.folder
    entry.parent.chmod(0o755)
    build(rows_of("a"))
    assert {path.stat().st_mode & 0o077 for path in (entry.parent, entry, *entry.iterdir())} == {0}
    (tmp_path / "ours").mkdir(0o755)
    entry = build(rows_of("a"), cache_dir="ours").data.folder
    assert (entry.stat().st_mode & 0o777, entry.parent.stat().st_mode & 0o777) == (0o700, 0o755)


@pytest.mark.parametrize("name", ["d/a.jsonl", "d", "code"])
def test_each_spelling_of_a_path_has_the_same_entry(tmp_path, coder, monkeypatch, name):
    write_files(tmp_path, {"d/a.jsonl": lines_of("a"), "code/a.py": "x = 1"})
    monkeypatch.chdir(tmp_path)
    folders = set()
    for base in (Path(), tmp_path, Path("d/..")):
        monkeypatch.setattr(coder, "name_or_path", str(base / "d"))
        folders.add(build_data(config_from({"model": "m", "data": name}, base / "c.yaml"), Vocabulary(coder)).folder)
    assert len(folders) == 1


def test_the_key_follows_the_format_and_the_settings_of_the_samples_alone(build, monkeypatch):
    first = build(rows_of("a")).data.folder
    assert build(rows_of("a"), lora={}, training={"learning_rate": 1}).data.folder == first
    assert build(rows_of("a"), chat_template_kwargs={"a": 1}).data.folder != first
    monkeypatch.setattr(cache, "FORMAT", cache.FORMAT + 1)
    assert build(rows_of("a")).data.folder != first


def test_the_key_follows_the_chat_template(build, coder):
    other, chat = copy.deepcopy(coder), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    other.chat_template = coder.chat_template.replace("{{ m.content }}", "{{ m.content }}!")
    assert [build([{"messages": chat}], each).trained for each in (coder, other)] == [["b</turn>"], ["b!</turn>"]]


def test_the_key_has_the_code_of_every_reader_and_encoder():
    modules = {each.name for each in pkgutil.walk_packages(data.__path__, f"{data.__name__}.") if not each.ispkg}
    sources = cache.imported_sources(build_data.__module__)
    assert modules | {"logitless.finetune.text_files"} <= set(sources) and "logitless.finetune.train" not in sources
    assert all(sources[name] == Path(importlib.import_module(name).__file__).read_text("utf-8") for name in modules)
