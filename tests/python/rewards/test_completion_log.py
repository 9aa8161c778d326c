"""The file and the text of --log_completions."""

import json
import resource

import numpy
import pytest

import runs
import tiny
from judged import judged
from longtune.output.completion_log import FILE_NAME, CompletionLog

ADVANTAGES = [-1.0, 1.0, 0.5, -0.5]


def length(completions, log_extra, **_):
    log_extra("odd", [numpy.arange(2), float("nan"), {1: b"x"}, "\ud800"])
    return [None, *map(len, completions[1:])]


def shown(folder, most=None, **options):
    log = CompletionLog(most, pytest.fail)
    log.add(judged(length, **options), ADVANTAGES, folder, step=4, evaluation=False)
    text = log.take_text(evaluation=False)
    assert not log.take_text(evaluation=False)
    return text


def test_each_completion_is_a_line_of_strict_json(tmp_path):
    shown(tmp_path)
    text = (tmp_path / FILE_NAME).read_text()
    lines = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    assert lines[0] == {
        "step": 4,
        "evaluation": False,
        "row": "a.jsonl, line 1",
        "prompt": "1",
        "completion": "a",
        "rewards": {"length": None},
        "advantage": -1,
        "extras": {"odd": [0, 1]},
    }
    assert [line["extras"]["odd"] for line in lines[1:]] == ["nan", {"1": "b'x'"}, "?"]


def test_a_few_completions_are_shown_of_all_prompts(tmp_path):
    rows = [{"prompt": "1"}, {"prompt": tiny.conversation("Hi")}]
    assert shown(tmp_path, 2, rows=rows).strip().splitlines() == [
        "2 of 4 completions of step 4",
        "Prompt (a.jsonl, line 1):",
        "  | 1",
        "Completion (length None, advantage -1, odd [0, 1]):",
        "  | a",
        "Prompt (a.jsonl, line 2):",
        "  | user: Hi",
        "Completion (length 1, advantage +0.5, odd {'1': \"b'x'\"}):",
        "  | ccc",
    ]
    assert shown(tmp_path, 0) == ""


def test_a_text_stays_behind_its_margin_and_a_long_one_loses_its_middle(tmp_path):
    text = shown(tmp_path, texts=["a\n\nStep 9", "b" * 5000, "", "d"])
    assert "  | a\n  | \n  | Step 9\n" in text
    assert "b ... (1,000 more characters) ... b" in text


def test_a_failing_disk_warns_once_and_leaves_no_half_line(tmp_path):
    warnings, round_ = [], judged(length)
    log = CompletionLog(None, warnings.append)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in (1, 2, 3, 4):
        if step in (2, 3):
            most_bytes = (tmp_path / FILE_NAME).stat().st_size + 10
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
        try:
            log.add(round_, ADVANTAGES, tmp_path, step=step, evaluation=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(warnings) == 1
    assert [line["step"] for line in runs.read_rows(tmp_path / FILE_NAME)] == [1] * 4 + [4] * 4
