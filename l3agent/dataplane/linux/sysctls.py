"""Sysctls. `/proc/sys/net` shows the namespace of the thread that opens it."""

import functools
import os
from collections.abc import Iterable

from l3agent.dataplane.linux import netns
from l3agent.state.namespace import Change
from l3agent.state.network import DEVICE


@functools.cache
def has_ipv6() -> bool:
    return os.path.exists("/proc/sys/net/ipv6")


def is_per_device(name: str) -> bool:
    return DEVICE.search(name) is not None


class Sysctls:
    """The sysctls of one namespace, for a thread that has entered it.

    The kernel finds `net/ipv4` and its like by a walk through all namespaces, so each is opened only once.
    """

    def __init__(self, inside: netns.Entered) -> None:
        self._inside = inside
        self._directories: dict[str, int] = {}

    def _open(self, name: str, flags: int) -> int:
        self._inside.verify()
        _, group, rest = name.split("/", 2)
        if group not in self._directories:
            self._directories[group] = netns.lifted(os.open(f"/proc/sys/net/{group}", os.O_PATH))
        return os.open(rest, flags, dir_fd=self._directories[group])

    def read(self, name: str) -> int | None:
        try:
            fd = self._open(name, os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            return int(os.read(fd, 32))
        finally:
            os.close(fd)

    def write(self, name: str, value: int) -> None:
        fd = self._open(name, os.O_WRONLY)
        try:
            os.write(fd, b"%d" % value)
        finally:
            os.close(fd)

    def plan(self, wanted: Iterable[tuple[str, int]], *, readable: bool = True) -> list[Change]:
        changes = []
        for name, value in wanted:
            found = self.read(name) if readable else None
            # The kernel keeps this one in ticks, and some tick rates round it down.
            rounded = name.endswith("/proxy_delay") and found == value - 1
            if found != value and not rounded:
                what = f"{name.replace('/', '.')} = {value}" + ("" if found is None else f" (was {found})")
                run, device = functools.partial(self.write, name, value), DEVICE.search(name)
                changes.append(Change("change", "sysctl", what, run, device[0] if device else None))
        return changes

    def close(self) -> None:
        while self._directories:
            os.close(self._directories.popitem()[1])
