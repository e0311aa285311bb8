"""The daemons' files, and the users that daemons run as.

The stock agent, which is not root, must be able to replace the files after a hand-back.
"""

import contextlib
import grp
import hashlib
import os
import pwd
import re
from collections.abc import Callable

from l3agent import files
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError
from l3agent.model.components import NamespaceId

_PLAIN_PATH = re.compile(r"[\w/.+@=,:-]+", re.ASCII)


def plain(path: str) -> str:
    """A path that means the same in every daemon's config and in a shell script."""
    if not _PLAIN_PATH.fullmatch(path):
        raise DataplaneError(
            f"the path {path!r} cannot be used in a daemon's config", "use letters, digits and /._-"
        )
    return os.path.abspath(path)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def listing(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def _inherit_owner(path: str) -> None:
    parent = os.stat(os.path.dirname(path))
    if parent.st_uid != os.geteuid():
        os.chown(path, parent.st_uid, parent.st_gid, follow_symlinks=False)


def make_directory(path: str) -> None:
    if not os.path.isdir(path):
        make_directory(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            os.chmod(path, 0o755)
            _inherit_owner(path)


def write(path: str, text: str, mode: int = 0o644, check: Callable[[], None] = lambda: None) -> None:
    """Write a file that belongs to its directory's owner. `check` raises to keep the present one."""

    def finish(draft: str) -> None:
        _inherit_owner(draft)
        check()

    make_directory(os.path.dirname(path))
    files.write(path, text, mode, finish)


def owner_file(directory: str) -> str:
    """The file that names which of a router's two namespaces a daemon's directory belongs to."""
    return f"{directory}/l3agent-namespace"


def owner_of(directory: str, router_id: str) -> NamespaceId:
    """The namespace in the `owner_file`. The stock agent leaves none, and prefers `snat-`."""
    names = (NamespaceId.snat(router_id), NamespaceId.qrouter(router_id))
    recorded = files.read(owner_file(directory))
    return next(
        (name for name in names if name == recorded), names[0] if netns.exists(names[0]) else names[1]
    )


def account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except KeyError:
        raise DataplaneError(f"there is no user {user!r} on this host") from None


def user_id(user: str) -> int:
    return int(user) if user.isdigit() else account(user).pw_uid


def group_id(group: str) -> int:
    try:
        return int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise DataplaneError(f"there is no group {group!r} on this host") from None
