"""The logic of scripts/gpu-check, with mocks for the build, the stages and the measurements."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
STAGES = ["self-test", "parity", "memory", "speed"]
# Takes the place of the build and of every stage, and acts as the variable MOCK says.
MOCK = """
import faulthandler, json, os, sys, time
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build"
SITE = FOLDER / "site"

def wait_for_ever(chatty):
    while True:
        print(end="." * chatty)
        time.sleep(0.01)

if __name__ == "__main__":
    name = (sys.argv[1:] or ["build"])[0]
    act = json.loads(os.environ["MOCK"]).get(name)
    print("output of", name)
    print("error of", name, file=sys.stderr)
    if name != "build":
        if (child := os.fork()) == 0:
            faulthandler.disable()  # Its traceback would run into its parent's.
            wait_for_ever(False)
        figures = {"long": "--long" in sys.argv, "processes": [os.getpid(), child]}
        Path(sys.argv[-1]).write_text(json.dumps(figures) + '\\n{"unfinished')
    if act in ("hang", "run on"):
        wait_for_ever(act == "run on")
    if act == "crash":
        os.abort()
    sys.exit(act == "fail")
"""
NVIDIA_SMI = "#!/bin/sh\necho 'NVIDIA H100, GPU-1234, 580.1'\n"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


class Checkout:
    """Has the real script and no .git."""

    def __init__(self, folder):
        self.folder, self.results = folder, folder / "results"
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        (folder / "bench").mkdir()
        for name in ("scripts/gpu_build.py", "scripts/gpu_tests.py", "bench/gpu.py"):
            (folder / name).write_text(MOCK)
        (folder / "nvidia-smi").write_text(NVIDIA_SMI)
        (folder / "nvidia-smi").chmod(0o755)

    def start(self, *words, acts=None):
        variables = {
            "PYTHON": sys.executable,
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "MOCK": json.dumps(acts or {}),
            "TMPDIR": str(self.folder),
        }
        return subprocess.Popen(
            ["scripts/gpu-check", "--output_dir=results", *words],
            cwd=self.folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *words, acts=None):
        with self.start(*words, acts=acts) as process:
            self.output = process.stdout.read()
        return process.returncode

    def summary(self):
        return json.loads((self.results / "summary.json").read_text())

    def each(self, key):
        return {name: stage[key] for name, stage in self.summary()["stages"].items()}

    def log(self, stage):
        return (self.results / f"{stage}.log").read_text()

    def assert_no_process_is_left(self):
        processes = [p for each in self.each("figures").values() for p in each.get("processes", [])]
        assert processes
        eventually(lambda: all(map(has_ended, processes)))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_all_stages_run_in_order_and_leave_their_results(checkout):
    assert checkout.run() == 0
    names = ["build", *STAGES]
    assert list(checkout.each("state").items()) == [(name, "passed") for name in names]
    assert set(os.listdir(checkout.results)) == {"summary.json", *(f"{n}.log" for n in names)}
    for name in names:
        assert checkout.log(name) == f"output of {name}\nerror of {name}\n"
        assert f"== {name}\n{checkout.log(name)}" in checkout.output
    summary = checkout.summary()
    assert summary["cards"] == [{"name": "NVIDIA H100", "uuid": "GPU-1234"}]
    assert (summary["driver"], summary["commit"]) == ("580.1", None)
    assert summary["versions"]["pytest"] == pytest.__version__
    checkout.assert_no_process_is_left()

    assert checkout.run("speed") == 0
    assert set(os.listdir(checkout.results)) == {"summary.json", "build.log", "speed.log"}
    assert list(checkout.each("state")) == ["build", "speed"]


def test_long_is_the_self_test_and_one_long_step(checkout):
    assert checkout.run("--long") == 0
    is_long = {name: figures.get("long") for name, figures in checkout.each("figures").items()}
    assert is_long == {"build": None, "self-test": False, "memory": True}


def test_a_failed_crashed_or_hung_stage_leaves_the_next_its_turn(checkout):
    acts = {"self-test": "fail", "parity": "crash", "memory": "hang"}
    assert checkout.run("--silence_limit=2", acts=acts) == 1
    assert list(checkout.each("state").values()) == ["passed", "failed", "failed", "hung", "passed"]
    assert checkout.each("exit_code")["parity"] == -signal.SIGABRT
    assert "in wait_for_ever" in checkout.log("memory")
    checkout.assert_no_process_is_left()


def test_the_time_limit_is_shared_with_the_later_stages(checkout):
    assert checkout.run("parity", "speed", "--time_limit=5", acts={"parity": "run on"}) == 1
    assert checkout.each("state") == {"build": "passed", "parity": "out of time", "speed": "passed"}


def test_nothing_runs_after_a_failed_build(checkout):
    assert checkout.run("parity", acts={"build": "fail"}) == 1
    assert checkout.each("state") == {"build": "failed", "parity": "not run"}


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGKILL, "running"), (signal.SIGTERM, "interrupted")]
)
def test_a_killed_command_leaves_all_so_far(checkout, number, state):
    with checkout.start("memory", "speed", acts={"memory": "hang"}) as process:
        try:
            eventually((checkout.results / "summary.json").exists)
            eventually(lambda: checkout.each("figures")["memory"])
        finally:
            process.send_signal(number)
            process.communicate()
    assert process.returncode != 0
    assert checkout.each("state") == {"build": "passed", "memory": state, "speed": "not run"}
    assert "output of memory" in checkout.log("memory")
    checkout.assert_no_process_is_left()


@pytest.mark.parametrize(
    "line", ["tests", "speed --long", "--time_limit=0", "--output_dir=nvidia-smi"]
)
def test_a_wrong_call_exits_2(checkout, line):
    assert checkout.run(*line.split()) == 2
    assert "usage: scripts/gpu-check" in checkout.output
    assert not checkout.results.exists()


@pytest.fixture
def program(monkeypatch):
    for folder in ("scripts", "bench"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return importlib.import_module


def test_the_build_sees_changes_of_contents_and_not_of_dates(program, tmp_path):
    tree, copy = tmp_path / "tree" / "src", tmp_path / "copy" / "src"
    tree.mkdir(parents=True)
    for name in ("same", "changed", "removed"):
        (tree / name).write_text("old")
    program("gpu_build").copy_changes(tree.parent, copy.parent)
    (tree / "changed").write_text("new")
    (tree / "removed").unlink()
    for file in (*copy.iterdir(), tree / "changed"):
        os.utime(file, (1, 1))
    program("gpu_build").copy_changes(tree.parent, copy.parent)
    found = {file.name: (file.read_text(), file.stat().st_mtime > 1) for file in copy.iterdir()}
    assert found == {"same": ("old", False), "changed": ("new", True)}


PARITY_TESTS = {
    "conftest.py": "def pytest_addoption(parser): parser.addoption('--gpu', action='store_true')",
    "test_cpu.py": "import absent",
    "test_embed.py": "import os\ndef test_crashes(\n    gpu=0): os._exit(9)",
    "test_gpu.py": "def test_near(record_property, gpu=0): record_property('error_ratio', 0.5)\n"
    "import pytest\n@pytest.mark.parametrize('gpu', [1, 2])\n"
    "def test_far(gpu): raise ValueError('far ' + 'off')",
    "test_pairs.py": "import absent\ndef test_pairs(gpu): pass",
}


def test_parity_tries_each_test_once_first_and_gives_results_at_once(checkout, program):
    tests, figures = checkout.folder / "tests" / "python", checkout.folder / "figures"
    tests.mkdir(parents=True)
    for name, text in PARITY_TESTS.items():
        (tests / name).write_text(text)
    script = shutil.copy(ROOT / "scripts" / "gpu_tests.py", checkout.folder / "scripts")
    command = [sys.executable, "-u", script, "parity", "--figures", figures]
    done = subprocess.run(command, cwd=tests, capture_output=True, text=True, check=False)
    assert done.returncode == 9
    assert "far off" in done.stdout
    assert program("gpu_check").read_figures(figures) == {
        "tests": 4,
        "passed": 1,
        "failed": ["test_pairs.py", "test_gpu.py::test_far[1]"],
        "skipped": [],
        "running": "test_embed.py::test_crashes",
        "worst_error_ratio": 0.5,
        "worst_test": "test_gpu.py::test_near",
    }


@pytest.fixture
def bench(program, monkeypatch):
    """bench/gpu.py, where longtune takes 130 tokens a second, in 100 bytes and 10 of reserve."""
    module = program("gpu")
    run = {"tokens_per_second": 130, "arena_bytes": 100, "reserve_bytes": 10}
    monkeypatch.setattr(module.workload, "in_fresh_process", lambda function: function())
    monkeypatch.setattr(module, "train_longtune", lambda *_: dict(run))
    return module


@pytest.mark.parametrize(("taken", "kept"), [(99, False), (100, True), (110, True), (111, False)])
def test_memory_is_held_to_the_plan(bench, taken, kept):
    class Card:
        def watching(self):
            return contextlib.nullcontext([500, 500 - taken, 500])

    figures = {}
    verdicts = bench.check_memory(None, Card(), {8: 1}, figures.update)
    assert list(verdicts.values()) == [True, kept, True]
    assert figures["8"]["taken_bytes"] == taken


@pytest.mark.parametrize(
    ("error", "speed", "ratio", "met"),
    [
        (MemoryError, 100, 1.3, True),
        (MemoryError, 104, 1.25, False),
        (RuntimeError, 100, None, False),
    ],
)
def test_the_peer_is_slowed_only_for_lack_of_memory(bench, monkeypatch, error, speed, ratio, met):
    figures = {}

    def train_peer(model, length, steps, setting):
        assert figures[str(length)]["longtune"]["tokens_per_second"] == 130
        if setting == "Transformers":
            raise error
        return {"tokens_per_second": speed}

    monkeypatch.setattr(bench, "train_peer", train_peer)
    verdicts = bench.check_speed(None, lambda new: figures.update(json.loads(json.dumps(new))))
    assert list(verdicts.values()) == [True, met, met, met, True]
    assert [case.get("ratio") for case in figures.values()] == [ratio] * 3


def test_speed_is_missed_at_any_one_length_and_by_a_faulty_attention(bench, monkeypatch):
    def train_longtune(model, length, steps):
        verdict = {"name": "cuDNN", "speedup": 0, "fault": "far off"}
        return {"tokens_per_second": 129 if length == 32768 else 130, "attention": [verdict]}

    monkeypatch.setattr(bench, "train_longtune", train_longtune)
    monkeypatch.setattr(bench, "train_peer", lambda *_: {"tokens_per_second": 100})
    verdicts = bench.check_speed(None, lambda _: None)
    assert [target for target, met in verdicts.items() if not met] == [
        "1.3 times the peer's speed at 32,768 tokens",
        "Every faster attention passes its self-test",
    ]
