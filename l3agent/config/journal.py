"""The journal's native protocol, in place of the systemd bindings, which a venv seldom has."""

import errno
import fcntl
import os
import socket
import struct
import sys

SOCKET = "/run/systemd/journal/socket"
_SEALS = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


def _field(name: str, value: object) -> bytes:
    data = str(value).encode(errors="backslashreplace")
    separator = b"\n" + struct.pack("<Q", len(data)) if b"\n" in data else b"="
    return name.encode() + separator + data + b"\n"


def _deliver(sender: socket.socket, entry: bytes) -> None:
    try:
        sender.send(entry)
    except OSError as error:
        if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
            raise
        # What is too long for a datagram goes as a sealed file.
        with open(os.memfd_create("journal", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb") as file:
            file.write(entry)
            file.flush()
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, _SEALS)
            socket.send_fds(sender, [], [file.fileno()])


def send(message: str, **fields: object) -> None:
    """Send a line to the journal, as `systemd.journal.send` does, or else to stderr."""
    entry = b"".join(_field(name, value) for name, value in {"MESSAGE": message, **fields}.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.connect(SOCKET)
            _deliver(sender, entry)
    except OSError:
        print(message, file=sys.stderr, flush=True)
