"""Files as people save them give the same rows, and bad ones are named."""

import bz2
import gzip
import json
import lzma
import sys
import tracemalloc
import zipfile
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pytest

from longtune.errors import InputError
from longtune.rows import open_split

ROWS = [{"prompt": 'Café, "你好"\nagain', "completion": "NA"}, {"prompt": "a", "completion": "007"}]
LINES = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
TABLE = 'prompt,completion\n"Café, ""你好""\nagain",NA\n\na,007\n'


def read(source: Any, split: str = "train", config: str | None = None) -> list[Any] | None:
    rows = open_split(str(source) if isinstance(source, Path) else source, split, config)
    return None if rows is None else [fields for _, fields in rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.jsonl", LINES, ROWS),
        ("lines.json", LINES, ROWS),
        ("a.json", json.dumps(ROWS, indent=2), ROWS),
        ("list.jsonl", json.dumps(ROWS), ROWS),
        ("one.json", json.dumps(ROWS[0], indent=2), ROWS[:1]),
        ("a.csv", TABLE, ROWS),
        ("semicolons.CSV", "prompt;completion\na;007", ROWS[1:]),
        ("titled.csv", "Answers, May;\n\nprompt;completion\na;007", ROWS[1:]),
        ("pretty.json", "".join(json.dumps(row, indent=1) for row in ROWS), ROWS),
        ("a.tsv", "prompt\tcompletion\na\t007", ROWS[1:]),
        ("a.txt", "Café\n\n two\u2028words\n", [{"text": "Café"}, {"text": " two\u2028words"}]),
    ],
)
def test_saved_forms_give_the_same_rows(
    tmp_path: Path, name: str, text: str, rows: list[Any], encoding: str, newline: str
) -> None:
    (tmp_path / name).write_text("\n" + text, encoding=encoding, newline=newline)
    assert read(tmp_path / name) == rows
    assert read(tmp_path / name, "test") is None


def test_a_long_csv_cell_is_read(tmp_path: Path) -> None:
    (tmp_path / "a.csv").write_text("text\n" + "x" * 200_000)
    assert read(tmp_path / "a.csv") == [{"text": "x" * 200_000}]


@pytest.mark.parametrize(
    ("name", "text", "lines"), [("a.jsonl", LINES, (1, 3)), ("a.csv", TABLE, (2, 5))]
)
def test_rows_know_their_line(tmp_path: Path, name: str, text: str, lines: tuple[int]) -> None:
    (tmp_path / name).write_text(text, encoding="utf-8")
    places = [place for place, _ in open_split(str(tmp_path / name), "train") or []]
    assert places == [f"{tmp_path / name}, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n \n", "is empty"),
        ("a.json", b"[]", "is empty"),
        ("a.csv", b"text\n", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "line 3: bad JSON"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: bad JSON"),
        ("deep.json", b"[" * 100_000, "unreadable JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: not UTF-8"),
        ("a.txt", "ab".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.jsonl", b'{"text": "a"}\n"b"', "line 2: the row is 'b'"),
        ("a.json", b'[{"text": "a"}, 3]', "row 2 at line 1: the row is 3"),
        ("a.csv", b"text\none, two\n", "line 2: bad CSV .2 cells"),
        ("a.csv", b'text\n"open\nmore\n', "line 2: bad CSV"),
        ("a.csv", b"text,text\na,b\n", "occurs twice"),
        ("a.parquet", b"not parquet", "bad Parquet"),
        ("a.json", b'[{"text": "a"}] 3', "Text after the list"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "cannot be read"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("a.xlsx", b"PK", "unknown kind of file"),
    ],
)
def test_bad_files_are_named(tmp_path: Path, name: str, content: bytes, message: str) -> None:
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_arrow_sources_lose_the_nulls_that_arrow_added(tmp_path: Path) -> None:
    rows = [{"calls": [{"arguments": {"a": 1}}]}, {"calls": [{"arguments": {"b": 2}}]}]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(test=table).save_to_disk(tmp_path / "saved")
    assert read(table) == read(tmp_path / "a.parquet") == read(tmp_path / "saved", "test") == rows
    assert read(datasets.DatasetDict(test=table)) is None


def test_a_list_is_the_train_split_and_keeps_its_nulls() -> None:
    rows = [{"arguments": {"a": None}}]
    assert (read(rows), read(rows, "test")) == (rows, None)


def test_a_folder_is_split_by_file_names(tmp_path: Path) -> None:
    for name in ("latest.txt", "a.txt", "dev/x.txt", ".cache/b.txt", "README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == [{"text": "a.txt"}, {"text": "latest.txt"}]
    assert read(tmp_path, "validation") == read(tmp_path, config="dev") == [{"text": "dev/x.txt"}]
    assert read(tmp_path, "test") is None
    (tmp_path / "train-001.txt").write_text("only")
    assert read(tmp_path) == [{"text": "only"}]


@pytest.mark.parametrize("name", ["chat.jsonl", "x/y.json.gz", "./chat", "a/b/c", "here/x", ""])
def test_a_missing_path_is_not_sent_to_the_hub(
    name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="no file or folder"):
        open_split(name, "train")


def test_a_hub_name_goes_through_datasets(monkeypatch: pytest.MonkeyPatch) -> None:
    def load_dataset(name: str, config: str, split: str | None = None) -> Any:
        assert (name, config) == ("someone/data-v1.5", "small")
        return ROWS[:1] if split == "train[:1]" else {"train": ROWS}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for split, rows in (("train", ROWS), ("train[:1]", ROWS[:1]), ("test", None)):
        assert read("someone/data-v1.5", split, "small") == rows
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        read("someone/data-v1.5")


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst", "zip"])
def test_compressed_files_are_read(tmp_path, ending):
    path, text = tmp_path / f"a.csv.{ending}", TABLE.encode("utf-16")
    if ending == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.csv", text)
    elif ending == "zst":
        path.write_bytes(pyarrow.compress(text, "zstd", asbytes=True))
    else:
        path.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[ending].compress(text))
    assert read(path) == read(tmp_path) == ROWS


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_list_is_streamed(tmp_path, indent):
    rows = [{"text": "\N{SNOWMAN} " * (number % 900), "n": number} for number in range(3000)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    tracemalloc.start()
    pairs = zip(open_split(str(tmp_path / "a.json"), "train"), rows, strict=True)
    assert all(found == row for (_, found), row in pairs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "a.json").stat().st_size / 4


def test_a_zip_is_of_its_one_files_kind(tmp_path: Path) -> None:
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.mkdir("folder")
        archive.writestr("folder/a.jsonl", LINES)
    assert read(tmp_path / "data.zip") == ROWS


def test_no_file_is_both_trained_and_evaluated_on(tmp_path: Path) -> None:
    (tmp_path / "train_eval.txt").write_text("both")
    with pytest.raises(InputError, match="named for train and test"):
        read(tmp_path)
