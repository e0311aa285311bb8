"""The flags that say where the config is."""

import os
from collections.abc import Sequence

PATH_FLAGS = ("--config-file", "--config-dir", "--state_path")


def _path_flag(word: str) -> str | None:
    """The config flag that a word stands for. As in argparse, any unambiguous start will do."""
    name = word.partition("=")[0]
    matches = [flag for flag in PATH_FLAGS if flag.startswith(name)]
    return matches[0] if len(matches) == 1 and len(name) > len("--s") else None


def absolute(flags: Sequence[str], directory: str | None = None) -> list[str]:
    """All the flags in their order, with the config's paths as seen from `directory`, or else from here."""
    result: list[str] = []
    words = iter(flags)
    for word in words:
        flag = _path_flag(word)
        path = None if flag is None else word.partition("=")[2] if "=" in word else next(words, None)
        if flag is None or path is None:
            result.append(word)
        else:
            result += [flag, os.path.abspath(os.path.join(directory or "", os.path.expanduser(path)))]
    return result


def split(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags with which another process gets the same options, in their order; and the others."""
    config: list[str] = []
    others: list[str] = []
    words = iter(absolute(flags))
    for word in words:
        path = next(words, None) if word in PATH_FLAGS else None
        if path is None:
            others.append(word)
        else:
            config += [word, path]
    return config, others


def of_config(flags: Sequence[str]) -> list[str]:
    return split(flags)[0]
