"""Finds a small change in a long tuple, without a step in Python for each item."""

import itertools
import operator
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def _common(one: Iterable[T], other: Iterable[T], most: int) -> int:
    return next(itertools.compress(range(most), map(operator.ne, one, other)), most)


def middles(old: tuple[T, ...], new: tuple[T, ...]) -> tuple[tuple[T, ...], tuple[T, ...]]:
    """Both, without the beginning and the end that they share."""
    shorter = min(len(old), len(new))
    head = shorter if old[:shorter] == new[:shorter] else _common(old, new, shorter)
    tail = _common(reversed(old), reversed(new), shorter - head)
    return old[head : len(old) - tail], new[head : len(new) - tail]


def gone_and_new(old: tuple[T, ...], new: tuple[T, ...]) -> tuple[tuple[T, ...], tuple[T, ...]]:
    old, new = middles(old, new)
    return without(old, set(new)), without(new, set(old))


def without(items: tuple[T, ...], unwanted: Container[T]) -> tuple[T, ...]:
    return tuple(itertools.filterfalse(unwanted.__contains__, items)) if unwanted else items


def having(items: tuple[T, ...], field: str, values: Container[object]) -> Iterator[T]:
    return itertools.compress(items, map(values.__contains__, map(operator.attrgetter(field), items)))
