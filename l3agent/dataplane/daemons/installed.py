"""What is installed under each daemon's name: its version, and whether a deployer has wrapped it."""

import functools
import os
import re
import shutil
from typing import Literal

from l3agent.dataplane.daemons import programs
from l3agent.errors import DataplaneError
from l3agent.model.values import Value
from l3agent.versions import require_version

ProgramName = Literal["keepalived", "conntrackd", "haproxy", "radvd", "charon", "starter"]

LOWEST_VERSIONS: dict[ProgramName, str] = {
    "keepalived": "2.2",
    "conntrackd": "1.4.5",
    "haproxy": "2.4",
    "radvd": "2.17",
    "charon": "5.9",
}
# strongSwan keeps its daemons out of PATH.
_STRONGSWAN = "/usr/lib/ipsec:/usr/libexec/strongswan:/usr/libexec/ipsec:/usr/local/libexec/ipsec"
_VERSION = re.compile(r"(?:\bv|[Vv]ersion:? |strongSwan )(\d+(?:\.\d+)+)")
_BFD = re.compile(r"^Config options:.* BFD\b", re.MULTILINE)


class Program(Value, frozen=True):
    name: ProgramName
    # What PATH leads to. None if it is not installed.
    path: str | None = None
    # The program itself. None if only a wrapper is here.
    binary: str | None = None
    version: str | None = None
    # A keepalived that was built without BFD refuses the flag that turns it off.
    has_bfd: bool = False

    @property
    def is_wrapped(self) -> bool:
        """A wrapper starts the daemon in another container, and returns without knowing how it fares."""
        return self.path != self.binary

    def require(self) -> str:
        """Returns its path, or raises if it cannot be used."""
        if self.path is None:
            raise DataplaneError(f"{self.name} is not installed: it is not in {programs.search_path()}")
        if self.version and self.name in LOWEST_VERSIONS:
            require_version(self.name, self.version, LOWEST_VERSIONS[self.name])
        return self.path

    def __str__(self) -> str:
        version = f", version {self.version}" if self.version else ""
        return f"{self.path}{' (a wrapper)' if self.is_wrapped else ''}{version}"


def _is_script(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


@functools.lru_cache(maxsize=16)
def _version_text(binary: str, _changed_at: int) -> str:
    return programs.run([binary, "--version" if binary.endswith(("/charon", "/starter")) else "-v"]).output


def find(name: ProgramName) -> Program:
    more = f":{_STRONGSWAN}" if name in ("charon", "starter") else ""
    path = shutil.which(name, path=programs.search_path() + more)
    if path is None:
        return Program(name)
    places = f"{programs.search_path()}:{programs.USUAL_PATH}{more}".split(":")
    namesakes = filter(None, (shutil.which(name, path=place) for place in places))
    binary = next((file for file in namesakes if not _is_script(file)), None)
    if binary is None:
        return Program(name, path)
    text = _version_text(binary, os.stat(binary).st_ctime_ns)
    version = _VERSION.search(text)
    return Program(name, path, binary, version[1] if version else None, bool(_BFD.search(text)))
