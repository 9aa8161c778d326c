"""Closed, full and abandoned standard streams, and a terminal that hangs up, cost no run."""

import contextlib
import io
import os
import pty
import signal
import subprocess
import sys

import pytest

import longtune
import ranks
import runs
import sums
import tiny
from longtune.front import Front

SECONDS = 180
ENDLESS = runs.words(max_steps=10**6, save_steps=10**6, logging_steps=1)
NOISY_DATA = """
import contextlib, os, sys, warnings
from tqdm import tqdm
def get_custom_dataset(config, tokenizer, split):
    for first in tqdm(range(5)):
        print("A row.", flush=True)
        print("A row.", file=sys.stderr, flush=True)
        warnings.warn("A row.")
        for number in range(3):  # As a library in C would.
            with contextlib.suppress(OSError):
                os.write(number, b"noise" * 2000)
        yield {"input_ids": [first, 7, 8, 9]}
"""


def dead_stream(kind):
    if kind == "missing":
        return None
    if kind == "abandoned":
        reader, writer = os.pipe()
        os.close(reader)
        return open(writer, "w")
    stream = open("/dev/full", "w")  # noqa: SIM115
    if kind == "closed":
        stream.close()
    return stream


@pytest.fixture
def kill_streams(monkeypatch):
    with contextlib.ExitStack() as at_the_end:

        def close(stream):
            with contextlib.suppress(OSError):
                stream.close()

        def kill(kind, *names):
            streams = [dead_stream(kind) for _ in names]
            for name, stream in zip(names, streams, strict=True):
                monkeypatch.setattr(sys, name, stream)
                if stream is not None:
                    at_the_end.callback(close, stream)
            return streams

        yield kill
        monkeypatch.undo()


@pytest.fixture
def noisy(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_DATA)
    return {"custom_dataset.file": tmp_path / "noisy.py", "dataset_name": None}


@pytest.mark.parametrize("kind", ["missing", "closed", "full", "abandoned"])
def test_a_function_trains_and_gives_the_streams_back(train, kill_streams, kind):
    def rows():
        print("A row.", flush=True)
        print("A row.", file=sys.stderr, flush=True)
        yield from tiny.rows()

    streams = kill_streams(kind, "stdout", "stderr")
    assert train(dataset=rows()).logged("step") == [1, 2, 3]
    assert [sys.stdout, sys.stderr] == streams
    if kind in ("full", "abandoned"):
        for stream in streams:
            stream.flush()  # Nothing of the run's is left in it to fail on.
            with pytest.raises(OSError, match=r"No space|Broken pipe"):
                os.write(stream.fileno(), b"text")


@pytest.mark.parametrize(
    ("redirection", "devices"),
    [
        ("<&- >&- 2>&-", 1),
        sums.slow("<&- >&- 2>&-", 2),
        sums.slow(">/dev/full 2>&1", 1),
        sums.slow(">/dev/full 2>&1", 2),
    ],
)
def test_no_print_ends_the_program_or_lands_in_its_files(
    train, model, noisy, out, redirection, devices
):
    options = runs.DEFAULTS | noisy | {"model_name_or_path": model, "output_dir": out}
    options["batch_size"] = 8
    words = [*runs.PROGRAM, "sft", *runs.words(**options, devices=devices)]
    done = subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "-", *words], check=False)
    assert done.returncode == 0
    expected = train(dataset=[{"input_ids": [first, 7, 8, 9]} for first in range(5)])
    assert runs.logged(out, "tokens") == expected.logged("tokens")
    assert not any(b"noise" in file.read_bytes() for file in out.iterdir())


@pytest.mark.parametrize(("kind", "code"), [("missing", 4), ("full", 4), ("abandoned", 0)])
def test_a_result_that_cannot_be_printed_is_no_success(
    command, job, model, out, kill_streams, kind, code
):
    plan = ["plan", "sft", "--model_name_or_path", model, "--max_length=64"]
    for words in (["--help"], plan, [*plan, "--json"], ["sft", *job, "--preview"]):
        kill_streams(kind, "stdout")
        outcome = command(*words)
        assert (outcome.code, "standard output" in outcome.err) == (code, code != 0), words
    assert command("sft", *job).code == 0
    assert runs.read_weights(out)


def test_a_failure_keeps_its_exit_code_without_standard_error(command, job, kill_streams):
    kill_streams("abandoned", "stderr")
    assert command("sft", *job, "--dataset_name=missing.jsonl").code == 2


def test_a_broken_pipe_of_the_users_code_is_no_success(command, job, monkeypatch):
    def fail(*_):
        raise BrokenPipeError

    monkeypatch.setattr(Front, "progress", fail)
    assert command("sft", *job).code == 1


def test_a_chat_ends_with_its_streams(model, kill_streams, monkeypatch):
    def chat(lines):
        monkeypatch.setattr(sys, "stdin", lines and io.StringIO(lines))
        return longtune.chat(model_name_or_path=model, max_new_tokens=4, threads=1)["turns"]

    assert chat(None) == []
    kill_streams("abandoned", "stdout")
    assert chat("Hi\n" * 5) == []
    kill_streams("full", "stdout")
    with pytest.raises(longtune.MachineError, match="standard output"):
        chat("Hi\n")


def test_the_command_line_does_not_gather_the_metrics(job, monkeypatch):
    options = dict(word.removeprefix("--").split("=", 1) for word in job)
    monkeypatch.setattr(Front, "catch_stop_signals", lambda _: None)  # A program keeps them.
    assert "metrics" not in longtune.commands.run("sft", options, as_program=True)


@pytest.mark.parametrize("devices", sums.first_is_quick([1, 2]))
def test_a_terminal_that_hangs_up_leaves_the_last_step_saved(job, out, devices):
    words = [*runs.PROGRAM, "sft", *job, *ENDLESS, f"--devices={devices}"]
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)

    def has_trained():
        with contextlib.suppress(BlockingIOError):
            os.read(screen, 1 << 16)
        return (out / "metrics.jsonl").exists()

    in_terminal = ["env", "--default-signal=HUP", "setsid", "--ctty", *words]
    with subprocess.Popen(in_terminal, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        try:
            os.close(terminal)
            ranks.wait_until(has_trained, SECONDS)
            os.close(screen)
            assert process.wait(SECONDS) == 75
        finally:
            process.kill()
    assert runs.checkpoints(out) == runs.logged(out, "step")[-1:]


def test_an_ignored_hang_up_stays_ignored(train, monkeypatch):
    def rows():
        signal.raise_signal(signal.SIGHUP)
        yield from tiny.rows()

    monkeypatch.setattr(Front, "progress", lambda *_: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(dataset=rows()).logged("step") == [1, 2, 3]
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_nohup_covers_every_rank(job, out):
    words = ["nohup", *runs.PROGRAM, "sft", *job, *ENDLESS, "--devices=2"]
    log = out / "metrics.jsonl"
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as launcher:
        try:
            ranks.wait_until(log.exists, SECONDS)
            for process in [launcher.pid, *ranks.descendants(launcher.pid)]:
                os.kill(process, signal.SIGHUP)
            lines = log.read_text().count("\n")
            ranks.wait_until(lambda: log.read_text().count("\n") > lines + 20, SECONDS)
            assert runs.checkpoints(out) == []
        finally:
            launcher.terminate()
