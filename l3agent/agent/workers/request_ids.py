"""The id of the API request that caused some work."""

import contextlib
from collections.abc import Iterator

from oslo_context import context


@contextlib.contextmanager
def carrying(request_id: str | None) -> Iterator[None]:
    """This thread's log lines and calls bear the id meanwhile."""
    if request_id:
        context.RequestContext(request_id=request_id, overwrite=True)
    try:
        yield
    finally:
        if request_id:
            context.RequestContext(overwrite=True)
