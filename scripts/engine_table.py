"""Write the table in docs/engines.md from the JUnit reports of the engine tests.

    python scripts/engine_table.py build/engines.xml [more.xml ...]

The reports replace the recorded results for their hardware and transformers version; where two hold the same test,
the later one counts. Other results are kept, in docs/results/engines.json, so that a GPU machine's and CPU runs' end
up in one table.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

DOCS = Path(__file__).parents[1] / "docs"
RECORD, PAGE = DOCS / "results/engines.json", DOCS / "engines.md"
START, END = "<!-- written by scripts/engine_table.py -->", "<!-- end of the written part -->"
VERSION = "version of "
# A set-up counts for the first row whose pattern its name holds. One that holds none gets a row of its own.
FAMILIES = {
    "Tensor parallelism, also inside FSDP2": "[Tt]ensor parallel",
    "Ulysses over ZeRO-3": "Ulysses",
    "DDP": "DDP",
    "FSDP1": "FSDP1",
    "FSDP2": "FSDP2",
    "ZeRO-1 and ZeRO-2": "ZeRO-[12]",
    "ZeRO-3": "ZeRO-3",
    "`device_map`": "device_map",
}
DRIVERS = {"Trainer": "Trainer", "TRL": "TRL", "Scores": "`token_scores`", "accelerate launch": "`accelerate launch`"}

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


def family(setup: str) -> str:
    return next((name for name, pattern in FAMILIES.items() if re.search(pattern, setup)), setup)


def driver(setup: str) -> str:
    return next((name for start, name in DRIVERS.items() if setup.startswith(start)), "a plain loop")


def cell(run: Run, setups: list[str]) -> str:
    """Count the cases of these set-ups that passed, and name those that failed."""
    outcomes = {f"{setup}: {case}": ok for setup in setups for case, ok in run["passed"].get(setup, {}).items()}
    failed = [f"**failed: {name}**" for name, ok in outcomes.items() if not ok]
    return "; ".join([str(sum(outcomes.values())), *failed]) if outcomes else "not run"


def table(runs: dict[str, Run]) -> list[str]:
    families: dict[str, list[str]] = {}
    for setup in sorted({setup for run in runs.values() for setup in run["passed"]}):
        families.setdefault(family(setup), []).append(setup)
    rows = [["Engine", "Driven by", *runs], ["---"] * (len(runs) + 2)]
    for name in sorted(families, key=str.casefold):
        drivers = ", ".join(sorted(set(map(driver, families[name])), key=str.casefold))
        rows.append([name, drivers, *(cell(run, families[name]) for run in runs.values())])
    versions = [
        f"- {column}: {', '.join(f'{name} {value}' for name, value in sorted(run['versions'].items()))}"
        for column, run in runs.items()
    ]
    return [*(f"| {' | '.join(row)} |" for row in rows), "", "The versions:", "", *versions]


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
