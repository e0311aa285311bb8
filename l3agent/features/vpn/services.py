"""VPN services, as neutron-vpnaas describes them."""

import collections
from typing import Annotated, Any

from msgspec import Meta

from l3agent.errors import MalformedInput
from l3agent.model.left_out import Resource
from l3agent.model.parsing import MAX_PER_ROUTER, MAX_ROUTERS, parse, parse_list
from l3agent.model.router import PrefixPair
from l3agent.model.values import Cidr, Label, Secret, Text, Uuid, Value, read_cidr

_Prefixes = Annotated[tuple[Text, ...], Meta(max_length=MAX_PER_ROUTER)]


class Policy(Value, frozen=True):
    """An IKE policy, or an IPsec one."""

    encryption_algorithm: Text
    auth_algorithm: Text
    pfs: Text
    lifetime_value: int
    lifetime_units: Text = "seconds"
    ike_version: Text = "v1"
    phase1_negotiation_mode: Text = "main"
    transform_protocol: Text = "esp"
    encapsulation_mode: Text = "tunnel"


class _Outline(Value, frozen=True, kw_only=True):
    """What is needed of a connection even if the rest of it is of no use."""

    id: Uuid
    local_cidrs: _Prefixes
    peer_cidrs: _Prefixes
    name: Label | None = None
    status: Text = ""
    admin_state_up: bool = True


class Settings(Value, frozen=True):
    peer_address: Label
    peer_id: Label
    ikepolicy: Policy
    ipsecpolicy: Policy
    external_ip: Label | None = None
    local_id: Label | None = None
    # None in a snapshot, and in what is saved for a restart.
    psk: Secret | None = None
    mtu: int = 1500
    initiator: Text = "bi-directional"
    dpd_action: Text = "hold"
    dpd_interval: int = 30
    dpd_timeout: int = 120


def _prefixes(texts: tuple[str, ...]) -> tuple[Cidr, ...]:
    """In the server's order: with IKEv1, the stock agent's SA is for the first of each side."""
    return tuple(dict.fromkeys(cidr.network for cidr in map(read_cidr, texts) if cidr))


class Connection(_Outline, frozen=True, kw_only=True):
    # Either of these is None.
    settings: Settings | None
    objection: str | None

    @property
    def resource(self) -> Resource:
        return Resource("VPN connection", self.id)

    @property
    def local_prefixes(self) -> tuple[Cidr, ...]:
        return _prefixes(self.local_cidrs)

    @property
    def peer_prefixes(self) -> tuple[Cidr, ...]:
        return _prefixes(self.peer_cidrs)

    @property
    def pair_count(self) -> int:
        return len(self.local_cidrs) * len(self.peer_cidrs)

    def pairs(self) -> list[PrefixPair]:
        peers = self.peer_prefixes
        return [PrefixPair(a, b) for a in self.local_prefixes for b in peers if a.version == b.version]


class Service(Value, frozen=True):
    id: Uuid
    status: Text
    admin_state_up: bool
    connections: tuple[Connection, ...]


Services = tuple[Service, ...]


class _Located(Value, frozen=True):
    router_id: Text


class _RawService(Value, frozen=True):
    id: Uuid
    ipsec_site_connections: Annotated[list[Any], Meta(max_length=MAX_PER_ROUTER)]
    status: Text = ""
    admin_state_up: bool = True


def _connection(raw: object, what: str) -> Connection:
    outline = parse(raw, _Outline, what)
    fields = {name: getattr(outline, name) for name in outline.__struct_fields__}
    try:
        return Connection(**fields, settings=parse(raw, Settings, "its settings"), objection=None)
    except MalformedInput as error:
        return Connection(**fields, settings=None, objection=str(error))


def by_router(reply: object) -> dict[str, list[object]]:
    """Each router's services are parsed alone, so that a bad one harms no other."""
    found = collections.defaultdict(list)
    for raw in parse_list(reply, "VPN services", MAX_ROUTERS):
        found[parse(raw, _Located, "VPN service").router_id].append(raw)
    return dict(found)


def parse_service(raw: object) -> Service:
    found = parse(raw, _RawService, "VPN service")
    connections = (_connection(each, f"VPN service {found.id}") for each in found.ipsec_site_connections)
    return Service(
        found.id, found.status, found.admin_state_up, tuple(sorted(connections, key=lambda c: c.id))
    )
