"""Write the table in docs/engines.md from the JUnit reports of the engine tests.

    python scripts/engine_table.py build/engines.xml [more.xml ...]

The reports replace the recorded results for their hardware and transformers version; where two hold the same test,
the later one counts. Other results are kept, in docs/results/engines.json, so that a GPU machine's and CPU runs' end
up in one table.
"""

import argparse
import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

DOCS = Path(__file__).parents[1] / "docs"
RECORD, PAGE = DOCS / "results/engines.json", DOCS / "engines.md"
START, END = "<!-- written by scripts/engine_table.py -->", "<!-- end of the written part -->"
VERSION = "version of "

Run = dict[str, Any]
"""`versions` maps a package to its version, and `passed` an engine and then a case to the outcome."""


def read(reports: list[Path]) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for test in (test for report in reports for test in ElementTree.parse(report).iter("testcase")):
        facts = {each.attrib["name"]: each.attrib["value"] for each in test.iter("property")}
        if "engine" not in facts or test.find("skipped") is not None:
            continue
        versions = {name.removeprefix(VERSION): value for name, value in facts.items() if name.startswith(VERSION)}
        column = f"{facts['hardware']}, transformers {'.'.join(versions['transformers'].split('.')[:2])}"
        cases = runs.setdefault(column, {"versions": versions, "passed": {}})["passed"].setdefault(facts["engine"], {})
        cases[facts["case"]] = test.find("failure") is None and test.find("error") is None
    if reports and not runs:
        raise SystemExit(f"no engine test in {', '.join(map(str, reports))}")
    return runs


def cell(outcomes: dict[str, bool], numbers: dict[str, int]) -> str:
    """The numbers of the cases that passed and failed."""

    def listed(outcome: bool) -> str:
        found = sorted(numbers[case] for case, passed in outcomes.items() if passed is outcome)
        return ", ".join(map(str, found))

    parts = [listed(True), listed(False) and f"**failed: {listed(False)}**"]
    return "; ".join(filter(None, parts)) or "not run"


def table(runs: dict[str, Run]) -> list[str]:
    results = [run["passed"] for run in runs.values()]
    engines = sorted({engine for passed in results for engine in passed}, key=str.casefold)
    cases = sorted({case for passed in results for some in passed.values() for case in some}, key=str.casefold)
    numbers = {case: number for number, case in enumerate(cases, 1)}
    packages = sorted({package for run in runs.values() for package in run["versions"]})
    rows = [["Set-up", *runs], ["---"] * (len(runs) + 1)]
    rows += [[engine, *(cell(passed.get(engine, {}), numbers) for passed in results)] for engine in engines]
    rows += [[f"*{name}*", *(run["versions"].get(name, "") for run in runs.values())] for name in packages]
    legend = [f"{number}. {case}" for case, number in numbers.items()]
    return [*(f"| {' | '.join(row)} |" for row in rows), "", "The cases:", "", *legend]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="*", type=Path)
    reports = parser.parse_args().reports
    for report in reports:
        if not report.is_file():
            parser.error(f"no such file: {report}")
    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    runs = dict(sorted((recorded | read(reports)).items()))
    RECORD.parent.mkdir(exist_ok=True)
    RECORD.write_text(json.dumps(runs, indent=1, sort_keys=True) + "\n")
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text("\n".join([before + START, "", *table(runs), "", END + rest.partition(END)[2]]))


if __name__ == "__main__":
    main()
