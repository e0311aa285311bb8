"""State and config files: read without failing on absence, and written whole or not at all."""

import contextlib
import os
from collections.abc import Callable


def read(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def draft_of(path: str) -> str:
    """Where a new file waits until it is whole."""
    return f"{path}.draft"


def write(path: str, text: str, mode: int = 0o644, check: Callable[[str], object] | None = None) -> None:
    """Replace a file in one step. `check` gets the draft's path, and raises to keep the present file."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    remove(draft := draft_of(path))
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            os.fchmod(file.fileno(), mode)
            file.write(text)
        if check:
            check(draft)
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
