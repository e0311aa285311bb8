"""Ending the agent's process without waiting for its threads.

An ordinary exit would wait for ever for those of privsep, of the broker or of an extension.
"""

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

from l3agent.errors import L3AgentError, one_line

TROUBLE = 2


def now(status: int, message: str = "") -> NoReturn:
    try:
        print(message, end="", file=sys.stderr, flush=True)
        sys.stdout.flush()
        logging.shutdown()
    finally:
        os._exit(status)


@contextlib.contextmanager
def on_failure() -> Iterator[None]:
    """End the process on any exception, with the message and the status that other commands give."""
    try:
        yield
    except L3AgentError as error:
        now(TROUBLE, f"l3agent run: {one_line(error)}\n")
    except KeyboardInterrupt:
        now(130)
    except SystemExit as request:
        # From `--help`, a bad flag, or an extension.
        if isinstance(request.code, int | None):
            now(request.code or 0)
        now(TROUBLE, f"l3agent run: {request.code}\n")
    except Exception:
        now(TROUBLE, traceback.format_exc())
