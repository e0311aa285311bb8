"""Comparing the versions of the kernel, libraries and programs, which come with all kinds of suffixes."""

import re

from l3agent.errors import DataplaneError


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def require_version(name: str, version: str, lowest: str) -> None:
    if _numbers(version) < _numbers(lowest):
        raise DataplaneError(f"{name} {version} is too old", f"install {lowest} or later")
