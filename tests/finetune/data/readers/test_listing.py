import os
import random
import shutil
import subprocess

import pytest

from logitless.finetune.data.readers.listing import Lister
from logitless.finetune.findings import Findings
from logitless.finetune.settings import Folder
from tests.finetune.data.files import lines_of, names_in, write_files

BODY = "FAKE" * 16


@pytest.fixture(autouse=True)
def no_ignore_file_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def read(build):
    """The files of a source folder that are trained on, and the notes."""

    def files_read(path, **settings):
        built = build(path, fim={"rate": 0}, **settings)
        return [os.path.relpath(each.source, path) for each in built.data.samples("train")], built.notes

    return files_read


def code(names):
    return dict.fromkeys(names.split(), "x = 1")


def test_what_git_ignores_is_skipped_and_counted(read, tmp_path):
    files = code("src/a.py src/gen.py src/keep.log a.log build/b.py env/lib/six.py secrets.yaml mine.py users.py")
    rules = {".gitignore": "build/\r\n/env\r\nsecrets.yaml\r\n*.log\r\nbad\\", "src/.gitignore": "gen.py\n!keep.log"}
    folder = write_files(tmp_path / "repo", files | rules | {".git/info/exclude": "mine.py"})
    write_files(tmp_path, {"config/git/ignore": "users.py"})
    names, notes = read(folder)
    assert names == ["src/a.py", "src/keep.log"] and "7 paths skipped as ignored by git" in notes
    write_files(folder, code("src/secrets.yaml"))
    assert read(folder / "src")[0] == ["a.py", "keep.log"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_files_listed_are_those_that_git_would_add(tmp_path):
    rng, patterns = random.Random(0), ["a", "/a", "a/", "b/*", "*.py", "**/b/x.py", "b/**", "x.*", "a/b", "y.txt", "*/"]
    paths = [f"{a}{b}{name}" for a in ("", "a/", "b/") for b in ("", "a/", "b/") for name in ("x.py", "y.txt")]
    folder = write_files(tmp_path / "repo", code(" ".join([*paths, "stays.c"])))
    git = ["git", "-C", folder, "-c", "core.excludesFile="]
    subprocess.run([*git, "init", "-q"], check=True)
    for _ in range(60):
        rules = {
            f"{base}.gitignore": "\n".join(rng.choice(["", "", "!"]) + each for each in rng.sample(patterns, 3))
            for base in ("", "a/")
        }
        write_files(folder, rules)
        added = subprocess.check_output([*git, "ls-files", "--others", "--exclude-standard"], text=True).split()
        listed = Lister(folder, Folder(), frozenset(), Findings()).files()
        ours = {each.path.relative_to(folder).as_posix() for each in listed if not each.skip_reason}
        assert ours == set(added) - set(rules), rules


@pytest.mark.parametrize("rule", ["data/", "data/*", "/data/**", "*.jsonl"])
def test_rows_that_are_kept_out_of_git_are_read(build, tmp_path, rule):
    files = {".git/HEAD": "", ".gitignore": rule, "data/README.md": "About", "data/part/a.jsonl": lines_of("a")}
    assert names_in(build(write_files(tmp_path / "repo", files) / "data")) == ["a"]


@pytest.mark.parametrize("rule", ["data/", "data/*", "*\n!*/\n!a.py\n!b.py"])
def test_an_ignored_folder_that_is_named_is_read_by_the_other_rules(read, tmp_path, rule):
    files = {".git/HEAD": "", ".gitignore": f"{rule}\nsecrets.*", "data/.gitignore": "b.py"}
    folder = write_files(tmp_path / "repo", files | code("data/a.py data/b.py data/secrets.yaml"))
    assert read(folder / "data")[0] == ["a.py"]


def test_a_corpus_that_is_kept_out_of_git_is_read(read, tmp_path):
    files = {".git/HEAD": "", ".gitignore": "*.txt"} | code("corpus/a.txt corpus/b.txt")
    assert read(write_files(tmp_path / "repo", files) / "corpus")[0] == ["a.txt", "b.txt"]


def test_keys_installed_packages_and_links_out_of_the_folder_are_skipped(read, tmp_path):
    files = {
        "id_rsa": "fake",
        "server.pem": "-----BEGIN RSA PRIVATE KEY-----\nfake\n-----END RSA PRIVATE KEY-----\n",
        "account.json": f'{{"private_key": "-----BEGIN PRIVATE KEY-----\\n{BODY}\\n"}}',
        "key.go": f'key = "-----BEGIN EC PRIVATE KEY-----\\n" +\n  "{BODY}"',
        "parser.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\nFOOTER = 1',
    }
    files |= code("a.py .env package-lock.json node_modules/b.js env/pyvenv.cfg env/six.py ../outside.txt")
    folder = write_files(tmp_path / "repo", files)
    for name, target in {"link.txt": "../outside.txt", "hidden.txt": ".env", "same.py": "a.py"}.items():
        (folder / name).symlink_to(target)
    names, notes = read(folder)
    assert names == ["a.py", "parser.py", "same.py"]
    assert "3 files skipped as holding a private key" in notes and "2 paths skipped as a link" in notes


def test_a_hub_snapshot_of_links_gives_its_rows(build, tmp_path):
    write_files(tmp_path, {"blobs/1": lines_of("a"), "blobs/2": "About"})
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "train.jsonl").symlink_to("../blobs/1")
    (folder / "README.md").symlink_to("../blobs/2")
    assert names_in(build(folder)) == names_in(build(folder / "train.jsonl")) == ["a"]


def test_folders_that_a_run_wrote_are_skipped(read, build, tmp_path, model_folder):
    runs = code("done/trainer_state.json done/tokenizer.json killed/.unfinished/x killed/checkpoint-1/vocab.json")
    write_files(tmp_path, code("a.py b.py") | runs)
    shutil.copytree(model_folder, tmp_path / "saved")
    build(tmp_path, cache_dir="earlier")
    assert read(tmp_path)[0] == ["a.py", "b.py"]
    assert read(write_files(tmp_path / "done", code("c.py")))[0] == ["c.py"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "*.py"}, "a.py src/b.py"),
        ({"include": ["src/"], "exclude": ["*.md"]}, "src/b.py"),
        ({"exclude": ["./src", "!build/", "!uv.lock"]}, "a.py build/c.py uv.lock"),
    ],
)
def test_the_config_includes_and_excludes_files(read, tmp_path, options, names):
    folder = write_files(tmp_path / "d", code("a.py src/b.py src/b.md build/c.py uv.lock") | {".gitignore": "build"})
    assert read(folder, folder=options)[0] == names.split()
