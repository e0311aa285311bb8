"""Unix sockets at paths of any length, and who is at their other end."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from l3agent import files


class Peer(NamedTuple):
    # 0 for a process that this pid namespace does not show.
    pid: int
    uid: int
    gid: int


def peer(connection: socket.socket) -> Peer:
    return Peer(*struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


@contextlib.contextmanager
def address(path: str) -> Iterator[str]:
    """A name for the socket that fits the 108 bytes of a socket address, however deep its directory is."""
    directory, name = os.path.split(path)
    descriptor = os.open(directory or ".", os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def connect(path: str, timeout: float) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        with address(path) as name:
            connection.connect(name)
        yield connection


def bind(listener: socket.socket, path: str) -> None:
    """Bind in place of any older socket. The file takes the socket's mode, so it is never open to others."""
    files.remove(path)
    os.fchmod(listener.fileno(), 0o600)
    with address(path) as name:
        listener.bind(name)
