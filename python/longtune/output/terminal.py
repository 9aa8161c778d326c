"""What a run shows: lines on standard output, and a progress bar where there is a terminal."""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")


def printable(text: str) -> str:
    """Escapes control characters: messages quote users' files, which could steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _encoding() -> str:
    return getattr(sys.stdout, "encoding", None) or "utf-8"


def _encodable(text: str) -> str:
    return text.encode(_encoding(), "replace").decode(_encoding())


class Terminal:
    def __init__(self) -> None:
        self._bar: Any = None

    def say(self, text: str) -> None:
        if "utf" not in _encoding().lower():
            text = text.translate({ord("█"): "#", ord("▏"): "|", ord("⟦"): "[[", ord("⟧"): "]]"})
        tqdm.write(_encodable(printable(text)))
        sys.stdout.flush()

    def stream(self, text: str) -> None:
        """Prints part of a line. A model's text keeps its tabs."""
        sys.stdout.write(_encodable("\t".join(map(printable, text.split("\t")))))
        sys.stdout.flush()

    def warn(self, text: str) -> None:
        tqdm.write(f"Warning: {printable(text)}", file=sys.stderr)

    def progress(self, step: int, steps: int, loss: float, speed: float, left: float) -> None:
        if self._bar is None or self._bar.total != steps:
            self.close()
            layout = "{n}/{total} |{bar:20}| {desc}"
            self._bar = tqdm(total=steps, bar_format=layout, leave=False, disable=None)
        self._bar.n = step
        start = "" if math.isnan(loss) else f"loss {loss:.4f}, "
        self._bar.set_description_str(
            f"{start}{speed:,.0f} tokens a second, {tqdm.format_interval(left)} left"
        )

    def counting(self, rows: Iterable[_Item]) -> Iterator[_Item]:
        """Shows how many rows have passed: live on a terminal, and every 30 seconds in a log."""
        pace: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30}
        layout = "Tokenizing: {n:,} rows, {rate_fmt}, {elapsed}" + ("\n" if pace else "")
        yield from tqdm(
            rows, bar_format=layout, unit=" rows", leave=False, delay=30 if pace else 1, **pace
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
