"""One writer to a host. The claim is an abstract socket: it is per network namespace and leaves no file."""

import contextlib
import socket
import time

from l3agent import files, unix_sockets
from l3agent.errors import DataplaneError, failure_means_no

_NAME = "\0l3agent-dataplane"
# The dataplane of an agent that was just killed may be finishing a batch.
_PATIENCE = 3.0
# Then the kernel closes its sockets one by one, and it has some for each router.
_EXIT_PATIENCE = 60.0


def _holder() -> unix_sockets.Peer | None:
    """The process and user that listen on the name."""
    with failure_means_no(), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        probe.connect(_NAME)
        return unix_sockets.peer(probe)
    return None


def _is_exiting(pid: int) -> bool:
    """A process loses its command line before its sockets."""
    with failure_means_no():
        return pid != 0 and not files.read(f"/proc/{pid}/cmdline")
    return True


def _bind(held: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        held.bind(_NAME)
        held.listen(socket.SOMAXCONN)
        return True
    return False


def claim() -> socket.socket:
    """The claim lasts until the socket is closed."""
    held, began = socket.socket(socket.AF_UNIX), time.monotonic()
    while not _bind(held):
        if (waited := time.monotonic() - began) > _PATIENCE:
            holder = _holder()
            # Anybody can take an abstract name, and must not be able to keep the agent from starting.
            if holder is None or holder.uid != 0:
                _bind(held)
                break
            if waited > _EXIT_PATIENCE or not _is_exiting(holder.pid):
                held.close()
                raise DataplaneError(
                    f"another l3agent programs this host (process {holder.pid})", "stop it first"
                )
        time.sleep(0.05)
    return held
