"""Named network namespaces, made and entered on the calling thread: no fork."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

DIRECTORY = "/run/netns"

_CLONE_NEWNET = 0x40000000
_MS_BIND, _MS_REC, _MS_SHARED = 0x1000, 0x4000, 0x100000
_MNT_DETACH = 2
_OWN = "/proc/thread-self/ns/net"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p]


def _check(result: int, what: str) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")


def _mount(source: str, target: str, flags: int) -> None:
    _check(_libc.mount(source.encode(), target.encode(), b"none", flags, None), f"mount {target}")


def path(name: str) -> str:
    return f"{DIRECTORY}/{name}"


def names() -> list[str]:
    try:
        return sorted(os.listdir(DIRECTORY))
    except FileNotFoundError:
        return []


def identity(name: str) -> int | None:
    """The namespace's inode, or None if the name is missing or a plain file left by a crash.

    The kernel gives the inode of a namespace that is gone to the next one.
    """
    try:
        status = os.stat(path(name))
    except FileNotFoundError:
        return None
    return status.st_ino if status.st_dev == os.stat(_OWN).st_dev else None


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
def _returning() -> Iterator[None]:
    with descriptor(_OWN) as home:
        try:
            yield
        finally:
            _check(_libc.setns(home, _CLONE_NEWNET), "leave a namespace")


@contextlib.contextmanager
def entered(name: str) -> Iterator[None]:
    """Sockets, threads and processes that are made meanwhile stay in the namespace, and keep it alive."""
    with _returning():
        with descriptor(path(name)) as target:
            _check(_libc.setns(target, _CLONE_NEWNET), f"enter {name}")
        yield


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    """Enter a new namespace that has no name."""
    with _returning():
        _check(_libc.unshare(_CLONE_NEWNET), "make a network namespace")
        yield


def _share_directory() -> None:
    """As `ip netns` does, so that other mount namespaces see ours come and go."""
    os.makedirs(DIRECTORY, exist_ok=True)
    try:
        _mount("", DIRECTORY, _MS_SHARED)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        _mount(DIRECTORY, DIRECTORY, _MS_BIND | _MS_REC)
        _mount("", DIRECTORY, _MS_SHARED | _MS_REC)


def create(name: str) -> None:
    _share_directory()
    os.close(os.open(path(name), os.O_RDONLY | os.O_CREAT | os.O_CLOEXEC, 0o444))
    with scratch():
        _mount(_OWN, path(name), _MS_BIND)


def remove(name: str) -> None:
    if exists(name):
        _check(_libc.umount2(path(name).encode(), _MNT_DETACH), f"unmount {name}")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path(name))
