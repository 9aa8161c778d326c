"""The engine's folders depend on each other only as the design page says."""

import re

import runs

SOURCES = runs.DOCS.parent / "src"
ORDER = re.findall(r"^\| `src/(\w+)`", (runs.DOCS / "design.md").read_text(), re.MULTILINE)


def includes():
    """Each source's path, with each path that it includes."""
    for source in SOURCES.glob("*/**/*.*"):
        for included in re.findall(r'^#include [<"](.*)[>"]', source.read_text(), re.MULTILINE):
            yield source.relative_to(SOURCES).as_posix(), included


def place(path):
    folder = path.partition("/")[0]
    return ORDER.index(folder) if folder in ORDER else -1


def test_the_design_page_has_every_folder():
    assert sorted(ORDER) == sorted(folder.name for folder in SOURCES.iterdir())


def test_a_folder_includes_only_those_above_it():
    assert [pair for pair in includes() if place(pair[1]) > place(pair[0])] == []


def test_pytorch_stays_in_its_back_ends():
    users = {source for source, included in includes() if re.match("ATen/|c10/|torch/", included)}
    assert {source.rpartition("/")[0] for source in users} == {"backend/torch", "backend/cuda"}
