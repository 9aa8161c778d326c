"""The spellings of options, config files, and what the program prints."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import longtune
import runs
import tiny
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
        ("--use_peft --no_use_peft", False),
        ("--use_peft --no-use-peft", False),
        ("--no_use_peft --use_peft", True),
    ],
)
def test_spellings_of_a_flag(plan, line, is_on):
    found = plan(f"{line} --max_length 50")
    assert (found["trained_parameters"] < found["parameters"]) == is_on


def parsed(line):
    return json.loads(_engine.parse_command_line(line.split()))


def test_no_turns_off_other_tools_flags_too():
    found = parsed("sft --no_remove_unused_columns a.yaml --no_cuda --no_use_cpu --no_fp16")
    assert found["config_files"] == ["a.yaml"]
    assert found["options"] == {
        "remove_unused_columns": "false",
        "no_cuda": "true",
        "use_cpu": "false",
        "fp16": "false",
    }


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--no_learning_rate", "no flag"),
        ("--no_max_seq_length", "no flag"),
        ("--no_packing=false", "takes no value"),
        ("--no_packing false", "takes no value"),
        ("--no_such_thing", "no option --no_such_thing"),
        ("--no_do_train", "runs that do not train"),
        ("--packing true packing_strategy wrapped", "Did you mean --packing_strategy?"),
        ("--max_length 0.1K", "128K"),
        ("--max_length 4KB", "128K"),
        ("--max_length 2048M", "128K"),
        ("--max_steps 1K", "whole number"),
        ("--lora_r 1K", "whole number"),
    ],
)
def test_what_cannot_be_turned_off_or_shortened(command, words, said):
    command("sft", *words.split()).assert_refused(said)


@pytest.mark.parametrize(("count", "tokens"), [("2K", 2048), ("1.5k", 1536), ("0.03125M", 2**15)])
def test_spellings_of_a_token_count(plan, count, tokens):
    assert plan(f"--max_length {count}")["length"] == tokens


def test_token_counts_in_files_and_keywords(model, tmp_path):
    (tmp_path / "job.yaml").write_text("max_seq_length: 1K")
    assert longtune.plan(model_name_or_path=model, config=tmp_path / "job.yaml")["length"] == 1024
    assert longtune.plan(model_name_or_path=model, max_length="2K")["length"] == 2048
    _engine.check_options("grpo", json.dumps({"max_completion_length": "16K"}))
    _engine.check_options("dpo", json.dumps({"max_prompt_length": "1M"}))
    _engine.check_options("chat", json.dumps({"max_new_tokens": "1K"}))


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


@pytest.mark.parametrize("name", ["JOB.YAML", "job.Yml", "JOB.JSON"])
def test_a_config_files_ending_may_be_in_capitals(plan, tmp_path, name):
    indent = "\t" if name.endswith("JSON") else ""  # which YAML would refuse
    (tmp_path / name).write_text(f'{{\n{indent}"max_length": 11}}')
    assert plan(name)["length"] == 11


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


def test_plan_and_report_have_help_of_their_own(command, model):
    assert command("report", "--help").out.startswith("Usage: longtune report RUN... ")
    text = command("plan", "--help").out
    assert text.startswith("Usage: longtune plan COMMAND")
    own = re.findall(r"^  --(\w+)", text, re.MULTILINE)
    assert set(own) >= {"hardware", "price_per_hour", "chart", "json"}
    assert "learning_rate" not in own
    assert "--learning_rate" in command("plan", "sft", "--help").out


@pytest.mark.slow
def test_the_examples_in_the_help_of_plan_run(command, gpu_model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows())
    recipe = {"model_name_or_path": str(gpu_model), "dataset_name": str(rows)}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    examples = re.findall(r"^ +longtune (plan .*)", command("plan", "--help").out, re.MULTILINE)
    assert len(examples) == 3
    for line in examples:
        outcome = command(*line.replace("MODEL", str(gpu_model)).split())
        assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(
    ("line", "placeholders"),
    [
        ("sft", ["DATA"]),
        ('sft --datasets \'[{"path":"rows.jsonl"}]\'', []),
        ('sft --dataset_mixture \'{"datasets":[{"id":"rows.jsonl"}]}\'', []),
        ("eval --eval_dataset_name rows.jsonl --chart lengths.svg", []),
        ("eval --needle", []),
        ("generate", ["DATA", "OUT"]),
        ("generate --prompt 'Hello there' --max_new_tokens 4", []),
    ],
)
def test_a_plans_command_lacks_nothing_and_has_none_of_the_plans_options(
    command, model, tmp_path, line, placeholders
):
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows())
    words = ["--model_name_or_path", model, "--max_length", "0.25K", "--json"]
    outcome = command("plan", *shlex.split(line), *words)
    assert outcome.code == 0, outcome.err
    to_run = shlex.split(json.loads(outcome.out)["command"])
    assert [word for word in to_run if word in ("DATA", "OUT")] == placeholders
    assert not {"--json", "--chart"} & set(to_run)
    assert set(shlex.split(line)) - {"--chart", "lengths.svg"} <= set(to_run)


def test_the_process_exits_with_the_errors_code_and_one_line():
    done = subprocess.run([*runs.PROGRAM, "sft", "--seed=x"], capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (2, b"")
    [message] = done.stderr.splitlines()
    assert b"--seed" in message


def test_the_options_page_is_the_table_of_options():
    assert OPTIONS_PAGE.read_text("utf-8") == _engine.options_page()
