"""Reading data keeps to the memory budget, and what it learns reaches the saved model."""

import json
import os
import signal
import subprocess
import sys

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers

import longtune
import runs
import tiny
from longtune import front
from longtune.process import child
from real_tokenizers import WORDS, shipped, tokenizer_of

MIB = 1 << 20
CHAT = {"messages": tiny.conversation("the sky", "is blue")}
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=2, check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)"
)


def model_with(tokenizer, folder, **fields):
    tokenizer.save_pretrained(folder)
    return tiny.write_model(folder, vocab_size=len(tokenizer), **fields)


def stops_of(folder):
    return transformers.GenerationConfig.from_pretrained(folder).eos_token_id


def test_a_reader_that_outgrows_its_room_is_ended_with_its_place():
    def work(tell):
        yield "first"
        tell("a.jsonl, line 2")
        held = [b"x" * (200 * MIB)]
        signal.pause()
        yield held

    items = child.run_in_child(work, 100 * MIB)
    with pytest.raises(longtune.DoesNotFitError, match=r"100 MiB.*a\.jsonl, line 2.*--host_memory"):
        list(items)


def test_a_reader_that_dies_is_no_end_of_the_data():
    def work(tell):
        tell("a.jsonl, line 1")
        yield "first"
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(longtune.MachineError, match=r"died .*a\.jsonl, line 1"):
        list(child.run_in_child(work, 100 * MIB))


def test_a_template_that_fills_the_memory_meets_the_budget(model, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for _ in range(9999) %}{{ messages[0].role * 10 ** 7 }}{% endfor %}"
    )
    data = tiny.write_rows(tmp_path / "a.jsonl", [CHAT])
    options = {"chat_template_path": tmp_path / "t.jinja", "host_memory": "1MiB"}
    with pytest.raises(longtune.DoesNotFitError, match=r"Reading the data.*line 1"):
        longtune.sft(model_name_or_path=model, dataset_name=data, preview=True, **options)


def test_the_users_own_rows_are_read_in_the_users_process(train):
    readers = []

    def rows():
        readers.append(os.getpid())
        yield {"text": "abc"}

    train(dataset=rows(), max_steps=1)
    assert readers == [os.getpid()]


def test_a_plan_is_the_same_with_and_without_cached_tokens(model, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "abc " * 100_000}])
    words = runs.words(model_name_or_path=model, dataset_name=data, max_length=64, json=True)
    first, second = (
        json.loads(
            subprocess.check_output([sys.executable, "-m", "longtune", "plan", "sft", *words])
        )
        for _ in range(2)
    )
    assert first["host"]["reserve_bytes"] == second["host"]["reserve_bytes"] == 256 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["text", "messages"])
def test_a_row_of_50_mb_is_read_within_a_gib(shape, tmp_path):
    model = model_with(tokenizer_of("bytes", shipped("qwen2_5")), tmp_path / "model")
    text = (unit := " ".join(WORDS) + "\n") * (50_000_000 // len(unit.encode()))
    row = {"text": text} if shape == "text" else {"messages": tiny.conversation("a", text)}
    words = runs.words(
        model_name_or_path=model,
        dataset_name=tiny.write_rows(tmp_path / "a.jsonl", [row]),
        assistant_only_loss=shape == "messages",
        max_length=300,
        max_steps=1,
        host_memory="1GiB",
        output_dir=tmp_path / "out",
    )
    command = [sys.executable, "-S", "-c", PEAK, sys.executable, "-m", "longtune", "sft", *words]
    assert int(subprocess.check_output(command)) < 1024 * MIB


def test_a_preview_shortens_long_stretches_and_keeps_the_spaces(tmp_path, capfd):
    model = model_with(tokenizer_of("one-word"), tmp_path)
    row = {"prompt": "the " * 700 + "sky", "completion": " is blue"}
    longtune.sft(model_name_or_path=model, dataset=[row], preview=True)
    shown = capfd.readouterr().out
    assert "the ... (102 more tokens) ...  the" in shown
    assert shown.endswith("the sky⟦ is blue</s>⟧\n")


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_saved_model_stops_at_the_end_of_turn_that_it_was_taught(train, tmp_path, use_peft):
    tokenizer = tokenizer_of("bytes", shipped("qwen2_5"))
    model = model_with(tokenizer, tmp_path / "base", eos_token_id=tokenizer.eos_token_id)
    expected = tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    data = tiny.write_rows(tmp_path / "a.jsonl", [CHAT])
    options = {"model_name_or_path": model, "max_steps": 1, "use_peft": use_peft}
    for _ in ("read", "cached"):
        assert stops_of(train(dataset_name=data, **options).folder) == expected
    assert stops_of(train(dataset=[{"text": "the sky"}], **options).folder) == expected[0]


def test_an_adapters_folder_gives_the_tokens_that_it_was_trained_on(train, tmp_path):
    """Transformers takes another class for this tokenizer where it sees no Mistral config."""
    model = tiny.write_model(tmp_path / "base", "mistral")
    words = ["<unk>", "</s>", "<s>", "▁", "x", "▁x"]
    core = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, [("▁", "x")]))
    core.normalizer = normalizers.Prepend("▁")
    core.add_special_tokens(words[:3])
    core.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"})
    )
    rows = [{"text": "<s>x</s>x"}]
    adapter = train(model_name_or_path=model, dataset=rows, use_peft=True, max_steps=1).folder
    first, second = (
        longtune.sft(dataset=rows, preview=True, **source)
        for source in ({"model_name_or_path": model}, {"adapter": adapter})
    )
    assert first == second


def test_a_templates_date_is_new_each_day_but_stays_within_a_run(train, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%d') }}{{ messages[0].content }}")
    data = tiny.write_rows(tmp_path / "a.jsonl", [CHAT])
    job = {"dataset_name": data, "chat_template_path": tmp_path / "t.jinja", "max_steps": 2}
    job |= {"save_strategy": "steps", "resume_from_checkpoint": "auto"}
    monkeypatch.setattr(front, "today", lambda: "2001-02-03")
    unbroken, stopped = train(**job), train(**job, stop_after_n_steps=1)
    monkeypatch.setattr(front, "today", lambda: "2001-02-04")
    assert train(**job).logged("loss") != unbroken.logged("loss")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another host"))
    assert train(**job, output_dir=stopped.folder).logged("loss") == unbroken.logged("loss")


def test_dataset_columns_serve_every_command(model, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"q": "ab", "a": "cd", "id": 1}] * 2)
    job = {"model_name_or_path": model, "dataset_name": data, "threads": 1}
    path = tmp_path / "answers.jsonl"
    longtune.generate(**job, dataset_columns="prompt=q", output_file=path, max_new_tokens=2)
    assert list(runs.read_rows(path)[0]) == ["q", "a", "id", "completion"]
    by_column = longtune.encode(**job, dataset_columns="text=a")
    assert (by_column == longtune.encode(["cd"] * 2, model_name_or_path=model, threads=1)).all()
    play = {"iterations": 1, "max_new_tokens": 2, "max_steps": 1, "output_dir": tmp_path / "spin"}
    longtune.spin(**job, **play, dataset_columns="prompt=q,completion=a")
    pair = runs.read_rows(tmp_path / "spin" / "iteration-0" / "data" / "train.jsonl")[0]
    assert (pair["prompt"], pair["real"]) == ("ab", "cd")


@pytest.mark.parametrize("options", [{"command": "sft"}, {"command": "spin", "iterations": 1}])
def test_data_of_which_every_row_is_dropped_is_refused_for_that(model, out, options):
    rows = [CHAT | {"label": False}]
    with pytest.raises(longtune.InputError, match=r"no rows\. .*'label' says not to train"):
        runs.train(model_name_or_path=model, dataset=rows, output_dir=out, **options)
