"""The alias of a namespace's `lo`: it says that the namespace is ours, in which format, and what for."""

import functools

from l3agent.dataplane.change import Change
from l3agent.dataplane.linux import links
from l3agent.dataplane.linux.links import Links
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.errors import DataplaneError
from l3agent.state.namespace import Namespace

FORMAT = "1"
_PREFIX = "l3agent:"


def purpose(wanted: Namespace) -> str:
    """A namespace that was built for another purpose is built anew."""
    return f"{wanted.component or 'floating'}{'-ha' if wanted.vrrp else ''}"


def read(present: Links) -> str | None:
    """Its purpose. None if the stock agent built it, or it has been handed back."""
    alias = present["lo"].alias if "lo" in present else ""
    if not alias.startswith(_PREFIX):
        return None
    version, _, name = alias.removeprefix(_PREFIX).partition(":")
    if version != FORMAT:
        raise DataplaneError(f"the namespace has format {version!r}, from a later l3agent: upgrade again")
    return name


def write(netlink: Netlink, name: str | None) -> None:
    alias = f"{_PREFIX}{FORMAT}:{name}" if name else ""
    links.update(netlink, links.read_some(netlink, ["lo"])["lo"], ifalias=alias, state="up")


def adoption(netlink: Netlink, name: str) -> Change:
    return Change("change", "namespace", f"adopt as {name}", functools.partial(write, netlink, name))
