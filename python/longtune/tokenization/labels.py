"""Makes a sample's labels from the spans of its tokens that are trained on."""

import itertools
from array import array
from collections.abc import Iterable, Iterator

from longtune.data.fields import Ids
from longtune.tokenization.long_text import Span

NO_LOSS = -100

Encoded = tuple[Ids, Ids]  # ids and unshifted labels


def labelled(ids: Ids, trained: list[Span] | None = None, start: int = 0) -> Encoded:
    """Trains on the given spans or else on everything, but on nothing before `start`."""
    if trained is None and start == 0:
        return ids, ids
    labels = array("i", [NO_LOSS]) * len(ids)
    for first, last in [(0, len(ids))] if trained is None else trained:
        span = slice(max(first, start), last)
        memoryview(labels)[span] = memoryview(ids)[span]
    return ids, labels


def constant_runs(flags: Iterable[bool]) -> Iterator[tuple[bool, Span]]:
    """Each span in which the flag stays the same, with that flag."""
    start = 0
    for flag, run in itertools.groupby(flags):
        end = start + sum(1 for _ in run)
        yield flag, (start, end)
        start = end


def all_but(spans: list[Span], length: int) -> list[Span]:
    edges = [0, *itertools.chain.from_iterable(spans), length]
    return list(zip(edges[::2], edges[1::2], strict=True))
