"""A leaf-spine fabric of two racks, which takes the place of the hosts' flat external network."""

import contextlib
import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lab import bgp, fabric
from lab.fabric import OUTSIDE_IPV4, OUTSIDE_IPV6
from lab.hosts import HOSTS, Host
from lab.namespaces import Machine, Netns
from lab.waiting import wait_equal

Wiring = Literal["routed", "segments"]

# It has OUTSIDE_IPV4 and OUTSIDE_IPV6, behind the spine.
WORLD = Netns.named("lab-world")
RACKS = (1, 2)
DEVICE = "br-ex"

# The external subnets that are in no rack. Each has its gateway at the first address.
PUBLIC = ("203.0.113.0/24", "2001:db8:e::/64")
# Those of each rack's segment. The leaf has the first address, and the hosts are below the 64th.
SEGMENTS = {1: ("198.51.100.0/25", "2001:db8:e1::/64"), 2: ("198.51.100.128/25", "2001:db8:e2::/64")}
# For tenant subnets in the external network's address scope.
SCOPED = ("198.18.0.0/16", "2001:db8:100::/40")

_SPINE_AS = 65100
_FAMILIES = {4: "ip", 6: "ipv6"}
_ROUTER = {
    "net/ipv4/ip_forward": 1,
    "net/ipv6/conf/all/forwarding": 1,
    "net/ipv4/fib_multipath_hash_policy": 1,
    "net/ipv6/fib_multipath_hash_policy": 1,
    "net/ipv4/conf/all/send_redirects": 0,
    "net/ipv4/conf/all/rp_filter": 0,
}
_ROUTED_HOST = _ROUTER | {
    f"net/ipv4/conf/{DEVICE}/send_redirects": 0,
    f"net/ipv4/conf/{DEVICE}/rp_filter": 0,
    f"net/ipv4/neigh/{DEVICE}/proxy_delay": 0,
    f"net/ipv6/neigh/{DEVICE}/proxy_delay": 0,
    "net/ipv6/conf/all/proxy_ndp": 1,
    f"net/ipv6/conf/{DEVICE}/proxy_ndp": 1,
}
# The leaves' addresses in the files of etc/bgp, for each uplink.
_EXAMPLE_PEERS = (("10.0.1.0", "fd00:1::1"), ("10.0.2.0", "fd00:2::1"))
_EXAMPLE_ROUTER_ID = "10.0.0.1"


def _nth(cidr: str, number: int) -> str:
    prefix = ipaddress.ip_network(cidr)
    return f"{prefix[number]}/{prefix.prefixlen}"


def bare(address: str) -> str:
    return address.partition("/")[0]


def _version(address: str) -> int:
    return 6 if ":" in address else 4


@dataclass(frozen=True)
class Link:
    """A cable. Each end has a device, and an address of each family with its prefix length."""

    upper_device: str
    lower_device: str
    upper: tuple[str, ...]
    lower: tuple[str, ...]

    @classmethod
    def numbered(cls, upper_device: str, lower_device: str, group: int, number: int) -> "Link":
        ipv4, ipv6 = f"10.252.{group}.{2 * number}/31", f"fd00:252:{group}:{number}::/64"
        upper, lower = (_nth(ipv4, 0), _nth(ipv6, 1)), (_nth(ipv4, 1), _nth(ipv6, 2))
        return cls(upper_device, lower_device, upper, lower)

    def lay(self, upper: Netns, lower: Netns) -> None:
        upper.ip(f"link add {self.upper_device} type veth peer name {self.lower_device} netns {lower.path}")

    def connect(self, upper: Netns, lower: Netns) -> None:
        self.lay(upper, lower)
        _bring_up(upper, self.upper_device, self.upper)
        _bring_up(lower, self.lower_device, self.lower)


def _bring_up(netns: Netns, device: str, addresses: Sequence[str] = ()) -> None:
    netns.sysctl({f"net/ipv6/conf/{device}/accept_dad": 0})
    netns.ip(*(f"address add {address} dev {device}" for address in addresses), f"link set {device} up")


def _neighbour(address: str, *policy: str) -> list[str]:
    peer = f"neighbor {bare(address)}"
    return [
        *(f"{peer} {setting}" for setting in ("remote-as external", "bfd", "timers connect 1")),
        f"address-family ipv{_version(address)} unicast",
        *(f" {peer} {setting}" for setting in ("activate", *policy)),
        "exit-address-family",
    ]


def _switch_config(number: int, policy: Sequence[str], lines: Sequence[str]) -> str:
    """The spine is number 0, and a leaf has its rack's."""
    own = [f"bgp router-id 10.253.0.{number + 1}", "no bgp default ipv4-unicast", *lines]
    router = [f"router bgp {_SPINE_AS + number}", *(f" {line}" for line in own)]
    return "\n".join(["frr defaults datacenter", *policy, *router, ""])


def _leaf_policy() -> Iterator[str]:
    for (version, word), public, scoped in zip(_FAMILIES.items(), PUBLIC, SCOPED, strict=True):
        everything, longest = ("0.0.0.0/0", 32) if version == 4 else ("::/0", 128)
        yield f"{word} prefix-list default permit {everything}"
        yield from (f"{word} prefix-list cloud permit {prefix} le {longest}" for prefix in (public, scoped))
    # On a segment, FRR on a host adds its own link-local address to the holder's.
    yield from ("route-map holder permit 10", " set ipv6 next-hop prefer-global", "exit")


@dataclass(frozen=True)
class Seat:
    """A host's place in the fabric."""

    rack: int
    daemon: bgp.Daemon


class Racks:
    """The world, a spine, a leaf for each rack, and the hosts' uplinks. All switches run FRR."""

    def __init__(self, directory: Path, wiring: Wiring, seats: Mapping[Host, Seat]) -> None:
        self.wiring = wiring
        self.hosts = {host.name: host for host in seats}
        self.seats = {host.name: seat for host, seat in seats.items()}
        self.spine = Machine(directory, "spine")
        self.leaves = {rack: Machine(directory, f"leaf{rack}") for rack in RACKS}
        self.trunks = {rack: Link.numbered(f"leaf{rack}", "spine", 0, rack) for rack in RACKS}
        self.uplinks = {name: self._uplinks(name) for name in self.hosts}
        self._undo = contextlib.ExitStack()

    def _uplinks(self, name: str) -> list[Link]:
        octet = HOSTS[name][0]
        if self.wiring == "routed":
            return [Link.numbered(f"{name}-{number}", f"uplink{number}", octet, number) for number in (1, 2)]
        subnets = SEGMENTS[self.seats[name].rack]
        upper, lower = (tuple(_nth(cidr, number) for cidr in subnets) for number in (1, octet))
        return [Link(f"{name}-1", "uplink1", upper, lower)]

    def leaf(self, host: str) -> Machine:
        return self.leaves[self.seats[host].rack]

    def build(self) -> None:
        """Move the hosts' br-ex to the fabric, and start the daemons. `dismantle` undoes what was done."""
        self._build_switches()
        for name, host in self.hosts.items():
            host.vsctl("del-port br-ex ext")
            self._undo.callback(host.vsctl, "add-port br-ex ext")
            self._undo.callback(host.netns.ip, f"address flush dev {DEVICE}", f"link set {DEVICE} down")
            if self.wiring == "routed":
                self._wire_routed(host, self.leaf(name).netns)
            else:
                self._wire_segment(host, self.leaf(name).netns)
        configs: dict[Machine, tuple[bgp.Daemon, str]] = {self.spine: ("frr", self._spine_config())}
        configs |= {leaf: ("frr", self._leaf_config(rack)) for rack, leaf in self.leaves.items()}
        for name, host in self.hosts.items():
            configs[host] = self.seats[name].daemon, self._host_config(name)
        for machine in configs:
            self._undo.callback(bgp.stop, machine)
        with ThreadPoolExecutor(len(configs)) as pool:
            list(pool.map(lambda machine: bgp.start(machine, *configs[machine]), configs))

    def dismantle(self) -> None:
        self._undo.close()

    def _build_switches(self) -> None:
        for switch in (self.spine, *self.leaves.values()):
            switch.boot()
            self._undo.callback(switch.shut_down)
            switch.netns.sysctl(_ROUTER | {"net/ipv4/conf/default/send_redirects": 0})
        Netns.create(WORLD.path.name)
        self._undo.callback(WORLD.delete)
        addresses = (f"{OUTSIDE_IPV4}/24", f"{OUTSIDE_IPV6}/64")
        border = Link("world", "spine", ("192.0.2.1/24", "2001:db8:f::1/64"), addresses)
        border.connect(self.spine.netns, WORLD)
        WORLD.ip(*(f"route add default via {bare(address)}" for address in border.upper))
        # An address that nobody announces gets no error, which could end a connection during a move.
        self.spine.netns.ip(*(f"route add blackhole {prefix}" for prefix in (*PUBLIC, *SCOPED)))
        for rack, leaf in self.leaves.items():
            self.trunks[rack].connect(self.spine.netns, leaf.netns)
            if self.wiring == "segments":
                leaf.netns.ip("link add name segment type bridge mcast_snooping 0")
                _bring_up(leaf.netns, "segment", [_nth(cidr, 1) for cidr in SEGMENTS[rack]])

    def _wire_routed(self, host: Host, leaf: Netns) -> None:
        before = {key: host.run("cat", f"/proc/sys/{key}") for key in _ROUTED_HOST}
        self._undo.callback(host.netns.sysctl, before)
        host.netns.sysctl(_ROUTED_HOST)
        for link in self.uplinks[host.name]:
            link.connect(leaf, host.netns)
            self._undo.callback(leaf.ip, f"link delete {link.upper_device}")
        _bring_up(host.netns, DEVICE)
        host.netns.ip(*(f"neighbour add proxy {bare(_nth(cidr, 1))} dev {DEVICE}" for cidr in PUBLIC))

    def _wire_segment(self, host: Host, leaf: Netns) -> None:
        (link,) = self.uplinks[host.name]
        link.lay(leaf, host.netns)
        self._undo.callback(leaf.ip, f"link delete {link.upper_device}")
        leaf.ip(f"link set {link.upper_device} master segment up")
        # Userspace Open vSwitch does not fill in checksums.
        leaf.run("ethtool", "-K", link.upper_device, "tx", "off")
        host.silence(link.lower_device)
        host.netns.ip(f"link set {link.lower_device} up")
        host.vsctl(f"add-port {DEVICE} {link.lower_device}")
        self._undo.callback(host.vsctl, f"del-port {DEVICE} {link.lower_device}")
        _bring_up(host.netns, DEVICE, link.lower)

    def _spine_config(self) -> str:
        peers = (address for trunk in self.trunks.values() for address in trunk.lower)
        return _switch_config(
            0, [], [line for peer in peers for line in _neighbour(peer, "default-originate")]
        )

    def _leaf_config(self, rack: int) -> str:
        lines = [line for address in self.trunks[rack].upper for line in _neighbour(address)]
        for address, name in self._peers().items():
            if self.seats[name].rack == rack:
                policy = ["prefix-list cloud in", "prefix-list default out"]
                if self.wiring == "segments" and _version(address) == 6:
                    policy.append("route-map holder in")
                lines += _neighbour(address, *policy)
        for version in _FAMILIES:
            lines += [
                f"address-family ipv{version} unicast",
                " redistribute connected",
                "exit-address-family",
            ]
        return _switch_config(rack, list(_leaf_policy()), lines)

    def _host_config(self, name: str) -> str:
        values: dict[str, str | None] = {example: None for pair in _EXAMPLE_PEERS for example in pair}
        for examples, link in zip(_EXAMPLE_PEERS, self.uplinks[name], strict=False):
            values.update(zip(examples, map(bare, link.upper), strict=True))
        values[_EXAMPLE_ROUTER_ID] = bare(self.uplinks[name][0].lower[0])
        return bgp.shipped_config(self.seats[name].daemon, values)

    def _peers(self) -> dict[str, str]:
        """The hosts' names, by the addresses from which they peer."""
        links = ((name, link) for name, links in self.uplinks.items() for link in links)
        return {bare(address): name for name, link in links for address in link.lower}

    def default_hops(self, host: str) -> set[str]:
        """The next hops of a host's default routes, each as its device and IP version."""
        return {
            f"{hop['dev']} IPv{version}"
            for version in _FAMILIES
            for route in self.hosts[host].netns.show(f"-{version} route show default")
            for hop in route.get("nexthops", [route])
        }

    def wait_converged(self) -> None:
        """Until BFD watches every session of a leaf, and each host has a default route by each uplink."""
        for rack, leaf in self.leaves.items():
            peers = {address for address, name in self._peers().items() if self.seats[name].rack == rack}
            peers.update(map(bare, self.trunks[rack].upper))

            def watched(leaf: Machine = leaf) -> set[str]:
                return {each["peer"] for each in bgp.show(leaf, "bfd peers") if each["status"] == "up"}

            wait_equal(peers, watched, f"the BFD sessions of {leaf.name}")
        for name, links in self.uplinks.items():
            devices = [link.lower_device for link in links] if self.wiring == "routed" else [DEVICE]
            hops = {f"{device} IPv{version}" for device in devices for version in _FAMILIES}

            def found(name: str = name) -> set[str]:
                return self.default_hops(name)

            wait_equal(hops, found, f"the default routes of {name}")

    def announced(self) -> dict[str, set[str]]:
        """By prefix: the hosts from which a leaf has it. A host route has no length."""
        found: dict[str, set[str]] = {}
        peers = self._peers()
        for leaf in self.leaves.values():
            for version in _FAMILIES:
                for prefix, paths in bgp.show(leaf, f"bgp ipv{version} unicast").get("routes", {}).items():
                    if hosts := {peers[path["peerId"]] for path in paths if path["peerId"] in peers}:
                        name = prefix.removesuffix("/32" if version == 4 else "/128")
                        found.setdefault(name, set()).update(hosts)
        return found

    def silenced(self, host: str, *uplinks: int) -> contextlib.AbstractContextManager[None]:
        """Have these uplinks, counted from 1, lose every frame. They keep their carrier: BFD must notice."""
        return fabric.silenced(self.leaf(host).netns, host, (f"{host}-{number}" for number in uplinks))

    @contextlib.contextmanager
    def sessions_down(self, host: str) -> Iterator[None]:
        """Have its leaf shut down the BGP sessions with this host."""
        peers = [address for address, name in self._peers().items() if name == host]

        def configure(prefix: str) -> None:
            lines = ["configure", "router bgp", *(f"{prefix}neighbor {peer} shutdown" for peer in peers)]
            self.leaf(host).run("vtysh", *(f"--command={line}" for line in lines))

        configure("")
        try:
            yield
        finally:
            configure("no ")
