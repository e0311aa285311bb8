"""One writer to a host. The claim is an abstract socket: it is per network namespace and leaves no file."""

import contextlib
import socket
import time

from l3agent import unix_sockets
from l3agent.errors import DataplaneError

_NAME = "\0l3agent-dataplane"
# The dataplane of an agent that was just killed may be finishing a batch.
_PATIENCE = 3.0


def _holder() -> unix_sockets.Peer | None:
    """The process and user that listen on the name."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        probe.connect(_NAME)
        return unix_sockets.peer(probe)
    return None


def claim() -> socket.socket:
    """The claim lasts until the socket is closed."""
    held = socket.socket(socket.AF_UNIX)
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            held.bind(_NAME)
            held.listen(socket.SOMAXCONN)
            return held
        time.sleep(0.05)
    holder = _holder()
    # Anybody can take an abstract name, and must not be able to keep the agent from starting.
    if holder is None or holder.uid != 0:
        return held
    held.close()
    raise DataplaneError(f"another l3agent programs this host (process {holder.pid})", "stop it first")
