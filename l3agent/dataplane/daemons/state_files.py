"""The daemons' files. The stock agent, which is not root, must be able to replace them after a hand-back."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable

from l3agent import files
from l3agent.dataplane.daemons import paths
from l3agent.errors import DataplaneError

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


def write(path: str, text: str, mode: int = 0o644, check: Callable[[], None] | None = None) -> None:
    """`check` looks at the draft, and raises to keep the present file."""
    make_directory(os.path.dirname(path))
    draft = paths.draft(path)
    files.remove(draft)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            os.fchmod(file.fileno(), mode)
            file.write(text)
        _inherit_owner(draft)
        if check:
            check()
        os.replace(draft, path)
    finally:
        files.remove(draft)
