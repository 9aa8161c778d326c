"""Cases that grow as the sum of their axes in the quick suite, and as the product with --all."""

import itertools
from collections import Counter

import pytest


def slow(*values, **settings):
    return pytest.param(*values, marks=pytest.mark.slow, **settings)


def first_is_quick(values):
    first, *others = values
    return [first, *map(slow, others)]


def each_once(*axes):
    """As few combinations as have every value of every axis."""
    count = max(map(len, axes))
    return list(itertools.islice(zip(*map(itertools.cycle, axes), strict=False), count))


def product(*axes, quick=None):
    """All combinations, for `parametrize`. Those not in `quick`, or else `each_once`, are slow."""
    quick = quick or each_once(*axes)
    return [case if case in quick else slow(*case) for case in itertools.product(*axes)]


def in_one_launch(*axes):
    """For a test that is given all its combinations at once, since ranks are slow to start."""
    quick = each_once(*axes)
    others = [case for case in itertools.product(*axes) if case not in quick]
    return [pytest.param(quick, id="each once"), slow(others, id="the others")]


def beyond_each_value_once(items):
    """Those of a test's cases that remain once every value of every parameter has been used."""
    uses, remaining = Counter(), list(items)

    def counts(item):
        return [uses[name, id(value)] for name, value in item.callspec.params.items()]

    while new := [item for item in remaining if 0 in counts(item)]:
        chosen = min(new, key=lambda item: (-counts(item).count(0), sum(counts(item))))
        uses.update((name, id(value)) for name, value in chosen.callspec.params.items())
        remaining.remove(chosen)
    return remaining
