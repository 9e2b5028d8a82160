"""Measure `logitless check` on fill-in-the-middle rows of about 500 tokens, against tokenising them.

python examples/check_speed.py 100000 1000000

Times are CPU times, so other work on the machine hardly changes them. The check's is that of its whole process, from
an empty cache. The tokenizer's is that of its calls alone, in batches. A million rows need 10 GB in TMPDIR.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHARACTERS = 1900
PARTS = ("prefix", "middle", "suffix")


def write_rows(file: Path, count: int) -> None:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text, dice = "".join(path.read_text(encoding="utf-8") for path in sources), random.Random(0)
    with file.open("w") as rows:
        for _ in range(count):
            start = dice.randrange(len(text) - CHARACTERS)
            cuts = [start, *sorted(dice.sample(range(start, start + CHARACTERS), 2)), start + CHARACTERS]
            print(json.dumps({key: text[cuts[at] : cuts[at + 1]] for at, key in enumerate(PARTS)}), file=rows)


def time_check(folder: Path) -> tuple[float, float, int]:
    """CPU seconds, peak gigabytes and tokens."""
    (folder / "config.yaml").write_text(f"model: {MODEL}\ndata: rows.jsonl\ncache_dir: cache\nmax_length: 2048\n")
    with (folder / "report.json").open("w") as report:
        command = [sys.executable, "-m", "logitless", "check", str(folder / "config.yaml"), "--json"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=report).pid, 0)
    printed = (folder / "report.json").read_text()
    if status:
        raise SystemExit(f"the check failed:\n{printed}")
    tokens = sum(split["tokens"] for split in json.loads(printed)["data"].values())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024), tokens


def time_tokenizer(file: Path) -> float:
    from transformers import AutoTokenizer

    tokenizer, seconds = AutoTokenizer.from_pretrained(MODEL), 0.0
    with file.open() as rows:
        while texts := [row[key] for row in map(json.loads, itertools.islice(rows, 1000)) for key in PARTS]:
            start = time.process_time()
            tokenizer(texts)
            seconds += time.process_time() - start
    return seconds


def measure(count: int, with_tokenizer: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder / "rows.jsonl", count)
        seconds, gigabytes, tokens = time_check(folder)
        print(f"{count:,} rows of {tokens / count:.0f} tokens: check {seconds:.1f} s, {gigabytes:.3f} GB at the peak")
        if with_tokenizer:
            with ProcessPoolExecutor(1) as pool:  # A child's peak memory starts from its parent's, so stay small.
                floor = pool.submit(time_tokenizer, folder / "rows.jsonl").result()
            print(f"  tokenising them takes {floor:.1f} s, so the check takes {seconds / floor:.2f} times that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=int, nargs="+", help="the tokenizer is timed on the first count only")
    for number, count in enumerate(parser.parse_args().rows):
        measure(count, with_tokenizer=number == 0)
