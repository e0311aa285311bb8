"""A session on one charon's VICI socket."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Any

import vici
from vici.exception import CommandException, DeserializationException, SessionException

from l3agent import unix_sockets
from l3agent.errors import DataplaneError

TIMEOUT = 5


def limit_waiting(connection: socket.socket, seconds: int) -> None:
    """Set the timeouts in the kernel, as the vici library clears Python's in the middle of a message."""
    connection.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


@contextlib.contextmanager
def opened(path: str, timeout: int = TIMEOUT) -> Iterator[Any]:
    try:
        with unix_sockets.connect(path, timeout) as connection:
            limit_waiting(connection, timeout)
            yield vici.Session(connection)
    except (OSError, CommandException, DeserializationException, SessionException) as error:
        raise DataplaneError(f"charon does not answer ({error})") from None
