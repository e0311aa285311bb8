"""The alias of a namespace's `lo`: it says that the namespace is ours, in which format, and what for."""

import functools

from l3agent.dataplane.linux import links
from l3agent.dataplane.linux.links import Links
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.errors import DataplaneError
from l3agent.state.namespace import Change, Namespace

# In format 2, features have tables of their own.
# Format 3 is format 2 with `_OUTDATED` at its end, and is written only where that holds.
_FORMATS = ("1", "2", "3")
_PREFIX, _OUTDATED = "l3agent:", ":outdated-file"


def purpose(wanted: Namespace) -> str:
    """What a namespace is for. One that was built for another purpose is built anew."""
    return f"{wanted.component or 'floating'}{'-ha' if wanted.vrrp else ''}"


def read(present: Links) -> str | None:
    """What the namespace was built for. None if the stock agent built it, or has it back."""
    alias = present["lo"].alias if "lo" in present else ""
    if not alias.startswith(_PREFIX):
        return None
    version, _, name = alias.removeprefix(_PREFIX).partition(":")
    if version not in _FORMATS:
        raise DataplaneError(f"the namespace has format {version!r}, from a later l3agent", "upgrade again")
    return name.removesuffix(_OUTDATED)


def has_outdated_file(present: Links) -> bool:
    """Whether the namespace has changed since its router info was last saved."""
    return "lo" in present and present["lo"].alias.endswith(_OUTDATED)


def for_namespace(wanted: Namespace) -> str:
    return (
        f"{_PREFIX}3:{purpose(wanted)}{_OUTDATED}"
        if wanted.has_outdated_file
        else f"{_PREFIX}2:{purpose(wanted)}"
    )


def write(netlink: Netlink, alias: str) -> None:
    links.update(netlink, links.read_some(netlink, ["lo"])["lo"], ifalias=alias, state="up")


def plan(netlink: Netlink, present: Links, wanted: Namespace) -> list[Change]:
    if "lo" not in present or (alias := for_namespace(wanted)) == present["lo"].alias:
        return []
    what = f"stamp as {alias}" if read(present) else f"adopt as {purpose(wanted)}"
    return [Change("change", "namespace", what, functools.partial(write, netlink, alias))]
