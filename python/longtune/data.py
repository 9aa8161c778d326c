"""Chooses the rows that a command's options name."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from longtune.errors import InputError
from longtune.rows import Row, open_split

Options = Mapping[str, Any]


def training_rows(options: Options) -> Iterator[Row] | None:
    if not (sources := _sources(options)):
        return None
    splits = _listed_splits(options, "train") or [options["dataset_train_split"]]
    parts = []
    for (name, source, share), split in itertools.product(sources, splits):
        rows = _open(
            source, [split], options["dataset_config"], name, options["command"] == "encode"
        )
        whole = rows if share == 1 else list(rows or [])
        parts.append(whole[: int(share * len(whole))] if isinstance(whole, list) else whole)
    return itertools.chain.from_iterable(filter(None, parts))


def evaluation_rows(options: Options) -> Iterator[Row] | None:
    asked = _listed_splits(options, "test")[:1] or list(
        filter(None, [options["dataset_test_split"]])
    )
    splits = asked or ["test", "validation"]
    if options["eval_dataset_name"] is not None:
        return _open(options["eval_dataset_name"], [*splits, "train"], None, "--eval_dataset_name")
    required = asked not in ([], ["test"])
    parts = [
        _open(source, splits, options["dataset_config"], name if required else None)
        for name, source, _ in _sources(options)
    ]
    return itertools.chain.from_iterable(filter(None, parts)) if any(parts) else None


def _sources(options: Options) -> list[tuple[str, Any, float]]:
    """Each with its name in messages, and the share of its training rows to take."""
    mixer = options["dataset_mixer"] or {}
    if options["dataset_name"] is not None:
        if mixer:
            raise InputError("Give --dataset_name or --dataset_mixer, not both.")
        return [("--dataset_name", options["dataset_name"], 1)]
    for name, share in mixer.items():
        if type(share) not in (int, float) or not 0 <= share <= 1:
            raise InputError(
                f"--dataset_mixer takes {share!r} of {name}. Give a share from 0 to 1."
            )
    return [(f"--dataset_mixer's {name}", name, share) for name, share in mixer.items()]


def _listed_splits(options: Options, word: str) -> list[str]:
    splits = options["dataset_splits"] or []
    for split in splits:
        if "train" not in split and "test" not in split:
            raise InputError(f"--dataset_splits has {split!r}, which says neither train nor test.")
    return [split for split in splits if ("train" in split) == (word == "train")]


def _open(
    source: Any,
    splits: list[str],
    config: str | None,
    required_of: str | None,
    without_gaps: bool = False,
) -> Iterator[Row] | None:
    """The first of the splits that the source has."""
    for split in splits:
        if (rows := open_split(source, split, config, without_gaps=without_gaps)) is not None:
            return rows
    if required_of:
        raise InputError(f"{required_of} has no split named {' or '.join(map(repr, splits))}.")
    return None
