"""Readiness and the watchdog, by the sd_notify protocol."""

import contextlib
import os
import socket


class SystemdNotifier:
    """Make it first. It takes the variables out of the environment, where oslo.service and children look."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        watched = microseconds.isdigit() and int(microseconds) > 0 and pid in ("", str(os.getpid()))
        self.watchdog_interval = int(microseconds) / 3e6 if watched else None

    def __bool__(self) -> bool:
        return bool(self._address)

    def send(self, *lines: str) -> bool:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            return bool(self) and bool(sender.sendto("\n".join(lines).encode(), self._address))
        return False
