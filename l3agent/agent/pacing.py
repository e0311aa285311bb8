"""What goes first, when to try again, and the threads that keep at it."""

import contextlib
import enum
import logging
import random
import threading
from collections.abc import Callable, Iterator

from oslo_context import context

from l3agent.errors import L3AgentError, one_line

LOG = logging.getLogger(__name__)

_FIRST_RETRY = 0.25


class Priority(enum.IntEnum):
    NOTIFIED = 0
    SYNC = 1
    BACKGROUND = 2


def back_off(failures: int, longest: float) -> float:
    """Jittered, so that the agents of a cloud do not return all at once."""
    return min(_FIRST_RETRY * 2.0 ** min(failures - 1, 20), longest) * random.uniform(0.75, 1)


@contextlib.contextmanager
def carrying(request_id: str | None) -> Iterator[None]:
    """Log lines and calls meanwhile bear the id of the API request that caused them."""
    context.RequestContext(request_id=request_id, overwrite=True)
    try:
        yield
    finally:
        context.RequestContext(overwrite=True)


def keep_running(name: str, step: Callable[[], object], stopping: threading.Event) -> threading.Thread:
    """Repeat `step`, which does its own waiting. A failure is logged once and tried again."""

    def run() -> None:
        failures, last = 0, ""
        while not stopping.is_set():
            try:
                step()
            except Exception as error:
                if one_line(error) != last and not stopping.is_set():
                    expected = isinstance(error, L3AgentError)
                    LOG.warning("%s will try again: %s", name, one_line(error), exc_info=not expected)
                failures, last = failures + 1, one_line(error)
                stopping.wait(back_off(failures, 4))
            else:
                failures, last = 0, ""

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
