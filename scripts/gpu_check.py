"""Builds longtune and checks it on the first visible GPU, which nothing else may use meanwhile.

Each stage's log and summary.json are written as it runs. The stages after a failed one still run.
The exit code is 0 only if all of them pass.
"""

import argparse
import contextlib
import importlib.metadata
import json
import math
import os
import platform
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import gpu_build
from gpu_build import ROOT

# The most important first. Each program takes the stage's name and --figures FILE. It appends a
# line of JSON to that file for each measurement, whose keys replace those of earlier lines.
PROGRAMS = {
    "self-test": "scripts/gpu_tests.py",
    "parity": "scripts/gpu_tests.py",
    "memory": "bench/gpu.py",
    "speed": "bench/gpu.py",
}
LONG_STAGES = ["self-test", "memory"]
PACKAGES = ["torch", "transformers", "peft", "huggingface_hub", "nanobind", "pytest"]
SILENCE_SECONDS = 120
LONG_SILENCE_SECONDS = 1800
# Under --time_limit, a stage must leave this much for each later one.
SECONDS_KEPT_FOR_A_STAGE = 60
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Limits:
    seconds: float
    silent_seconds: float


class Summary:
    def __init__(self, folder: Path, stages: list[str]) -> None:
        self.folder = folder
        self.stages: dict[str, dict[str, Any]] = {
            name: {"state": "not run", "seconds": 0, "exit_code": None, "figures": {}}
            for name in stages
        }
        self._machine = describe_machine()
        self._written = ""
        for name in ("build", *PROGRAMS):  # An earlier call's would be taken for this one's.
            (folder / f"{name}.log").unlink(missing_ok=True)

    def update(self, stage: str, **fields: Any) -> None:
        """A kill at any moment leaves a whole file."""
        self.stages[stage] |= fields
        text = json.dumps({"format": 1, **self._machine, "stages": self.stages}, indent=2)
        if text != self._written:
            draft = self.folder / "summary.json.new"
            draft.write_text(text + "\n")
            draft.replace(self.folder / "summary.json")
            self._written = text


def output_of(*command: str) -> str:
    """Empty if it fails. nvidia-smi hangs when the driver does."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


def describe_machine() -> dict[str, Any]:
    """Needs neither the build nor CUDA, so that it is known when those fail."""
    query = ["--query-gpu=name,uuid,driver_version", "--format=csv,noheader"]
    cards = [line.rsplit(", ", 2) for line in output_of("nvidia-smi", *query).splitlines()]
    cards = [card for card in cards if len(card) == 3]
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in PACKAGES:
        versions[package] = None
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    # Without .git, Git would describe a repository that the tree happens to lie in.
    describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    return {
        "commit": (output_of(*describe) or None) if (ROOT / ".git").exists() else None,
        "cards": [{"name": name, "uuid": uuid} for name, uuid, _ in cards],
        "driver": cards[0][2] if cards else None,
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
    }


def read_figures(path: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for line in path.read_text().split("\n")[:-1]:  # The last one is empty, or not yet whole.
        figures |= json.loads(line)
    return figures


@contextlib.contextmanager
def process_group() -> Iterator[int]:
    """A group that is killed when the block ends, or when this process does, even by SIGKILL.

    A process that was left behind would hold the card's memory, and spoil the next measurement.
    """
    command = ["sh", "-c", "trap '' ABRT; read line; kill -KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid


def show_new_output(log: BinaryIO) -> bool:
    output = log.read()
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()
    return bool(output)


def run_stage(
    summary: Summary, name: str, command: list[str], limits: Limits | None = None
) -> None:
    """Without limits it stays in our process group, where sudo can ask for a password."""
    print(f"\n== {name}", flush=True)
    path = summary.folder / f"{name}.log"
    with (
        path.open("ab", buffering=0) as log,
        path.open("rb") as shown,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        process_group() as group,
    ):
        figures = Path(scratch, "figures.jsonl")
        figures.touch()
        began = heard = time.monotonic()

        def record(**fields: Any) -> None:
            seconds = round(time.monotonic() - began)
            summary.update(name, seconds=seconds, figures=read_figures(figures), **fields)

        record(state="running")
        process = subprocess.Popen(
            [*command, "--figures", str(figures)] if limits else command,
            cwd=ROOT,
            env=os.environ | {"TMPDIR": scratch},  # A killed stage leaves gigabytes there.
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=group if limits else None,
        )
        state = "interrupted"
        try:
            while process.poll() is None:
                time.sleep(POLL_SECONDS)
                now = time.monotonic()
                heard = now if show_new_output(shown) else heard
                record()
                if limits and (now - began > limits.seconds or now - heard > limits.silent_seconds):
                    state = "out of time" if now - began > limits.seconds else "hung"
                    log.write(f"\nThe stage is ended after {now - began:.0f} s: {state}\n".encode())
                    os.killpg(group, signal.SIGABRT)  # Python then prints where each thread is.
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)
                    break
            else:
                state = "failed" if process.returncode else "passed"
        finally:
            record(state=state, exit_code=process.poll())
            process.terminate()
            show_new_output(shown)


def share_of(seconds_left: float, later_stages: int) -> float:
    equal_share = seconds_left / (later_stages + 1)
    return max(seconds_left - later_stages * SECONDS_KEPT_FOR_A_STAGE, equal_share)


def check(summary: Summary, options: argparse.Namespace, deadline: float) -> int:
    # The longtune that scripts/setup installed would be imported before any other.
    if not os.environ.get("PYTHON") and (ROOT / ".venv" / "bin" / "longtune").exists():
        run_stage(summary, "build", ["scripts/setup", "--test"])
    else:
        run_stage(summary, "build", [sys.executable, "scripts/gpu_build.py"])
        paths = [str(gpu_build.SITE), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if code := summary.stages["build"]["exit_code"]:
        return max(code, 1)  # A signal's is negative.
    for number, name in enumerate(options.stages, 1):
        seconds = share_of(deadline - time.monotonic(), len(options.stages) - number)
        if seconds > 0:
            long = ["--long"] if options.long and name == "memory" else []
            silence = options.silence_limit or (LONG_SILENCE_SECONDS if long else SILENCE_SECONDS)
            command = [sys.executable, PROGRAMS[name], name, *long]
            run_stage(summary, name, command, Limits(seconds, silence))
    return 0 if all(stage["state"] == "passed" for stage in summary.stages.values()) else 1


def positive_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no positive number of seconds")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(PROGRAMS)}; by default all"
    )
    parser.add_argument(
        "--output_dir",
        type=Path,
        default=gpu_build.FOLDER / "results",
        metavar="DIR",
        help="for the logs and summary.json, which replace those of an earlier call",
    )
    parser.add_argument(
        "--time_limit",
        type=positive_seconds,
        default=math.inf,
        metavar="SECONDS",
        help="for the whole command; a stage is ended in time for the later ones to run",
    )
    parser.add_argument(
        "--silence_limit",
        type=positive_seconds,
        metavar="SECONDS",
        help=f"a stage that prints nothing for so long is ended as hung: {SILENCE_SECONDS} by "
        f"default, and {LONG_SILENCE_SECONDS} for the step of --long",
    )
    parser.add_argument(
        "--long",
        action="store_true",
        help="memory takes one step of 500,000 tokens, and the default stages are "
        + " and ".join(LONG_STAGES),
    )
    options = parser.parse_intermixed_args()
    for name in options.stages:
        if name not in PROGRAMS:
            parser.error(f"{name!r} is no stage. Choose from {', '.join(PROGRAMS)}.")
    default = LONG_STAGES if options.long else PROGRAMS
    options.stages = list(dict.fromkeys(options.stages or default))
    if options.long and "memory" not in options.stages:
        parser.error("--long changes the stage memory. Add that stage, or leave --long out.")
    try:
        options.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output_dir cannot be made: {error}")
    return options


def leave(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def main() -> int:
    began = time.monotonic()
    options = parse_options()
    os.environ |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "HF_HUB_OFFLINE": "1"}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A hung stage's core would take minutes.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    summary = Summary(options.output_dir, ["build", *options.stages])
    try:
        return check(summary, options, began + options.time_limit)
    finally:
        print()
        for name, stage in summary.stages.items():
            print(f"{name}: {stage['state']}, {stage['seconds']} s")
        print(f"In all: {time.monotonic() - began:.0f} s. The results are in {summary.folder}.")


if __name__ == "__main__":
    sys.exit(main())
