"""The spellings of options, config files, and what the program prints."""

import json
import subprocess
from pathlib import Path

import pytest

import longtune
import runs
from longtune import _engine

OPTIONS_PAGE = Path(__file__).parents[3] / "docs" / "options.md"


@pytest.fixture
def plan(command, model):
    """The plan for further words, which shows how they were understood."""

    def run(line):
        start = ["plan", "sft", "--json", "--model_name_or_path", model]
        outcome = command(*start, *line.split())
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    return run


@pytest.mark.parametrize(
    "line", ["--max_length 50", "--max_length=50", "--max-length 50", "--max-length=50"]
)
def test_spellings_of_a_value(plan, line):
    assert plan(line)["length"] == 50


@pytest.mark.parametrize(
    ("line", "is_on"),
    [
        ("--use_peft", True),
        ("--use_peft True", True),
        ("--use-peft=true", True),
        ("--use_peft false", False),
        ("--use_peft=False", False),
    ],
)
def test_spellings_of_a_flag(plan, line, is_on):
    found = plan(f"{line} --max_length 50")
    assert (found["trained_parameters"] < found["parameters"]) == is_on


@pytest.mark.parametrize("value", [" q_proj up_proj", " q_proj,up_proj", "=q_proj,up_proj"])
def test_spellings_of_a_list(plan, value):
    found = plan(f"--use_peft --lora_r 1 --lora_target_modules{value} --max_length 50")
    assert found["trained_parameters"] == 3 * ((60 + 60) + (60 + 77))


@pytest.mark.parametrize(
    ("size", "count"), [("512MiB", 2**29), ("1.5GiB", 3 * 2**29), ("1GB", 10**9)]
)
def test_spellings_of_a_size(plan, size, count):
    assert plan(f"--max_length 50 --device_memory {size}")["device"]["capacity_bytes"] == count


@pytest.mark.parametrize(
    ("line", "length"),
    [
        ("first.yaml", 11),
        ("--config first.yaml", 11),
        ("--config=first.yaml --config second.json", 22),
        ("--config second.json --config first.yaml", 11),
        ("--max_length 33 --config first.yaml", 33),
        ("first.yaml --max-length 33", 33),
    ],
)
def test_later_config_files_win_and_the_command_line_over_all(plan, tmp_path, line, length):
    (tmp_path / "first.yaml").write_text("max_length: 11\nlayout:\n  keep: input\n")
    (tmp_path / "second.json").write_text('{"max-length": 22}')
    found = plan(line)
    assert (found["length"], found["layout"]["keep"]) == (length, "input")


def test_a_config_file_may_be_written_as_for_trl(command, job, out, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "learning_rate: 1e-3\n"  # YAML reads this as a string,
        "save_strategy: no\n"  # and this as false.
        "report_to: []\n"
        "use_peft: true\n"
        "lora_target_modules: [k_proj]\n"
    )
    assert command("sft", "job.yaml", *job).code == 0
    assert runs.logged(out, "learning_rate") == [1e-3]
    assert runs.checkpoints(out) == []
    assert all(".k_proj." in name for name in runs.read_weights(out))


@pytest.mark.parametrize(
    ("text", "named"),
    [("max_length: [", "bad.yaml"), ("- max_length", "bad.yaml"), ("max_lenght: 5", "max_lenght")],
)
def test_bad_config_files(command, job, tmp_path, text, named):
    (tmp_path / "bad.yaml").write_text(text)
    command("sft", "bad.yaml", *job).assert_refused(named)


def test_the_functions_read_config_files_too(model, tmp_path):
    (tmp_path / "job.yaml").write_text("max_length: 11")
    assert longtune.plan(model_name_or_path=model, config=tmp_path / "job.yaml")["length"] == 11


def test_a_run_prints_its_plan_and_its_progress(command, job):
    outcome = command("sft", *job)
    assert (outcome.code, outcome.err) == (0, "")
    for text in ("Plan", "█", "loss", "tokens a second", "left", "Saved"):
        assert text in outcome.out


def test_help_lists_the_commands_and_their_own_options(command):
    assert "merge" in command("--help").out
    assert "--learning_rate" in command("sft", "--help").out
    assert "--learning_rate" not in command("merge", "--help").out


def test_the_process_exits_with_the_errors_code_and_one_line():
    done = subprocess.run([*runs.PROGRAM, "sft", "--seed=x"], capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (2, b"")
    [message] = done.stderr.splitlines()
    assert b"--seed" in message


def test_the_options_page_is_the_table_of_options():
    assert OPTIONS_PAGE.read_text("utf-8") == _engine.options_page()
