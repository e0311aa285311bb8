"""The wires between the lab's machines, and a stand-in for the world outside."""

import contextlib
import json
from collections.abc import Iterable, Iterator

from lab.namespaces import Netns

SWITCHES = Netns.named("lab-switches")
OUTSIDE = Netns.named("lab-outside")

# Hosts that no router has on a link: only a default route leads there.
OUTSIDE_IPV4 = "192.0.2.10"
OUTSIDE_IPV6 = "2001:db8:f::10"

NETWORKS = ("mgmt", "und", "ext")
GATEWAYS = ("203.0.113.1/24", "198.51.100.1/24", "198.18.0.1/16", "2001:db8:e::1/64")


def build() -> None:
    Netns.create(SWITCHES.path.name)
    SWITCHES.sysctl({"net/ipv6/conf/all/disable_ipv6": 1, "net/ipv6/conf/default/disable_ipv6": 1})
    SWITCHES.ip(*(f"link add name br-{name} up type bridge mcast_snooping 0" for name in NETWORKS))
    Netns.create(OUTSIDE.path.name)
    OUTSIDE.sysctl({"net/ipv6/conf/default/accept_dad": 0})
    wire("outside", OUTSIDE, "ext")
    OUTSIDE.ip(
        *(f"address add {gateway} dev ext" for gateway in GATEWAYS),
        *(f"address add {address} dev lo" for address in (OUTSIDE_IPV4, OUTSIDE_IPV6)),
    )


def wire(machine: str, netns: Netns, network: str) -> None:
    """Give a machine a device named after the network: `mgmt`, `und` (tunnels) or `ext`."""
    port = f"{machine}-{network}"
    SWITCHES.ip(
        f"link add {port} type veth peer name {network} netns {netns.path}",
        f"link set {port} master br-{network} up",
    )
    netns.ip(f"link set {network} up")
    # Userspace Open vSwitch does not fill in checksums.
    netns.run("ethtool", "-K", network, "tx", "off")
    SWITCHES.run("ethtool", "-K", port, "tx", "off")


def unwire(machine: str) -> None:
    """Those of a machine that has ended may be gone already."""
    for network in NETWORKS:
        SWITCHES.run("ip", "link", "delete", f"{machine}-{network}", check=False)


@contextlib.contextmanager
def silenced(netns: Netns, name: str, devices: Iterable[str], only: str = "") -> Iterator[None]:
    """Have these devices lose every frame, from the same moment on. They keep their carrier.

    With `only`, they lose just the frames that match this nftables expression.
    """
    table = f"table netdev silence-{name}"
    chains = "".join(
        f'chain {hook}{number} {{\ntype filter hook {hook} device "{device}" priority 0\n{only} drop\n}}\n'
        for number, device in enumerate(devices)
        for hook in ("ingress", "egress")
    )
    netns.run("nft", "--file", "-", stdin=f"{table} {{\n{chains}}}\n")
    try:
        yield
    finally:
        netns.run("nft", f"delete {table}")


def host_silenced(host: str) -> contextlib.AbstractContextManager[None]:
    return silenced(SWITCHES, host, (f"{host}-{network}" for network in NETWORKS))


def external_senders() -> dict[str, str]:
    """For each MAC address on the external network, the machine that last sent a frame from it."""
    entries = json.loads(SWITCHES.run("bridge", "-json", "fdb", "show", "br", "br-ext", "dynamic"))
    return {entry["mac"]: entry["ifname"].removesuffix("-ext") for entry in entries}
