"""Keeps the low descriptor numbers free.

libnftables and the ovs library wait with select(), which takes only numbers under 1,024. With a higher one,
libnftables aborts the process. So whatever is held for each router moves above that.
"""

import fcntl
import os
import socket

_FIRST_HIGH = 1024


def lifted(descriptor: int) -> int:
    """Closes the one given. If the limit on open files leaves no room up there, it stays."""
    try:
        high = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_HIGH)
    except OSError:
        return descriptor
    os.close(descriptor)
    return high


def high_socket(family: int, kind: int, protocol: int = 0) -> socket.socket:
    with socket.socket(family, kind, protocol) as low:
        return socket.socket(family, kind, protocol, lifted(low.detach()))
