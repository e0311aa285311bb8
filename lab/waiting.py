"""Waiting on a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

DEADLINE = 180.0
# For what needs many calls to a stock server that may be short of CPU.
BUSY_SERVER_DEADLINE = 480.0


class LabError(Exception):
    """The lab could not do what was asked of it."""


def wait_for(
    condition: Callable[[], T | None], what: str, timeout: float = DEADLINE, step: float | None = None
) -> T:
    """Return the first true result of `condition`. Without a `step`, it asks less and less often."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        if waited > timeout:
            raise LabError(f"waited {timeout:g} s for {what}")
        time.sleep(step or min(0.05 + waited / 10, 1))
    return result


def wait_equal(expected: T, observe: Callable[[], T], what: str, timeout: float = DEADLINE) -> None:
    """Wait until `observe` returns `expected`; the error shows the last value seen."""
    seen = None

    def matches() -> bool:
        nonlocal seen
        seen = observe()
        return bool(seen == expected)

    try:
        wait_for(matches, what, timeout)
    except LabError as error:
        raise LabError(f"{error}: expected {expected!r}, saw {seen!r}") from None
