"""Neutron's resources, as mutable objects that describe themselves in the server's shapes."""

import ipaddress
import itertools
import uuid
from dataclasses import dataclass, field

from l3agent.model.components import NamespaceId

_macs = itertools.count(1)
NEEDS_BINDING = "FLOATING_IP_HOST_NEEDS_BINDING"


def new_id():
    return str(uuid.uuid4())


@dataclass(eq=False)
class Subnet:
    cidr: str
    gateway_ip: str | None = ""
    ipv6_ra_mode: str | None = None
    dns_nameservers: list = field(default_factory=list)
    id: str = field(default_factory=new_id)
    first_free: int = 10
    segment_id: str | None = None

    def __post_init__(self):
        self.range = ipaddress.ip_network(self.cidr)
        self.version = self.range.version
        self.first = str(self.range[1])
        if self.gateway_ip == "":
            self.gateway_ip = self.first
        self._free = itertools.count(self.first_free)

    def allocate(self):
        return str(self.range[next(self._free)])

    def describe(self):
        keys = ("id", "cidr", "gateway_ip", "ipv6_ra_mode", "dns_nameservers")
        return {key: getattr(self, key) for key in keys} | {"subnetpool_id": None}


@dataclass(eq=False)
class Network:
    subnets: list
    mtu: int = 1500
    # Address scope ids by IP version.
    scopes: dict = field(default_factory=dict)
    id: str = field(default_factory=new_id)

    def port(self, owner, host=None, *, gateway=False):
        """A port on the first subnet of each family; a gateway has every subnet's first address."""
        chosen = {subnet.version: subnet for subnet in reversed(self.subnets)}.values()
        subnets = self.subnets if gateway else sorted(chosen, key=lambda subnet: subnet.version)
        return Port(self, {s.first if gateway else s.allocate(): s for s in subnets}, owner, host)


@dataclass(eq=False)
class Port:
    network: Network
    # Subnets by address.
    fixed_ips: dict
    owner: str
    host: str | None = None
    migrating_to: str | None = None
    status: str = "ACTIVE"
    admin_state_up: bool = True
    vif_type: str = "ovs"
    created_at: str = "2020-01-01T00:00:00Z"
    address_pairs: list = field(default_factory=list)
    project_id: str = "project"
    id: str = field(default_factory=new_id)
    mac: str = field(default_factory=lambda: "fa:16:3e:" + next(_macs).to_bytes(3).hex(":"))

    def address(self, version):
        return next(ip for ip, subnet in self.fixed_ips.items() if subnet.version == version)

    ipv4 = property(lambda self: self.address(4))
    ipv6 = property(lambda self: self.address(6))

    def device(self, prefix):
        return f"{prefix}-{self.id}"[:14]

    def describe(self):
        own = list(self.fixed_ips.values())
        others = [subnet for subnet in self.network.subnets if subnet not in own]
        if own and self.owner == "network:router_gateway":
            others = [subnet for subnet in others if subnet.segment_id == own[0].segment_id]
        return {
            "id": self.id,
            "network_id": self.network.id,
            "mac_address": self.mac,
            "device_owner": self.owner,
            "admin_state_up": self.admin_state_up,
            "status": self.status,
            "mtu": self.network.mtu,
            "created_at": self.created_at,
            "fixed_ips": [
                {"ip_address": ip, "subnet_id": subnet.id, "prefixlen": subnet.range.prefixlen}
                for ip, subnet in self.fixed_ips.items()
            ],
            "subnets": [subnet.describe() for subnet in own],
            "extra_subnets": [subnet.describe() for subnet in others],
            "address_scopes": {str(version): self.network.scopes.get(version) for version in (4, 6)},
            "allowed_address_pairs": [
                pair if isinstance(pair, dict) else {"ip_address": pair, "mac_address": self.mac}
                for pair in self.address_pairs
            ],
        }


@dataclass(eq=False)
class FloatingIP:
    address: str
    # None for one that port forwardings use.
    port: Port | None = None
    qos_policy_id: str | None = None
    status: str = "DOWN"
    id: str = field(default_factory=new_id)

    def describe(self):
        return {
            "id": self.id,
            "floating_ip_address": self.address,
            "fixed_ip_address": self.port and self.port.ipv4,
            "fixed_ip_address_scope": self.port and self.port.network.scopes.get(4),
            "port_id": self.port and self.port.id,
            "project_id": self.port.project_id if self.port else "project",
            "status": self.status,
            "qos_policy_id": self.qos_policy_id,
        }


@dataclass(eq=False)
class Router:
    # The names of the hosts that it is scheduled to.
    hosts: list
    distributed: bool = False
    ha: bool = False
    name: str = "router"
    admin_state_up: bool = True
    enable_snat: bool = True
    enable_ndp_proxy: bool = False
    qos_policy_id: str | None = None
    gateway: Port | None = None
    interfaces: list = field(default_factory=list)
    # By the id of the interface.
    snat_ports: dict = field(default_factory=dict)
    # By host name.
    ha_ports: dict = field(default_factory=dict)
    ha_states: dict = field(default_factory=dict)
    # The host that last reported itself active.
    bound_to: str | None = None
    vr_id: int = 1
    floating_ips: list = field(default_factory=list)
    # Pairs of destination and next hop.
    routes: list = field(default_factory=list)
    # Keys that replace the reply's, to send what no server would.
    overrides: dict = field(default_factory=dict)
    id: str = field(default_factory=new_id)

    def set_gateway(self, network):
        self.gateway = network and network.port("network:router_gateway")
        return self.gateway

    def add_interface(self, network, *, gateway=True):
        port = network.port("network:router_interface", gateway=gateway)
        self.interfaces.append(port)
        self.snat_ports[port.id] = network.port("network:router_centralized_snat")
        return port

    def remove_interface(self, network):
        self.interfaces = [port for port in self.interfaces if port.network is not network]

    def add_floating_ip(self, target=None, subnet=None):
        """`target` is a port or a guest."""
        subnet = subnet or next(s for s in self.gateway.network.subnets if s.version == 4)
        self.floating_ips.append(FloatingIP(subnet.allocate(), getattr(target, "port", target)))
        return self.floating_ips[-1]

    @property
    def networks(self):
        return {port.network for port in self.interfaces}

    @property
    def active_snat_ports(self):
        return (
            [self.snat_ports[port.id] for port in self.interfaces]
            if self.distributed and self.gateway
            else []
        )

    qrouter = property(lambda self: NamespaceId.qrouter(self.id))
    snat = property(lambda self: NamespaceId.snat(self.id))
    # The namespace that has the gateway port.
    edge = property(lambda self: self.snat if self.distributed else self.qrouter)
