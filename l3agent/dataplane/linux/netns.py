"""Named network namespaces, made and entered on the calling thread, and the descriptors held in them.

libnftables and the ovs library wait with select(), which takes only numbers under 1,024. With a higher one,
libnftables aborts the process. So whatever is held for each router moves above that.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import socket
import threading
from collections.abc import Iterator

from pyroute2 import netns

DIRECTORY = "/run/netns"
_OWN = "/proc/thread-self/ns/net"
# pyroute2 would run a program to find it.
_libc = ctypes.CDLL(None, use_errno=True)
_thread = threading.local()
_FIRST_HIGH = 1024


class Entered:
    """The handle that entering a namespace gives. Whatever writes to the thread's namespace takes one."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def is_current(self) -> bool:
        return bool(getattr(_thread, "namespace", HOST.name) == self.name)

    def verify(self) -> None:
        """Raise unless this thread is inside. A missed `with entered()` would write to the host."""
        if not self.is_current:
            raise RuntimeError(f"this thread is not in {self.name}")


# A thread is here while it has entered nothing.
HOST = Entered("the host's namespace")


def path(name: str) -> str:
    return f"{DIRECTORY}/{name}"


def names() -> list[str]:
    return sorted(netns.listnetns(DIRECTORY))


@functools.cache
def _namespace_device() -> int:
    return os.stat(_OWN).st_dev


def identity(name: str) -> int | None:
    """The namespace's inode, or None if the name is missing or a plain file left by a crash.

    The kernel gives the inode of a namespace that is gone to the next one.
    """
    try:
        status = os.stat(path(name))
    except FileNotFoundError:
        return None
    return status.st_ino if status.st_dev == _namespace_device() else None


def exists(name: str) -> bool:
    return identity(name) is not None


def is_named(name: str) -> bool:
    return os.path.lexists(path(name))


@contextlib.contextmanager
def descriptor(file: str) -> Iterator[int]:
    fd = os.open(file, os.O_RDONLY | os.O_CLOEXEC)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _visiting(name: str) -> Iterator[Entered]:
    with descriptor(_OWN) as home:
        before, _thread.namespace = getattr(_thread, "namespace", HOST.name), name
        try:
            yield Entered(name)
        finally:
            netns.setns(home, flags=0, libc=_libc)
            _thread.namespace = before


@contextlib.contextmanager
def entered(name: str) -> Iterator[Entered]:
    """Enter a namespace. Sockets, threads and processes made meanwhile stay there, and keep it alive."""
    with _visiting(name) as inside:
        # Given a name, pyroute2 would list all namespaces first.
        with descriptor(path(name)) as target:
            netns.setns(target, flags=0, libc=_libc)
        yield inside


@contextlib.contextmanager
def scratch() -> Iterator[Entered]:
    """Enter a new namespace that has no name."""
    with _visiting("an unnamed namespace") as inside:
        if _libc.unshare(netns.CLONE_NEWNET) < 0:
            code = ctypes.get_errno()
            raise OSError(code, f"make a network namespace: {os.strerror(code)}")
        yield inside


def create(name: str) -> None:
    """Make a named namespace on this thread. pyroute2's `create` forks, which takes ten times as long.

    Its `setns(fork=False)` will not do either: on a worker thread it binds the host's namespace instead.
    """
    remove(name)
    with scratch():
        netns.attach(path(name), "thread-self", libc=_libc)


def name_the_hosts(name: str) -> None:
    """Give the host's own namespace a name, by which a program in another can enter it."""
    HOST.verify()
    if identity(name) != os.stat(_OWN).st_ino:
        remove(name)
        netns.attach(path(name), "thread-self", libc=_libc)


def remove(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        netns.remove(path(name), libc=_libc)


def lifted(descriptor: int) -> int:
    """Move a descriptor above 1,023, if the limit on open files leaves room there."""
    try:
        high = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_HIGH)
    except OSError:
        return descriptor
    os.close(descriptor)
    return high


def high_socket(family: int, kind: int, protocol: int = 0) -> socket.socket:
    with socket.socket(family, kind, protocol) as low:
        return socket.socket(family, kind, protocol, lifted(low.detach()))
