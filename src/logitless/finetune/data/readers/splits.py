"""Sort a folder's files of rows into splits, by the conventions of datasets.

Its patterns are matched against our own list of files: left to search the folder, it would take `test_utils.py` for a
test split and walk through whatever git ignores.
"""

import functools
import re
from pathlib import Path, PurePosixPath

import yaml
from fsspec.utils import glob_translate

from logitless.finetune.errors import InputError, brief, suggestion
from logitless.finetune.findings import Findings, Place
from logitless.finetune.settings import Hub
from logitless.finetune.text_files import SIZE_LIMIT, open_text, suffix_of

EVERYTHING = "all"  # As in datasets, where it is no split's name.
EVAL_SPLITS = ("validation", "test")
SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
NAMED_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
READ_ALL = "`hub: {split: all}` in the config reads every file."

Splits = dict[str, list[Path]]


def choose_splits(
    folder: Path, files: list[Path], hub: Hub, findings: Findings, for_eval: bool
) -> tuple[list[Path], list[Path]]:
    """Return the files to train on, and those of another split to evaluate on, if there is one."""
    files, saved = saved_splits(folder, files)
    if hub.split == EVERYTHING and hub.eval_split is None:
        return files, files if for_eval else []
    splits = saved or card_splits(folder, files, hub.subset) or named_splits(folder, files, findings)
    if len(splits) <= 1 and (for_eval or (hub.split == Hub.split and hub.eval_split is None)):
        only = next(iter(splits.values()), [])
        return only, only if for_eval else []
    trained = [] if for_eval else files_of(splits, hub.split, "split", folder)
    others = (name for name in EVAL_SPLITS if name in splits and name not in hub.split.split("+"))
    eval_split = hub.eval_split or next(others, EVAL_SPLITS[0] if for_eval else None)
    return trained, files_of(splits, eval_split, "eval_split", folder) if eval_split else []


def is_split_text(folder: Path, files: list[Path]) -> bool:
    """Tell whether the files are a corpus such as train.txt and test.txt, with every one named as a split."""
    names = [path.relative_to(folder).as_posix() for path in files]
    if any(suffix_of(path) != ".txt" for path in files) or not any(map(NAMED_TRAIN.search, names)):
        return False
    found = splits_by_name(folder, files).values()
    return all(len(its) == 1 for its in found) and len({its[0] for its in found}) > 1


def files_of(splits: Splits, wanted: str, key: str, folder: Path) -> list[Path]:
    names = list(splits) if wanted == EVERYTHING else [name.strip() for name in wanted.split("+")]
    for name in names:
        if name not in splits:
            raise InputError(
                f"{folder} has no split {brief(name)}, only {list(splits)}.{suggestion(name, splits)} "
                f"Set `hub: {{{key}: ...}}` to one of them, or to `all`."
            )
    return list(dict.fromkeys(path for name in names for path in splits[name]))


def saved_splits(folder: Path, files: list[Path]) -> tuple[list[Path], Splits]:
    """Leave out what `map` has cached beside the files of `save_to_disk`, and return a DatasetDict's splits."""
    import datasets

    saved: set[str] = set()
    parents = {path.parent for path in files if path.suffix == ".arrow" and (path.parent / "state.json").is_file()}
    for parent in parents:
        try:
            saved |= {file["filename"] for file in datasets.load_from_disk(parent, keep_in_memory=False).cache_files}
        except Exception as error:  # It reads JSON, features and Arrow, which have errors of their own.
            raise InputError(f"cannot read {parent} as a saved data set: {error}") from error
    saved_paths = {Path(name).resolve() for name in saved}
    files = [path for path in files if path.parent not in parents or path.resolve() in saved_paths]
    splits: Splits = {}
    if (folder / "dataset_dict.json").is_file():
        for path in files:
            if path.parent in parents:
                splits.setdefault(path.parent.name, []).append(path)
    return files, splits


def card_splits(folder: Path, files: list[Path], subset: str | None) -> Splits:
    """Return the splits of a subset that README.md declares, or none if it declares no files."""
    subsets, default = card_subsets(folder / "README.md")
    name = subset or default
    if (subset or subsets) and name not in subsets:
        asked = f"has no subset {brief(subset)}" if subset else "has no default subset"
        raise InputError(f"{folder} {asked}. Its README.md declares {list(subsets)}: see `hub: {{subset: ...}}`.")
    splits = {
        split: [path for path in files if any_glob(tuple(patterns)).match(path.relative_to(folder).as_posix())]
        for split, patterns in subsets.get(name or "", {}).items()
    }
    if subset and not any(splits.values()):
        raise InputError(f"{folder} has none of the files that its README.md lists for the subset {brief(subset)}.")
    return splits if any(splits.values()) else {}


def card_subsets(card: Path) -> tuple[dict[str, dict[str, list[str]]], str | None]:
    """Return each subset's patterns for each of its splits, and the default subset."""
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    if not card.is_file():
        return {}, None
    with open_text(card) as file:
        text = file.read(SIZE_LIMIT)
    if not re.search(r"^configs:", text, re.MULTILINE):
        return {}, None
    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
        subsets = {
            name: {
                split: [str(PurePosixPath(each.get("data_dir") or "", pattern)) for pattern in patterns]
                for split, patterns in sanitize_patterns(each["data_files"]).items()
            }
            for name, each in configs.items()
            if "data_files" in each
        }
        return subsets, configs.get_default_config_name()
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{card}: cannot read its `configs`: {error} {READ_ALL}") from error


def named_splits(folder: Path, files: list[Path], findings: Findings) -> Splits:
    splits: Splits = {}
    for path, its in splits_by_name(folder, files).items():
        if len(its) > 1:
            raise InputError(f"{path} is named as if it were in each of the splits {its}. Rename it. {READ_ALL}")
        splits.setdefault(its[0] if its else "", []).append(path)
    if "train" not in splits and "" in splits:
        splits["train"] = splits.pop("")
    for path in splits.pop("", []):
        message = "the file is skipped, since other files are named as the train split and it is named as none."
        findings.warn("no-split", Place(str(path)), message, f"Put `train` in its name to train on it. {READ_ALL}")
    return splits


def splits_by_name(folder: Path, files: list[Path]) -> dict[Path, list[str]]:
    """Go by `data/NAME-00000-of-00001`, else by a folder's name, else by the file's."""
    from datasets.data_files import DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, DEFAULT_PATTERNS_SPLIT_IN_FILENAME

    names = {path: path.relative_to(folder).as_posix() for path in files}
    found = {path: [shard[1]] if (shard := SHARD.fullmatch(name)) else [] for path, name in names.items()}
    for patterns in (DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, DEFAULT_PATTERNS_SPLIT_IN_FILENAME):
        undecided = [path for path in files if not found[path]]
        for split, globs in patterns.items():
            matching = {path for path in files if any_glob(tuple(globs)).match(names[path].lower())}
            # A word in every name, as in dev_tools_train and dev_tools_test, tells no file from another.
            for path in matching.intersection(undecided) if len(matching) < len(files) else ():
                found[path].append(str(split))
    return found


@functools.cache
def any_glob(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(glob_translate, patterns)))
