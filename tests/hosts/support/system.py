"""A host's own system directories, with the user `neutron`. Call these in the host's mount namespace."""

import ctypes
import os
import socket
import tempfile
from pathlib import Path

UID = GID = 42435
_MS_BIND, _MS_MOVE, _MS_REC = 0x1000, 0x2000, 0x4000
_libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    if _libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), os.fsencode(options)):
        raise OSError(ctypes.get_errno(), f"cannot mount {source} on {target}")


def _open_up(directory, scratch):
    """Let every user reach a directory, as the checkout may be in root's home. Its files stay as they are."""
    for place in reversed((directory, *directory.parents)):
        if place.stat().st_mode & 0o005 == 0o005:
            continue
        copy = Path(tempfile.mkdtemp(dir=scratch))
        mount("open", copy, "tmpfs", options="mode=755")
        for entry in (
            place.iterdir() if place == directory else [place / directory.relative_to(place).parts[0]]
        ):
            (copy / entry.name).mkdir() if entry.is_dir() else (copy / entry.name).touch()
            mount(entry, copy / entry.name, flags=_MS_BIND | _MS_REC)
        mount(copy, place, flags=_MS_MOVE)


def install(scratch, *readable):
    """From now on, what is written to the system directories stays on this host."""
    scratch.mkdir()
    mount("system", scratch, "tmpfs")
    for directory in sorted({Path(path).resolve() for path in readable}):
        _open_up(directory, scratch)
    for directory in ("/etc", "/opt", "/usr/local", "/usr/share", "/var/lib", "/var/log"):
        upper, work = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
        upper.chmod(0o755)
        mount("system", directory, "overlay", options=f"lowerdir={directory},upperdir={upper},workdir={work}")
    for directory in ("/etc/neutron", "/etc/sudoers.d", "/var/lib/neutron", "/var/log/neutron"):
        Path(directory).mkdir(exist_ok=True)
        mount("system", directory, "tmpfs", options="mode=755")
    mount("system", "/dev/shm", "tmpfs")
    for directory in ("/var/lib/neutron", "/var/log/neutron"):
        os.chown(directory, UID, GID)
    for name, line in (
        ("passwd", f"neutron:x:{UID}:{GID}::/var/lib/neutron:/usr/sbin/nologin"),
        ("group", f"neutron:x:{GID}:"),
        ("shadow", "neutron:*:20000::::::"),
        # sudo looks up the host's name.
        ("hosts", f"127.0.0.1 localhost {socket.gethostname()}"),
    ):
        path = Path("/etc", name)
        kept = [old for old in path.read_text().splitlines() if not old.startswith("neutron:")]
        path.write_text("\n".join([*kept, line, ""]))
