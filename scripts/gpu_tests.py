"""The stages self-test and parity of scripts/gpu-check."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

TESTS = Path(__file__).resolve().parents[1] / "tests" / "python"

Record = Callable[[dict[str, Any]], None]


def self_test(record: Record) -> bool:
    """A plain kernel in the place of a fused one lets a user train, and is a fault here."""
    import longtune

    report = longtune.doctor(self_test=True, device="cuda")
    record(report)
    for device in report["devices"]:
        print(f"{device['name']}: {device['capacity_bytes'] / 2**30:.2f} GiB may be used.")
    for problem in report["problems"]:
        print(f"{problem['message']} Fix: {problem['fix']}")
    if not report["problems"]:
        print("The self-test passed.")
    return not report["problems"]


class Tally:
    """A pytest plugin that gives each result at once, since the stage may not reach its end."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._passed = 0
        self._names: dict[str, list[str]] = {"failed": [], "skipped": []}
        self._worst_ratio = 0.0

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note_unless_passed(report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """One case of every test comes first, so that a stage cut short has tried each kind."""
        first_cases = {item.nodeid.partition("[")[0]: item for item in reversed(items)}
        items.sort(key=lambda item: item not in first_cases.values())

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._record({"tests": len(session.items), "passed": 0, **self._names})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record({"running": nodeid})

    def pytest_runtest_logfinish(self) -> None:
        self._record({"running": None})

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._note_unless_passed(report)
        if report.passed and report.when == "call":
            self._passed += 1
            self._record({"passed": self._passed})
            for name, ratio in report.user_properties:
                if name == "error_ratio" and ratio > self._worst_ratio:
                    self._worst_ratio = float(ratio)
                    self._record({"worst_error_ratio": float(ratio), "worst_test": report.nodeid})

    def _note_unless_passed(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if not report.passed:
            self._names[report.outcome].append(report.nodeid)
            self._record(self._names)
            print("", report.longreprtext, report.capstdout, report.capstderr, sep="\n")


def files_with_gpu_tests() -> list[Path]:
    """test_gpu*.py first. The files without such tests may import what the machine lacks."""
    takes_the_fixture = re.compile(r"^def \w+\([^)]*\bgpu\b", re.MULTILINE)
    tests = TESTS.rglob("test_*.py")
    files = [file for file in tests if takes_the_fixture.search(file.read_text())]
    return sorted(files, key=lambda file: (not file.name.startswith("test_gpu"), file.name))


def parity(record: Record) -> bool:
    words = ["--gpu", "--verbose", "--tb=short", "--no-summary", "--continue-on-collection-errors"]
    return pytest.main([*words, *map(str, files_with_gpu_tests())], [Tally(record)]) == 0


def main() -> int:
    stages = {"self-test": self_test, "parity": parity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--figures", required=True, help="a file to append lines of JSON to")
    options = parser.parse_args()
    with open(options.figures, "a", buffering=1) as file:
        passed = stages[options.stage](lambda figures: print(json.dumps(figures), file=file))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
