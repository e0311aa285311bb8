"""Debian 13's OVN and Open vSwitch, run with their own libraries among this machine's files."""

from pathlib import Path

from lab.namespaces import Word
from lab.waiting import LabError

ROOT = Path(__file__).resolve().parents[1] / ".tox/ovn"

# The ovs-vswitchd in sbin is a link that leads out of the root.
_DIRECTORIES = ("usr/lib/openvswitch-switch", "usr/sbin", "usr/bin")


def program(name: str) -> list[Word]:
    """The start of a command line that runs this program."""
    path = next((path for place in _DIRECTORIES if (path := ROOT / place / name).exists()), None)
    if path is None:
        raise LabError(f"{ROOT} has no {name}: run tools/install-ovn")
    loader = (ROOT / "usr/bin/ld.so").resolve()
    return [loader, "--library-path", loader.parent, path]
