"""List the files of a folder, without those that nobody means to train on."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from logitless.finetune.errors import InputError
from logitless.finetune.findings import Findings
from logitless.finetune.settings import Folder
from logitless.finetune.text_files import open_text

GENERATED = GitIgnoreSpec.from_lines(
    ["node_modules/", "*.lock", "package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "go.sum"]
)
KEY_FILE = re.compile(r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?")
# A folder that holds all the names of one set was written by a program.
WRITTEN_FOLDERS = {
    "a saved model or a run's output": [
        *({name} for name in (".unfinished", "trainer_state.json", "training_args.bin", "adapter_config.json")),
        *({"config.json", name} for name in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")),
    ],
    "cached samples": [{"summary.json", "train.arrow", "eval.arrow"}],
    "a virtual environment": [{"pyvenv.cfg"}, {"conda-meta"}],
}
# What describes a data set, and says nothing about what kind of data it is.
DESCRIPTION = re.compile(
    r"(readme|licen[sc]e|copying|notice|citation|changelog|authors|datasheet)([-_]\w+)?(\.(md|txt|rst|cff|bib))?"
    r"|dataset_(info|infos|dict)\.json|state\.json|requirements\.txt",
    re.IGNORECASE,
)
RUN_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    r"|(trainer_state|completions|model\.safetensors\.index)\.json|merges\.txt|chat_template\.jinja"
)
IGNORED = "skipped as ignored by git"
LINKED = "skipped as a link that leads out of the folder, or to a skipped file"


class Rules:
    """Patterns as in a .gitignore that lies in `base`."""

    # pathspec also matches a path by its parents, so `!src/` would bring back src/secrets.yaml, which in git it does
    # not. With this character at the end of both, a pattern can only match the path itself.
    END = "\x01"

    def __init__(self, base: Path, lines: Iterable[str]) -> None:
        patterns = [re.sub(r"/\*\*$", "/**/*", line.rstrip()) for line in lines if is_pattern(line.rstrip())]
        self.base, self.patterns = base, patterns
        self.of_files = GitIgnoreSpec.from_lines(each + self.END for each in patterns if not each.endswith("/"))
        self.of_folders = GitIgnoreSpec.from_lines(each.removesuffix("/") + self.END for each in patterns)

    def match(self, path: Path, is_dir: bool) -> bool | None:
        """Return True if a pattern matches, False if one with `!` does, and None if none does."""
        spec = self.of_folders if is_dir else self.of_files
        return spec.check_file(path.relative_to(self.base).as_posix() + self.END).include

    def ignores_all(self, paths: list[Path]) -> bool:
        return all(self.match(path, path.is_dir()) for path in paths)


@dataclasses.dataclass(frozen=True)
class Listed:
    path: Path
    # Why it is no source file. It may yet hold rows, which people keep out of git, or link to, for their size.
    skip_reason: str | None = None


class Lister:
    def __init__(self, folder: Path, options: Folder, own: frozenset[Path], findings: Findings) -> None:
        """`own` holds the resolved paths of the run's own files, which may lie inside a data folder."""
        self.folder, self.own, self.findings = folder, own, findings
        self.exclude = Rules(folder, checked_patterns(options.exclude, "exclude"))
        self.include = GitIgnoreSpec.from_lines(checked_patterns(options.include, "include") or ["*"])

    def files(self) -> list[Listed]:
        listed = list(self.walk(self.folder, outer_rules(self.folder)))
        kept = {each.path for each in listed if each.skip_reason is None}
        return [Listed(each.path, LINKED) if self.leads_away(each.path, kept) else each for each in listed]

    def leads_away(self, path: Path, kept: set[Path]) -> bool:
        return path.is_symlink() and path.resolve() not in kept and self.exclude.match(path, False) is None

    def walk(self, folder: Path, rules: list[Rules]) -> Iterator[Listed]:
        if folder != self.folder:
            rules = [*(repository_rules(folder) if is_repository(folder) else rules), *read_rules(folder)]
        for path in entries(folder):
            is_dir = path.is_dir() and not path.is_symlink()
            if reason := self.reason_to_skip(path, is_dir):
                self.findings.note(reason, "path", path)
                continue
            is_ignored = ignores([*rules, self.exclude], path, is_dir)
            if not is_dir:
                yield Listed(path, IGNORED if is_ignored else None)
            elif is_ignored:
                self.findings.note(IGNORED, "path", path)
            else:
                yield from self.walk(path, rules)

    def reason_to_skip(self, path: Path, is_dir: bool) -> str | None:
        if path.name.startswith("."):
            return "skipped as hidden"
        if Path(os.path.realpath(path)) in self.own:
            return "skipped as this run's config, model, output, cache or evaluation data"
        if not is_dir and not path.is_file():
            return "skipped as a link to a folder, a broken link or a special file"
        if KEY_FILE.fullmatch(path.name):
            return "skipped as a private key"
        is_excluded = self.exclude.match(path, is_dir)
        if is_excluded or not (is_dir or self.include.match_file(path.relative_to(self.folder))):
            return "skipped by `folder: include` or `exclude`"
        if is_excluded is False:
            return None
        if GENERATED.match_file(path.name + "/" * is_dir):
            return "skipped as a lock file or installed packages"
        if RUN_FILE.fullmatch(path.name) and os.path.exists(path.parent / "trainer_state.json"):
            return "skipped as a saved model or a run's output"  # Of a run that wrote to the data folder itself.
        for what, marks in WRITTEN_FOLDERS.items() if is_dir else ():
            if any(all(os.path.exists(path / name) for name in names) for names in marks):
                return f"skipped as {what}"
        return None


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error


def ignores(rules: list[Rules], path: Path, is_dir: bool) -> bool:
    """As in git, the innermost file with a pattern that matches decides."""
    matches = (each.match(path, is_dir) for each in reversed(rules))
    return next((match for match in matches if match is not None), False)


def is_repository(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def read_rules(base: Path, file: Path | None = None) -> list[Rules]:
    file = file or base / ".gitignore"
    if not os.path.isfile(file):
        return []
    with open_text(file) as lines:
        return [Rules(base, lines)]


def is_pattern(line: str) -> bool:
    """git passes over a line that it cannot parse, where pathspec raises."""
    try:
        return any(pattern.include is not None for pattern in GitIgnoreSpec.from_lines([line]).patterns)
    except (ValueError, re.error):
        return False


def checked_patterns(written: list[str] | str | None, key: str) -> list[str]:
    patterns = [written] if isinstance(written, str) else written or []
    for pattern in patterns:
        if not is_pattern(pattern):
            raise InputError(f"folder: {key}: {pattern!r} is no pattern. Write it as in a .gitignore, such as '*.py'.")
    return [re.sub(r"^(!?)\./", r"\1/", pattern) for pattern in patterns]


def repository_rules(root: Path) -> list[Rules]:
    users = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")
    return [*read_rules(root, users), *read_rules(root, root / ".git" / "info" / "exclude")]


def outer_rules(folder: Path) -> list[Rules]:
    """Read the rules from the repository's root down to `folder`."""
    chain = [folder, *folder.parents]
    depth = next((depth for depth, each in enumerate(chain) if is_repository(each)), None)
    rules = [] if depth is None else repository_rules(chain[depth])
    rules += [each for base in chain[depth or 0 :: -1] for each in read_rules(base)]
    data = [path for path in entries(folder) if not (path.name.startswith(".") or DESCRIPTION.fullmatch(path.name))]
    return [without_blanket(each, data) for each in rules]


def without_blanket(rules: Rules, data: list[Path]) -> Rules:
    """Drop a pattern such as `data/*` if it leaves nothing of the folder: whoever names it means it to be read."""
    if not rules.ignores_all(data):
        return rules
    kept = (each for each in rules.patterns if "*" not in each or not Rules(rules.base, [each]).ignores_all(data))
    return Rules(rules.base, kept)
