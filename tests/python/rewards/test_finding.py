"""The functions that --reward_funcs names: the user's own, and those that TRL knows by name."""

import importlib.util
import sys

import pytest
import trl.rewards

import tiny
from judged import judged
from longtune import InputError
from longtune.rewards import math_grader
from longtune.rewards.finding import named_functions

SCORE = "def score(**_):\n    return [7] * 4\n"
needs_math_verify = pytest.mark.skipif(
    importlib.util.find_spec("math_verify") is None, reason="math-verify is not installed"
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files in the working folder, and afterwards forgets the modules that they are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])

    def write_file(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    yield write_file
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_a_module_and_its_neighbours_are_found_in_the_working_folder(write):
    write("own_neighbour.py", SCORE)
    write("own_package/rewards.py", "from own_neighbour import score")
    assert judged("own_package.rewards.score").rewards == {"score": [7] * 4}


@pytest.mark.parametrize("file", ["colorsys.py", "json.py", "json/rewards.py", "json/__init__.py"])
def test_a_module_may_have_a_librarys_name_and_does_not_replace_it(write, file):
    write(file, f"import colorsys, json\ncolorsys.rgb_to_hsv, json.loads\n{SCORE}")
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    assert judged(f"{module}.score").rewards == {"score": [7] * 4}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("score", "Write MODULE.FUNCTION.*think_format_reward"),
        ("own_good.py:score", "Write MODULE.FUNCTION"),
        (".own_good.score", "Write MODULE.FUNCTION"),
        ("own_absent.score", "no module 'own_absent' in the working folder"),
        ("own_good.other", r"own_good.py has no function 'other'"),
        ("own_good.number", "is not a function"),
        ("own_needy.score", r"No module named 'own_absent' \(.*own_needy.py, line 2,"),
        ("own_typo.score", r"SyntaxError.*own_typo.py, line 1"),
        ("own_script.score", r"SystemExit: 2 \(.*own_script.py, line 1,"),
    ],
)
def test_a_function_that_cannot_be_had_is_one_message(write, name, said):
    write("own_good.py", f"number = 1\n{SCORE}")
    write("own_needy.py", "\nimport own_absent")
    write("own_typo.py", "def score(")
    write("own_script.py", "raise SystemExit(2)")
    with pytest.raises(InputError, match=said):
        named_functions([name])


def as_answers(texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


@pytest.mark.parametrize("prompt", ["Text", tiny.conversation("Chat")])
def test_the_format_and_length_rewards_are_trls(prompt):
    texts = ["<think>\na</think>b", "<think></think>", " <think></think>", "<think>a", "</think>"]
    texts += ["<think></think>\n<think>", *("a" * count for count in (1024, 1025, 1280, 1281))]
    names = "think_format_reward", "get_soft_overlong_punishment"
    overlong = trl.rewards.get_soft_overlong_punishment(1280, 256)
    assert judged(*names, rows=[{"prompt": prompt}], texts=texts).rewards == {
        "think_format_reward": trl.rewards.think_format_reward(as_answers(texts)),
        overlong.__name__: overlong(completion_ids=texts),
    }


def test_the_accuracy_rewards_say_which_package_they_need(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install math-verify"):
        named_functions(["accuracy_reward"])


@needs_math_verify
@pytest.mark.slow
@pytest.mark.parametrize("name", ["accuracy_reward", "reasoning_accuracy_reward"])
def test_the_accuracy_rewards_are_trls(name):
    texts = [r"</think>\boxed{0.5}", r"\boxed{\frac{1}{2}}", r"$1/2$</think>\boxed{3}", "é\n"]
    solutions = [r"\frac{1}{2}", r"$\frac{1}{2}$", "3", "none"]
    rows = [{"prompt": tiny.conversation("?"), "solution": each} for each in solutions]
    extras = {}
    theirs = getattr(trl.rewards, name)(
        as_answers(texts * 4),
        [each for each in solutions for _ in texts],
        log_extra=extras.setdefault,
    )
    ours = judged(name, rows=rows, texts=texts * 4)
    assert set(theirs) == {0, 1, None}
    assert (ours.rewards[name], ours.extras) == (theirs, extras)


def test_an_answer_that_takes_too_long_to_grade_gets_nothing_and_the_next_is_graded(
    tmp_path, monkeypatch
):
    (tmp_path / "latex2sympy2_extended.py").write_text("NormalizationConfig = dict")
    (tmp_path / "math_verify.py").write_text(
        "import signal\n"
        "LatexExtractionConfig = dict\n"
        "def parse(text, *_, **__):\n"
        "    print('Noise')\n"
        "    if text == 'tower':\n"
        "        assert signal.setitimer(signal.ITIMER_PROF, 0.01)[0] > 0\n"
        "        9 ** 9 ** 9 ** 9\n"
        "    return [text]\n"
        "def verify(one, other, **_):\n"
        "    return one == other\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    grader = math_grader.Grader()
    assert [grader.grade(4, text).reward for text in ("4", "tower", "4", "5")] == [1, 0, 1, 0]
    grader.close()
