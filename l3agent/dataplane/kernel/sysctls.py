"""Sysctls. `/proc/sys/net` shows the namespace of the thread that opens it."""

import functools
import os
from collections.abc import Iterable

from l3agent.dataplane.change import Change
from l3agent.dataplane.wanted.names import DEVICE


def has_ipv6() -> bool:
    return os.path.exists("/proc/sys/net/ipv6")


def is_per_device(name: str) -> bool:
    return DEVICE.search(name) is not None


def read(name: str) -> int | None:
    try:
        fd = os.open(f"/proc/sys/{name}", os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        return int(os.read(fd, 32))
    finally:
        os.close(fd)


def write(name: str, value: int) -> None:
    fd = os.open(f"/proc/sys/{name}", os.O_WRONLY)
    try:
        os.write(fd, b"%d" % value)
    finally:
        os.close(fd)


def plan(wanted: Iterable[tuple[str, int]], *, readable: bool = True) -> list[Change]:
    changes = []
    for name, value in wanted:
        found = read(name) if readable else None
        # The kernel keeps this one in ticks, and some tick rates round it down.
        rounded = name.endswith("/proxy_delay") and found == value - 1
        if found != value and not rounded:
            what = f"{name.replace('/', '.')} = {value}" + ("" if found is None else f" (was {found})")
            changes.append(Change("change", "sysctl", what, functools.partial(write, name, value)))
    return changes
