"""Fixtures for the tests of `explain`."""

import pytest

import longtune
from longtune.hub import downloads


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(
        downloads.Hub, "download", lambda *_, **__: pytest.fail("It asked the hub.")
    )


@pytest.fixture
def write(tmp_path):
    def to_file(log, name="run.log"):
        (tmp_path / name).write_bytes(log if isinstance(log, bytes) else log.encode())
        return tmp_path / name

    return to_file


@pytest.fixture
def explain(write):
    return lambda log, **options: longtune.explain(log=write(log), **options)
