"""A folder gives the rows that `datasets` would, and says which files it leaves out."""

import json
import zipfile

import datasets
import pytest

from longtune.data.readers.files import ReadContext
from longtune.data.sources import open_split
from longtune.errors import InputError

CARD = """---
configs:
- config_name: default
  data_files:
  - split: train_sft
    path: [z.jsonl, train_sft-*]
  - split: train_gen
    path: train_gen-*
- config_name: small
  data_dir: few
- config_name: hidden
  data_files: __kept/*.jsonl
---
"""
CARD_FILES = (
    "z.jsonl train_sft-0.jsonl train_gen-0.jsonl few/train.jsonl few/test.jsonl __kept/a.jsonl"
)


def fill(folder, names):
    """Each file has one row, whose text is the file's name."""
    for name in names.split():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        forms = {".jsonl": json.dumps({"text": name}), ".csv": f"text\n{name}"}
        forms[".json"] = forms[".jsonl"]
        path.write_text(forms.get(path.suffix, name))
    return folder


def read(folder, split="train", config=None, context=None):
    rows = open_split(folder, split, config, context)
    return rows and " ".join(fields["text"] for _, fields in rows)


def assert_read_as_by_datasets(folder, config=None):
    for split, rows in datasets.load_dataset(str(folder), config, streaming=True).items():
        assert read(folder, split, config) == " ".join(row["text"] for row in rows)


@pytest.mark.parametrize(
    "names",
    [
        "corpus.jsonl LICENSE.txt README.md NOTES.md",
        "mine.jsonl dataset_info.json config.json .old.jsonl __pycache__/a.jsonl .git/b.jsonl",
        "a.csv b.csv c.jsonl",
        "b.txt a/z.txt a-b.txt A.txt LICENSE.txt NOTES.md",
        "train-1.jsonl my_train.jsonl training.jsonl dev.jsonl test2.jsonl pretrain.jsonl",
        "train/test_1.jsonl train/a.jsonl test/train.jsonl train_more.jsonl",
        "data/train-00001-of-00002.jsonl data/train-00000-of-00002.jsonl train.jsonl "
        "data/train_gen-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl",
    ],
)
def test_files_and_splits_are_those_of_datasets(tmp_path, names):
    assert_read_as_by_datasets(fill(tmp_path, names))


@pytest.mark.parametrize("config", [None, "small", "hidden"])
def test_a_readme_names_the_files(tmp_path, config):
    (tmp_path / "README.md").write_text(CARD)
    assert_read_as_by_datasets(fill(tmp_path, CARD_FILES), config)


def test_a_readme_may_have_settings_for_the_loader(tmp_path):
    card = "---\nconfigs:\n- {config_name: a, data_files: a.json, field: data}\n---\n"
    (tmp_path / "README.md").write_text(card)
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "one"}, {"text": "two"}]}))
    assert read(tmp_path) == "one two"
    rows = open_split(tmp_path, "train")
    (tmp_path / "a.json").write_text("{}")
    with pytest.raises(InputError, match="no data set that `datasets` reads"):
        list(rows)


def test_a_name_that_is_no_text_can_be_shown(tmp_path):
    (fill(tmp_path, "a.jsonl") / "caf\udce9.pdf").touch()
    context = ReadContext()
    read(tmp_path, context=context)
    assert context.notes[0].endswith("caf?.pdf.")


@pytest.mark.parametrize(
    ("names", "split", "chosen"),
    [
        ("Train.jsonl Test.jsonl", "train", "Train.jsonl"),
        ("corpus.jsonl train.py", "train", "corpus.jsonl"),
        ("corpus.jsonl state.jsonl test.jsonl", "train", "corpus.jsonl state.jsonl"),
        ("state.json", "train", "state.json"),
        ("train/a.jsonl test.csv", "test", "test.csv"),
        ("train_sft-0.jsonl train_gen-0.jsonl", "train_sft", "train_sft-0.jsonl"),
        ("data/train_sft-00000-of-00001.txt", "train", "data/train_sft-00000-of-00001.txt"),
        ("data/books-00000-of-00001.txt", "train", "data/books-00000-of-00001.txt"),
    ],
)
def test_a_split_that_datasets_misses_is_found_by_its_word(tmp_path, names, split, chosen):
    context = ReadContext()
    assert read(fill(tmp_path / "set [1]", names), split, None, context) == chosen
    assert not context.differs_from_first_release


@pytest.mark.parametrize(
    ("names", "sample_by", "chosen", "left_out"),
    [
        ("a.jsonl LICENSE.txt requirements.txt", None, "a.jsonl", "LICENSE.txt, requirements.txt"),
        ("a.jsonl b.md c.md train.md", "document", "a.jsonl", "b.md, c.md, train.md"),
        ("a.md b/c.md README.md LICENSE.txt", None, "a.md b/c.md", "LICENSE.txt"),
        ("a.txt b.md c.md", None, "a.txt", "b.md, c.md"),
        ("a.txt b.md readme.md", "document", "a.txt b.md", "readme.md"),
        ("train.csv test.csv more.csv a.xlsx", None, "train.csv", "a.xlsx, more.csv"),
    ],
)
def test_files_that_are_left_out_are_named(tmp_path, names, sample_by, chosen, left_out):
    context = ReadContext(sample_by=sample_by)
    assert read(fill(tmp_path, names), context=context) == chosen
    assert f"Files of {tmp_path} that are not read: {left_out}." in context.notes[0].split("\n")


def test_documents_that_are_held_out_by_their_names_are_named(tmp_path):
    context = ReadContext()
    assert read(fill(tmp_path, "intro.md unit-test.md"), context=context) == "intro.md"
    assert context.notes == [f"Files of {tmp_path} that are for other splits: unit-test.md."]


@pytest.mark.parametrize(
    ("names", "differs"),
    [("a.jsonl LICENSE.txt", True), ("a/b.txt a-b.txt", True), ("a.txt b.txt NOTES.md", False)],
)
def test_other_rows_than_the_first_releases_are_known(tmp_path, names, differs):
    context = ReadContext()
    read(fill(tmp_path, names), context=context)
    assert context.differs_from_first_release == differs


def test_the_key_follows_the_note(tmp_path):
    before = open_split(fill(tmp_path, "a.jsonl"), "train").key()
    assert open_split(fill(tmp_path, "b.csv"), "train").key() != before


def test_an_empty_file_among_others_is_named(tmp_path):
    (fill(tmp_path, "a.md") / "b.md").touch()
    context = ReadContext()
    assert read(tmp_path, context=context) == "a.md"
    assert context.notes == [f"Files without a row: {tmp_path / 'b.md'}."]
    with pytest.raises(InputError, match=r"b\.md is empty"):
        read(tmp_path, context=ReadContext(without_gaps=True))


def test_a_zip_in_a_folder_is_of_its_files_kind(tmp_path):
    with zipfile.ZipFile(fill(tmp_path, "a.jsonl") / "b.zip", "w") as archive:
        archive.writestr("b.jsonl", '{"text": "packed"}')
    assert read(tmp_path) == "a.jsonl packed"


def card_of(*lines):
    return "\n".join(["---", *lines, "---", ""])


@pytest.mark.parametrize(
    ("card", "config", "message"),
    [
        (CARD, None, "splits train_sft, train_gen, and none named 'train'.*--dataset_train_split"),
        (CARD, "large", "configs default, small, hidden, and not 'large'"),
        (CARD.replace("default", "big"), None, "Choose one with --dataset_config"),
        ("", "large", "large is no subfolder"),
        (card_of("configs: [{config_name: a, data_files: gone.jsonl}]"), None, "gone.jsonl"),
        (card_of("configs: [{config_name: a, data_files: '*.csv'}]"), None, "no data file that"),
        (card_of("configs: [{config_name: a, data_files: 'memory://a'}]"), None, "no local file"),
        (card_of("configs: [{"), None, "no data set that `datasets` reads"),
        (
            card_of(
                "a0: &a0 [x, x]",
                *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40)),
                "configs: [{config_name: a, data_files: *a40}]",
            ),
            None,
            "once its aliases are expanded",
        ),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, card, config, message):
    (fill(tmp_path, CARD_FILES) / "README.md").write_text(card)
    with pytest.raises(InputError, match=message):
        read(tmp_path, config=config)
