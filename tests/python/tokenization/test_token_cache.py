"""Other tools' row shapes, the token cache and the preview."""

import json
import os
import shutil
from pathlib import Path

import pytest

import longtune
import ranks
import runs
import tiny
from longtune import _engine
from longtune.front import Front

QUESTION, ANSWER = tiny.conversation("Add.\n1 2", "3")
ALPACA = {"instruction": "Add.", "input": "1 2", "output": "3"}
TURNS = tiny.conversation("Hi", "Yes?", "Bye", "Bye")
SHAREGPT = [{"from": ("human", "gpt")[n % 2], "value": m["content"]} for n, m in enumerate(TURNS)]


@pytest.fixture
def tokens(model):
    def preview(*rows, **options):
        data = {"dataset": list(rows)} if rows else {}
        return longtune.sft(**{"model_name_or_path": model, "preview": True} | data | options)[
            "samples"
        ]

    return preview


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "longtune" / "tokens"


@pytest.mark.parametrize(
    ("row", "same", "options"),
    [
        (ALPACA, {"prompt": [QUESTION], "completion": [ANSWER]}, {}),
        ({key.upper(): text for key, text in ALPACA.items()} | {"id": 7}, ALPACA, {}),
        (ALPACA | {"text": "Own."}, {"text": "Own."}, {}),
        ({"conversations": SHAREGPT}, {"messages": TURNS}, {"assistant_only_loss": True}),
        (
            {"messages": [{"Role": m["from"], "content": m["value"]} for m in SHAREGPT]},
            {"messages": TURNS},
            {},
        ),
        ({"messages": json.dumps(TURNS)}, {"messages": TURNS}, {}),
    ],
)
def test_other_shapes_give_the_same_tokens(tokens, row, same, options):
    assert tokens(row) == tokens(same, **options)


def test_alpaca_rows_without_a_template_have_the_plain_format(tokens, own_model):
    (own_model / "chat_template.jinja").unlink()
    prompt = "### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n"
    assert tokens(ALPACA, model_name_or_path=own_model) == tokens(
        {"prompt": prompt, "completion": "3"}
    )


def test_the_preview_marks_what_is_trained_and_trains_nothing(command, job, out, tmp_path):
    data = tiny.write_rows(tmp_path / "chat.jsonl", [{"conversations": SHAREGPT}])
    outcome = command("sft", *job, f"--dataset_name={data}", "--preview", "--devices=8")
    assert "[user]Hi</s>[assistant]⟦Yes?</s>⟧[user]Bye</s>[assistant]⟦Bye</s>⟧" in outcome.out
    assert outcome.code == 0
    assert not out.exists()


def test_tokens_are_cached_by_content_and_tokenizer(
    tokens, cache, own_model, tmp_path, monkeypatch
):
    reads = []
    read_rows = Front.read_rows
    monkeypatch.setattr(Front, "read_rows", lambda *given: reads.append(1) or read_rows(*given))
    data = tmp_path / "a.csv"
    data.write_text("A title\ntext\nOne text\n")

    def is_read(**options):
        before = len(reads)
        tokens(**{"dataset_name": data} | options)
        return len(reads) > before

    first = tokens(dataset_name=data)
    assert not is_read()
    assert not is_read(dataset_name=shutil.copy(data, tmp_path / "b.csv"), max_length=4)
    assert not is_read(model_name_or_path=own_model)
    (own_model / "chat_template.jinja").write_text("other")
    assert is_read(model_name_or_path=own_model)
    assert is_read(append_eos=False)

    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:50] + b"\1" + path.read_bytes()[51:])
    assert is_read()
    assert tokens(dataset_name=data) == first
    stamp = data.stat().st_mtime_ns
    data.write_text("A title\ntext\nTwo text\n")
    os.utime(data, ns=(stamp, stamp))
    assert tokens(dataset_name=data) != first


def test_released_options_keep_their_places_in_the_key():
    released = (
        "dataset_text_field completion_only_loss assistant_only_loss append_eos eos_token "
        "objective text_template trust_remote_code dataset_columns sample_by "
        "additional_special_tokens "
    )
    assert " ".join(_engine.options_that_change_tokens()).startswith(released)


def test_template_variables_change_the_tokens_despite_the_cache(tokens, own_model, tmp_path):
    (own_model / "chat_template.jinja").write_text("{{ greeting }}" + tiny.CHAT_TEMPLATE)
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": TURNS}])
    [plain], [greeted] = (
        tokens(dataset_name=data, model_name_or_path=own_model, chat_template_kwargs=variables)
        for variables in (None, {"greeting": "Hi"})
    )
    assert greeted["input_ids"][2:] == plain["input_ids"]


def test_cached_rows_keep_their_notes_and_their_lines(tokens, own_model, cache, tmp_path, capfd):
    data = tmp_path / "a.csv"
    data.write_text("A title\ntext\n123\nabc\n")
    for _ in range(2):
        tokens(dataset_name=data)
        assert "taken for a title: 1" in capfd.readouterr().out
    ids = tiny.write_rows(tmp_path / "ids.jsonl", [tiny.row([1, 2]), tiny.row([1, 100])])
    tokens(dataset_name=ids)
    with tiny.editing(own_model / "config.json") as config:
        config["vocab_size"] = 50
    with pytest.raises(longtune.InputError, match=r"ids.jsonl, line 2: the token id 100"):
        tokens(dataset_name=ids, model_name_or_path=own_model)


def test_data_that_changes_while_it_is_read_is_not_cached(tokens, cache, tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "one"}])
    read_rows = Front.read_rows
    monkeypatch.setattr(
        Front,
        "read_rows",
        lambda *given: tiny.write_rows(data, [{"text": "two"}]) and read_rows(*given),
    )
    with pytest.raises(longtune.InputError, match="changed while it was read"):
        tokens(dataset_name=data)
    assert not list(cache.iterdir())


def test_a_named_column_wins_and_a_data_row_is_no_header(tokens, tmp_path):
    assert tokens(
        {"body": "a", "prompt": "b", "completion": "c"}, dataset_text_field="body"
    ) == tokens({"text": "a"})
    (tmp_path / "a.csv").write_text("question,type\nq1,text\nq2,chat\n")
    with pytest.raises(longtune.InputError, match=r"line 2.*'question', 'type'"):
        tokens(dataset_name=tmp_path / "a.csv")


def test_a_cache_that_cannot_be_written_only_costs_time(tokens, tmp_path, monkeypatch, capfd):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "abc"}])
    monkeypatch.setenv("XDG_CACHE_HOME", str(data))
    assert tokens(dataset_name=data) == tokens({"text": "abc"})
    assert "not cached" in capfd.readouterr().err


def test_ranks_share_cached_tokens_and_get_any_others(train, model, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.rows())
    job = runs.DEFAULTS | {"model_name_or_path": model, "batch_size": 5, "max_steps": 1}
    sources = {"file": {"dataset_name": data}, "memory": {"dataset": tiny.rows()}}
    ranks.run_all(
        2,
        tmp_path,
        [job | rows | {"output_dir": tmp_path / name} for name, rows in sources.items()],
    )
    expected = train(batch_size=5, max_steps=1).logged("loss")
    for name in sources:
        assert runs.logged(Path(tmp_path, name), "loss") == pytest.approx(expected, abs=1e-5)
