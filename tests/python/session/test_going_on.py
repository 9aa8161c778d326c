"""A run goes on only with what it began with, on any day, and its answers outlive their file."""

import itertools
import os
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import pytest
import safetensors.torch
import torch

import longtune
import ranks
import runs
import tiny
from longtune import front
from longtune.front import Front

PROMPTS = [{"prompt": tiny.conversation(f"Count to {n}.")} for n in range(6)]
EXAMPLES = [row | {"completion": "Done."} for row in PROMPTS]
PAIRS = [row | {"chosen": "Yes.", "rejected": "No."} for row in PROMPTS]
SELF_PLAY = {"dataset": EXAMPLES, "max_new_tokens": 3, "max_steps": 1, "iterations": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answers" / "all.jsonl"


@pytest.fixture
def generate(own_model, path):
    def run(**options):
        defaults = {"dataset": PROMPTS, "max_new_tokens": 4, "batch_size": 1, "threads": 1}
        places = {"model_name_or_path": own_model, "output_file": path}
        longtune.generate(**defaults | places | options)
        return path.read_bytes()

    return run


def keep_lines(path, count):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:count]))


def change_one_value(folder):
    """The last of the largest tensor, which is far from its first bytes."""
    [file] = folder.glob("*model.safetensors")
    weights = {name: w.clone() for name, w in runs.read_weights(folder).items()}
    max(weights.values(), key=lambda w: w.numel()).view(-1)[-1] += 1
    file.unlink()
    safetensors.torch.save_file(weights, file)


def set_in(path, **fields):
    with tiny.editing(path) as contents:
        contents.update(fields)


def swap_two_letters(folder):
    with tiny.editing(folder / "tokenizer.json") as tokenizer:
        ids = tokenizer["model"]["vocab"]
        ids["Q"], ids["Z"] = ids["Z"], ids["Q"]


# Each takes the folder that holds the model, the adapter and the template file.
CHANGES = [
    ("model weights", lambda at: change_one_value(at / "model")),
    ("adapter", lambda at: change_one_value(at / "adapter")),
    ("adapter", lambda at: set_in(at / "adapter/adapter_config.json", lora_alpha=9)),
    ("model config", lambda at: set_in(at / "model/config.json", rms_norm_eps=0.1)),
    ("generation config", lambda at: set_in(at / "model/generation_config.json", eos_token_id=7)),
    ("tokenizer", lambda at: swap_two_letters(at / "model")),
    ("chat template", lambda at: (at / "own.jinja").write_text("!" + tiny.CHAT_TEMPLATE)),
]


@pytest.mark.parametrize(("named", "change"), CHANGES, ids=[named for named, _ in CHANGES])
def test_answers_of_other_files_are_not_gone_on_with(
    generate, path, own_adapter, tmp_path, named, change
):
    (tmp_path / "own.jinja").write_text(tiny.CHAT_TEMPLATE)
    options = {"adapter": own_adapter, "chat_template_path": tmp_path / "own.jinja"}
    generate(**options)
    change(tmp_path)
    for lines in (len(PROMPTS), 2):
        keep_lines(path, lines)
        with pytest.raises(longtune.InputError, match=rf"change of {named}\. .*--overwrite_output"):
            generate(**options)
        assert len(runs.read_rows(path)) == lines
    assert generate(overwrite_output_file=True, **options) == generate(**options)


def test_the_same_model_may_have_moved_and_the_data_may_have_grown(generate, path, own_model):
    whole = generate()
    generate(dataset=PROMPTS[:2], overwrite_output_file=True)
    assert generate(model_name_or_path=own_model.rename(own_model.with_name("moved"))) == whole


@pytest.mark.slow
def test_one_rank_and_two_know_a_model_by_the_same_fingerprint(generate, path, own_model, tmp_path):
    generate()
    keep_lines(path, 2)
    job = {"model_name_or_path": own_model, "dataset": PROMPTS, "max_new_tokens": 4}
    ranks.run_all(2, tmp_path, [job | {"command": "generate", "output_file": path}])
    assert len(runs.read_rows(path)) == len(PROMPTS)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("sft", {"dataset": EXAMPLES, "save_strategy": "steps"}),
        ("sft", {"dataset": EXAMPLES, "save_strategy": "steps", "use_peft": True}),
        ("spin", SELF_PLAY),
    ],
    ids=["full", "lora", "self-play"],
)
def test_one_other_value_in_the_weights_stops_a_resume(own_model, out, command, options):
    job = {"model_name_or_path": own_model, "output_dir": out, "max_steps": 1, **options}
    runs.train(command, **job)
    change_one_value(own_model)
    with pytest.raises(longtune.InputError, match="change of model weights"):
        runs.train(command, resume_from_checkpoint=True, **job)


def test_self_play_mixes_no_answers_of_an_iteration_that_was_replaced(model, out):
    job = SELF_PLAY | {"model_name_or_path": model, "output_dir": out, "iterations": 2}
    runs.train("spin", **job)
    shutil.rmtree(out / "iteration-1" / "model")
    change_one_value(out / "iteration-0" / "model")
    with pytest.raises(longtune.InputError, match=r"iteration-1.*change of model weights"):
        runs.train("spin", resume_from_checkpoint=True, **job)


@pytest.fixture
def stopped_in_the_reference_pass(own_model, own_adapter, out, stop_after):
    """Returns what goes on with it."""

    def go_on():
        job = {"model_name_or_path": own_model, "adapter": own_adapter, "output_dir": out}
        return runs.train(
            "dpo",
            dataset=PAIRS * 3,
            batch_size=1,
            max_steps=1,
            resume_from_checkpoint="auto",
            **job,
        )

    stop_after(30)
    with pytest.raises(longtune.StoppedError, match="before the first step saved"):
        go_on()
    stop_after(None)
    return go_on


@pytest.mark.parametrize("changed", ["model", "adapter", None])
def test_one_other_value_has_the_reference_score_afresh(
    stopped_in_the_reference_pass, tmp_path, changed, capfd
):
    if changed:
        change_one_value(tmp_path / changed)
    stopped_in_the_reference_pass()
    assert ("had scored" in capfd.readouterr().out) == (changed is None)


@pytest.fixture
def dates(monkeypatch):
    """Each run starts a day later. Collects the template date with which any data is read."""
    days, seen, read_rows = itertools.count(1), [], Front.read_rows
    monkeypatch.setattr(front, "today", lambda: f"2030-01-{next(days):02}")

    def read(self, *arguments):
        seen.append(self.template_date())
        assert self._settings.template_date == seen[-1]
        return read_rows(self, *arguments)

    monkeypatch.setattr(Front, "read_rows", read)
    return seen


def test_training_keeps_the_date_of_its_first_start(dates, train, out):
    for steps in (1, 2, 3):
        train(output_dir=out, max_steps=steps, save_strategy="steps", resume_from_checkpoint="auto")
    train(output_dir=out, overwrite_output_dir=True)
    assert dates == ["2030-01-01"] * 3 + ["2030-01-04"]


def test_so_does_the_reference_pass(dates, stopped_in_the_reference_pass, out):
    stopped_in_the_reference_pass()
    assert dates == ["2030-01-01"] * 2
    assert not list(out.glob(".*"))


def test_so_does_self_play(dates, model, out):
    job = SELF_PLAY | {"model_name_or_path": model, "output_dir": out}
    for iterations in (1, 2):
        runs.train("spin", **job | {"iterations": iterations}, resume_from_checkpoint="auto")
    assert set(dates) == {"2030-01-01"}


def test_so_do_answers_while_there_are_any(dates, generate, path):
    generate()
    keep_lines(path, 2)
    generate()
    generate(overwrite_output_file=True)
    path.unlink()
    generate()
    assert dates == ["2030-01-01", "2030-01-01", "2030-01-03", "2030-01-04"]


@pytest.fixture
def before_answer(monkeypatch):
    """Has something happen once, before the answer of that number is written."""
    take_answer = Front.take_answer

    def arrange(number, mishap):
        count = itertools.count()

        def take(*arguments):
            if next(count) == number:
                mishap()
            take_answer(*arguments)

        monkeypatch.setattr(Front, "take_answer", take)

    return arrange


MISHAPS = {
    "removed": Path.unlink,
    "moved": lambda path: path.rename(path.with_name("moved")),
    "folder removed": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_a_file_that_has_gone_is_written_again(generate, path, before_answer, mishap, capfd):
    whole = generate()
    keep_lines(path, 1)
    before_answer(2, lambda: mishap(path))
    assert generate() == whole
    assert capfd.readouterr().err.count("has been written again") == 1
    with pytest.raises(longtune.InputError, match="--seed"):
        generate(seed=1)


def test_so_it_is_when_the_run_is_stopped(generate, path, monkeypatch):
    def is_asked_to_stop(_):
        if has_answers := path.stat().st_size > 0:
            path.unlink()
        return has_answers

    monkeypatch.setattr(Front, "stop_requested", is_asked_to_stop)
    with pytest.raises(longtune.StoppedError) as stop:
        generate()
    assert f"with {len(runs.read_rows(path))} of 6" in str(stop.value)


def test_a_file_that_was_moved_before_it_was_overwritten_stays_whole(generate, path, before_answer):
    old = generate()
    before_answer(0, lambda: MISHAPS["moved"](path))
    assert generate(overwrite_output_file=True, dataset=PROMPTS[1:]).count(b"\n") == 5
    assert path.with_name("moved").read_bytes() == old


@pytest.mark.parametrize("replaced", ["file", "folder"])
def test_what_takes_its_place_stays_and_the_answers_are_put_aside(
    generate, path, before_answer, replaced, tmp_path, monkeypatch
):
    whole = generate()
    path.unlink()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    other = path if replaced == "file" else path.parent

    def replace():
        path.unlink() if replaced == "file" else shutil.rmtree(other)
        other.write_text("notes\n")

    before_answer(3, replace)
    with pytest.raises(longtune.MachineError, match="replaced") as failure:
        generate()
    [kept] = other.parent.glob("all-kept-*.jsonl")
    assert str(kept) in str(failure.value)
    assert other.read_text() == "notes\n"
    assert kept.read_bytes().splitlines() == whole.splitlines()[:3]


def test_a_file_that_was_cut_meanwhile_fails_and_can_be_gone_on_with(generate, path, before_answer):
    whole = generate()
    before_answer(3, lambda: keep_lines(path, 1))
    with pytest.raises(longtune.MachineError, match="Another program has changed"):
        generate(overwrite_output_file=True)
    assert generate() == whole


def test_rows_wait_for_their_answers_on_the_disk(generate, path):
    count, size = 100, 200_000
    generate()  # What it imports is not to be counted.
    rows = ({"input_ids": [1], "notes": f"{n}".ljust(size)} for n in range(count))
    tracemalloc.start()
    try:
        longtune.generate(
            model_name_or_path=path.parents[1] / "model",
            dataset=rows,
            output_file=path,
            overwrite_output_file=True,
            max_new_tokens=1,
            threads=1,
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count * size / 4
    assert [int(row["notes"]) for row in runs.read_rows(path)] == list(range(count))


@pytest.mark.slow
def test_pickles_are_converted_again_when_only_their_contents_change(generate, own_model):
    weights = {name: w.clone() for name, w in runs.read_weights(own_model).items()}
    (own_model / "model.safetensors").unlink()
    file = own_model / "pytorch_model.bin"
    torch.save(weights, file)
    before = file.stat()
    generate()
    weights["lm_head.weight"][-1] += 1
    torch.save(weights, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(longtune.InputError, match="change of model weights"):
        generate()
