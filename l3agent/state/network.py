"""Devices, addresses, routes, rules and neighbours. Names are the stock agent's: others depend on them."""

import re
from typing import Annotated, Any

from msgspec import Meta
from neutron_lib import constants

from l3agent.model.values import IP, Cidr, Mac, Uuid, Value, Version

_DEVICE = r"(?:(?:qr|qg|sg|fg|ha)-[0-9a-f-]{11}|(?:rfp|fpr)-[0-9a-f-]{10})"
DEVICE = re.compile(_DEVICE)
# `doctor` tries the daemons under an id that is no router's, and ends in a number. It is shaped like a UUID
# because Kolla's wrapper picks that out of radvd's arguments, and enters the `qrouter-` of that id.
TRIAL_PREFIX = "doctor00-0000-0000-0000-"
TRIAL_ID = rf"{TRIAL_PREFIX}[0-9]{{12}}"
TRIAL_NAMESPACE = re.compile(rf"qrouter-{TRIAL_ID}")
DeviceName = Annotated[str, Meta(pattern=rf"^{_DEVICE}\Z")]
# In a routing rule, `lo` stands for what the namespace sends itself.
RuleDevice = Annotated[str, Meta(pattern=rf"^(?:{_DEVICE}|lo)\Z")]
SysctlName = Annotated[
    str,
    Meta(
        pattern=r"^net/(ipv4/(ip_forward|ip_nonlocal_bind)|"
        r"netfilter/nf_conntrack_(tcp_be_liberal|tcp_loose|events|timestamp)"
        rf"|ipv[46]/(conf|neigh)/(all|default|{_DEVICE})/[a-z_]+)\Z"
    ),
]
MAIN_TABLE = 254
EXIT_TABLE = 16
# Our other tables and all our rules lie from here up, after the rule for the main table.
FIRST_PRIORITY = 32768
FLOATING_PRIORITIES = range(FIRST_PRIORITY, 72768)
# Ahead of the main table, for the marked packets that a distributed component must send to `snat-`.
TO_SNAT_PRIORITY, TO_SNAT_MARK = FIRST_PRIORITY - 3, 0xFEED
# Ahead of the tables that a feature's daemon adds, for the packets that must skip them.
BYPASS_PRIORITY = 219
LAST_PRIORITY = 2**32 - 1
# The bits of a packet's mark that are ours. While the stock agent's rules are loaded, they set the others.
ROUTER_MARKS = 0xFFFF
U32 = Annotated[int, Meta(ge=1, le=2**32 - 1)]
Mtu = Annotated[int, Meta(ge=1, le=65535)]


def device_name(prefix: str, identifier: str) -> str:
    return f"{prefix}-{identifier}"[: constants.LINUX_DEV_LEN]


def is_port(device: str) -> bool:
    """Whether the device is a Neutron port of ours, rather than a veth between our namespaces."""
    return device[2:3] == "-" and DEVICE.fullmatch(device) is not None


def outer_name(device: str) -> str:
    """The host's end of a port that is a veth pair."""
    return f"tap{device[3:]}"


def selectors_of(rule: Any) -> str:
    """A wanted or a present policy rule's selectors but for the source, as `ip rule` shows them."""
    words = (("to {}", rule.destination), ("iif {}", rule.incoming), ("fwmark {:#x}", rule.mark))
    return "".join(f" {form.format(value)}" for form, value in words if value)


class PluggedPort(Value, frozen=True):
    """A Neutron port, plugged by the interface driver."""

    device: DeviceName
    id: Uuid
    network_id: Uuid
    mac: Mac
    mtu: Mtu | None = None


class Address(Value, frozen=True):
    device: DeviceName
    cidr: Cidr

    def __str__(self) -> str:
        return f"{self.cidr} dev {self.device}"


class Hop(Value, frozen=True):
    """On-link if `via` is None. With `to_peer`, through the link-local address of the veth's other end."""

    device: DeviceName
    via: IP | None = None
    to_peer: bool = False

    def __str__(self) -> str:
        via = "peer" if self.to_peer else self.via
        return f"via {via} dev {self.device}" if via else f"dev {self.device}"


class Route(Value, frozen=True):
    destination: Cidr
    hops: Annotated[tuple[Hop, ...], Meta(min_length=1)]
    table: U32 = MAIN_TABLE
    # What the router's own packets come from, if not the device's address.
    source: IP | None = None

    def __str__(self) -> str:
        table = "" if self.table == MAIN_TABLE else f" table {self.table}"
        source = f" src {self.source}" if self.source else ""
        return f"{self.destination} {', '.join(map(str, self.hops))}{source}{table}"


class Rule(Value, frozen=True):
    """A policy rule. Without a priority, any of FLOATING_PRIORITIES will do."""

    version: Version
    table: U32
    priority: U32 | None = None
    source: Cidr | None = None
    incoming: RuleDevice | None = None
    destination: Cidr | None = None
    # Within ROUTER_MARKS.
    mark: U32 | None = None

    def __str__(self) -> str:
        source, priority = self.source or f"all (IPv{self.version})", f" priority {self.priority}"
        return f"from {source}{selectors_of(self)} lookup {self.table}{priority if self.priority else ''}"


class NeighbourEntry(Value, frozen=True):
    """A permanent entry. Without a MAC, it has that of the veth's other end."""

    device: DeviceName
    ip: IP
    mac: Mac | None = None
    # Other ports that may have this virtual IP. An entry that leads to one of them stays.
    alternatives: tuple[Mac, ...] = ()

    def __str__(self) -> str:
        return f"{self.ip} lladdr {self.mac or 'peer'} dev {self.device}"


class ProxiedAddress(Value, frozen=True):
    """An address that the device answers for by proxy ARP or NDP, and announces when it is new."""

    device: DeviceName
    ip: IP

    def __str__(self) -> str:
        return f"{self.ip} dev {self.device}"


class Layout(Value, frozen=True):
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    rules: tuple[Rule, ...] = ()
    neighbours: tuple[NeighbourEntry, ...] = ()
    # Devices whose neighbours are not known in full: none of their entries is removed.
    open_neighbours: tuple[DeviceName, ...] = ()
    # None: unknown, so keep what is there.
    ndp_proxies: tuple[ProxiedAddress, ...] | None = ()


class Vrrp(Value, frozen=True):
    """An HA member. The one that holds `primary_address` holds `addresses` and `routes` too."""

    device: DeviceName
    own_address: IP
    vr_id: Annotated[int, Meta(ge=1, le=255)]
    priority: Annotated[int, Meta(ge=1, le=254)]
    primary_address: Cidr
    # False until the L2 agent has wired the port: a member that cannot hear its peers would take over.
    may_start: bool
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    # The next hops that the health check pings.
    gateways: tuple[Address, ...] = ()
    # It asks for their MACs instead: on a fabric, the answer to a ping can go to another host.
    checks_by_arp: bool = False
    # A DVR router's own addresses, which each host answers for by itself.
    distributed_addresses: tuple[IP, ...] = ()
    # The switch itself shows that the port is not wired. The dataplane sets this.
    on_dead_vlan: bool = False
