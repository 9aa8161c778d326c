"""What reward functions get, what they may return, and how their mistakes are reported."""

import asyncio
import decimal
import functools
import inspect
import json
import pickle
import sys

import numpy
import pytest
import torch

import tiny
from judged import Letters, judged, split_of
from longtune import InputError, LongtuneError
from longtune.rewards.judge import Judge
from longtune.rewards.keywords import TrainerState

LENGTHS = [1.0, 2.0, 3.0, 4.0]


def length(completions, scale=1, **_):
    return [scale * len(text) for text in completions]


def failure(*functions, **options):
    with pytest.raises(LongtuneError) as caught:
        judged(*functions, **options)
    return str(caught.value)


def test_a_function_gets_trls_keywords_and_all_can_be_pickled():
    given = {}

    def keep(**keywords):
        given.update(pickle.loads(pickle.dumps(keywords)))
        return [0] * 4

    chat = tiny.conversation("Hi")
    judged(keep, rows=[{"prompt": "1", "answer": "007"}, {"prompt": chat, "tests": {"a": None}}])
    state, _, _ = map(given.pop, ("trainer_state", "log_extra", "log_metric"))
    assert (state.global_step, state.max_steps, state.epoch) == (3, 10, 0.3)
    answers = [[{"role": "assistant", "content": text}] for text in ("ccc", "dddd")]
    assert given == {
        "prompts": ["1", "1", chat, chat],
        "completions": ["a", "bb", *answers],
        "completion_ids": [[97], [98] * 2, [99] * 3, [100] * 4],
        "answer": ["007", "007", None, None],
        "tests": [None, None, {"a": None}, {"a": None}],
    }


def test_a_function_that_changes_its_arguments_affects_nothing_else():
    def consume(prompts, completions, completion_ids, tests, trainer_state, **_):
        seen = len(json.dumps([prompts, completions, completion_ids, trainer_state.global_step]))
        prompts[0][0].clear(), completions[0][0].clear(), completion_ids[0].clear()
        trainer_state.global_step = 1000
        return [seen + each.pop() for each in tests]

    rows = [{"prompt": tiny.conversation("Hi"), "tests": [1, 2]}]
    round_ = judged(consume, consume, rows=rows)
    assert len({*round_.rewards["consume"], *round_.rewards["consume_2"]}) == 1
    assert round_.rows[0].prompt == tiny.conversation("Hi")
    assert round_.completions[0][0]["content"] == "a"


class Scorer:
    async def __call__(self, **keywords):
        return length(**keywords)


def test_functions_are_named_as_in_trl_and_no_name_is_used_twice():
    functions = [length, Scorer(), functools.partial(length, scale=2), lambda **_: [None] * 4]
    assert list(judged(*functions).rewards.items()) == [
        ("length", LENGTHS),
        ("Scorer", LENGTHS),
        ("length_2", [2, 4, 6, 8]),
        ("<lambda>", [None] * 4),
    ]


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        numpy.array,
        lambda values: numpy.array(values, numpy.float16)[:, None],
        lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
        lambda values: list(map(torch.tensor, values)),
        lambda values: [True, *map(decimal.Decimal, values[1:])],
    ],
)
def test_a_result_may_have_many_forms(form):
    assert judged(lambda **_: form(LENGTHS)).rewards == {"<lambda>": LENGTHS}


@pytest.mark.parametrize(
    "value", [float("nan"), -float("inf"), "1", [1], {"a": 1}, 1j, 10**400, numpy.ones(2)], ids=type
)
def test_a_reward_that_is_no_finite_number_is_named_with_its_row(value):
    def wrong(**_):
        return [0, 0, value, 0]

    message = failure(length, wrong)
    assert message.startswith("The reward function wrong returned ")
    assert "a completion of a.jsonl, line 2." in message


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ([1], "1 reward for 4"),
        ([1] * 5, "5 rewards for 4"),
        (None, "None for 4"),
        (1.5, "1.5 for 4"),
        ("1234", "'1234' for 4"),
        (torch.tensor(1), "tensor(1) for 4"),
        (dict.fromkeys(range(4)), "{0: None"),
    ],
)
def test_a_wrong_count_is_named_with_the_rounds_rows(result, said):
    message = failure(lambda **_: result)
    assert f"<lambda> returned {said}" in message
    assert "a.jsonl, line 1; a.jsonl, line 2." in message


def parses(**_):
    return json.loads("{")


def exits(**_):
    sys.exit(3)


def yields(**_):
    yield 1 / 0


async def exits_later(**_):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (parses, "JSONDecodeError: Expecting"),
        (exits, "SystemExit: 3"),
        (yields, "ZeroDivisionError"),
        (exits_later, "SystemExit: 3"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_exception_is_named_with_the_users_line(function, said):
    message = failure(Scorer(), function)
    assert f"The reward function {function.__name__} raised {said}" in message
    assert f"{__file__}, line {inspect.getsourcelines(function)[1] + 1}," in message
    assert "a.jsonl, line 1; a.jsonl, line 2." in message


def test_an_exit_in_a_functions_own_task_does_not_hang():
    async def gathers(**_):
        return await asyncio.gather(exits_later())

    assert "gathers raised SystemExit: 3" in failure(gathers)


def test_async_functions_run_at_once_on_one_loop_even_in_a_notebook():
    barrier, loops = asyncio.Barrier(2), set()

    async def meets(**keywords):
        await asyncio.wait_for(barrier.wait(), 60)
        loops.add(asyncio.get_running_loop())
        return length(**keywords)

    async def cell():
        state = TrainerState(0, 1, 0)
        return [judge.score(split, [0], [[97]], state, Letters()).rewards for _ in range(2)]

    judge, split = Judge([meets, meets], pytest.fail), split_of({"prompt": "1"})
    assert asyncio.run(cell()) == [{"meets": [1], "meets_2": [1]}] * 2
    assert len(loops) == 1
    judge.close()


def test_completions_without_any_reward_are_reported_once():
    warnings = []
    judged(lambda **_: [1, None, None, None], lambda **_: [None, 1, None, None], warnings=warnings)
    assert len(warnings) == 1
    assert "None for a completion of a.jsonl, line 2." in warnings[0]


def test_what_functions_log_is_kept_unless_it_would_spoil_the_logs():
    def logs(completions, log_extra, log_metric, **_):
        for text in completions:
            log_extra("upper", [text.upper()])
            log_metric(name="length", value=torch.tensor(len(text)))
        log_extra("short", [1])
        log_metric("length", float("nan"))
        log_metric("step", 7)
        return LENGTHS

    warnings = []
    round_ = judged(logs, logs, warnings=warnings)
    assert round_.extras == {"upper": ["A", "BB", "CCC", "DDDD"]}
    assert round_.metrics == {"length": 2.5}
    assert [warning.split()[0] for warning in warnings] == ["log_extra", *["log_metric's"] * 2]


@pytest.mark.parametrize("name", ["completions", "completion_ids", "trainer_state"])
def test_a_column_with_a_keywords_name_is_refused(name):
    with pytest.raises(InputError, match=f"line 2: the column '{name}'.*--dataset_columns {name}="):
        judged(length, rows=[{"prompt": "1"}, {"prompt": "2", name: 1}])


@pytest.mark.parametrize(
    ("function", "said"),
    [(lambda answer, **_: [], "missing .* 'answer'"), (lambda completions: [], "'prompts'")],
)
def test_a_function_that_cannot_take_the_rows_is_refused_before_any_round(function, said):
    with pytest.raises(InputError, match=f"<lambda> cannot be called .*{said}"):
        judged(function)
