"""--log_completions: keeps every round in a file, and shows the last one with each log line."""

import contextlib
import json
import math
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from longtune.data.fields import without_numpy
from longtune.rewards.judge import JudgedRound

FILE_NAME = "completions.jsonl"  # src/outputs/completions_log.cpp cuts it back when a run resumes.
_MOST_CHARACTERS = 4000  # shown of one text
_MOST_CHARACTERS_OF_AN_EXTRA = 80

Record = dict[str, Any]


class CompletionLog:
    def __init__(self, most_shown: int | None, warn: Callable[[str], None]) -> None:
        self._most_shown = most_shown
        self._warn = warn
        self._has_failed = False
        self._unshown: dict[bool, str] = {}  # by `evaluation`

    def add(
        self,
        judged: JudgedRound,
        advantages: Sequence[float],
        folder: Path,
        *,
        step: int,
        evaluation: bool,
    ) -> None:
        """`step` is the first that trains on the round, or the one after which it is evaluated."""
        records = [
            {"step": step, "evaluation": evaluation, **_record(judged, index, advantage)}
            for index, advantage in enumerate(advantages)
        ]
        self._unshown[evaluation] = "\n".join(_shown(records, self._most_shown))
        try:
            _append(folder / FILE_NAME, b"".join(map(_line, records)))
            self._has_failed = False
        except OSError as error:
            if not self._has_failed:
                self._warn(
                    f"Cannot write {folder / FILE_NAME}: {error.strerror}. Training goes on, and "
                    "the file lacks the rounds until writing works again."
                )
            self._has_failed = True

    def take_text(self, *, evaluation: bool) -> str:
        """The last round as it is shown. Empty if it has been shown already."""
        return self._unshown.pop(evaluation, "")


def _record(judged: JudgedRound, index: int, advantage: float) -> Record:
    row = judged.rows[index]
    return {
        "row": row.place,
        "prompt": _plain(row.prompt),
        "completion": _plain(judged.completions[index]),
        "rewards": {name: values[index] for name, values in judged.rewards.items()},
        "advantage": advantage,
        "extras": {name: _plain(values[index]) for name, values in judged.extras.items()},
    }


def _plain(value: Any, depth: int = 32) -> Any:
    """Any value of the user's as one that strict JSON can hold."""
    value = without_numpy(value)
    if isinstance(value, Mapping) and depth:
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_plain(item, depth - 1) for item in value]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if value is None or is_number else str(value)


def _line(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="replace") + b"\n"


def _append(path: Path, lines: bytes) -> None:
    """Adds all the lines, or none."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(lines)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


def _shown(records: list[Record], most: int | None) -> Iterator[str]:
    """A few are taken evenly from the round, so that they are not all of one prompt."""
    count = len(records) if most is None else min(most, len(records))
    if count == 0:
        return
    source = "the evaluation after step" if records[0]["evaluation"] else "step"
    yield f"\n{count:,} of {len(records):,} completions of {source} {records[0]['step']:,}"
    place = None
    for record in (records[index * len(records) // count] for index in range(count)):
        if place != (place := record["row"]):
            yield f"Prompt ({place}):\n{_quoted(record['prompt'], with_roles=True)}"
        yield f"Completion ({_scores(record)}):\n{_quoted(record['completion'], with_roles=False)}"
    yield ""


def _scores(record: Record) -> str:
    parts = [
        f"{name} {'None' if reward is None else f'{reward:.4g}'}"
        for name, reward in record["rewards"].items()
    ]
    parts.append(f"advantage {record['advantage']:+.4g}")
    for name, value in record["extras"].items():
        parts.append(f"{name} {_clipped(repr(value), _MOST_CHARACTERS_OF_AN_EXTRA)}")
    return ", ".join(parts)


def _quoted(value: Any, *, with_roles: bool) -> str:
    """Every line gets a margin, so that no text can pass for the run's own output."""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = "\n".join(_message_text(message, with_roles) for message in value)
    return textwrap.indent(_clipped(str(value), _MOST_CHARACTERS) or " ", "  | ", lambda _: True)


def _message_text(message: Record, with_role: bool) -> str:
    role = f"{message['role']}: " if with_role and "role" in message else ""
    others = {key: item for key, item in message.items() if key not in ("role", "content")}
    lines = [f"[{key}] {item}" for key, item in others.items() if item]
    return role + "\n".join([*lines, str(message.get("content") or "")])


def _clipped(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return (
        f"{text[: most // 2]} ... ({len(text) - most:,} more characters) ... {text[-most // 2 :]}"
    )
