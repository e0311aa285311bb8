"""VPN services as neutron-vpnaas describes them, and their tunnels: exactly as the policies say, or none."""

import collections
import contextlib
import re
from collections.abc import Container, Iterable
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, field
from msgspec.structs import replace
from neutron_lib import constants

from l3agent.errors import MalformedInput, Unknown
from l3agent.features.vpn.state import MAX_VPN_PREFIX_PAIRS, Ike, Proposal, Tunnel
from l3agent.model.parsing import MAX_PER_ROUTER, MAX_ROUTERS, AgentObject, parse, parse_list
from l3agent.model.values import IP, Cidr, Label, LeftOut, Resource, Secret, Text, Uuid, Value, read_cidr
from l3agent.rpc.plugin_api import BatchCalls
from l3agent.rpc.transport import Method, NotSaved

PLUGIN_TOPIC = "ipsec_driver"
# The kind of resource, in `status` and the metrics.
CONNECTION = "VPN connection"
_Prefixes = Annotated[tuple[Text, ...], Meta(max_length=MAX_PER_ROUTER)]
_AES = re.compile(r"aes-(128|192|256)(?:-(ctr)|-([cg]cm)-(8|12|16))?")
_LONGEST = 2**31 - 1
_PRFS = {
    "sha1": "PRF_HMAC_SHA1",
    **{f"sha{n}": f"PRF_HMAC_SHA2_{n}" for n in (256, 384, 512)},
    "aes-xcbc": "PRF_AES128_XCBC",
    "aes-cmac": "PRF_AES128_CMAC",
}
_MODP = {2: 1024, 5: 1536, 14: 2048, 15: 3072, 16: 4096, 17: 6144, 18: 8192}
_SUBGROUPS = {22: (1024, 160), 23: (2048, 224), 24: (2048, 256)}
_ECP, _BRAINPOOL = {19: 256, 20: 384, 21: 521, 25: 192, 26: 224}, {27: 224, 28: 256, 29: 384, 30: 512}
# The peer's half of `restart-by-peer` is not ours to see to.
_DPD_ACTIONS: dict[str, Literal["clear", "trap", "restart"]] = {
    "clear": "clear",
    "disabled": "clear",
    "hold": "trap",
    "restart": "restart",
    "restart-by-peer": "restart",
}


class AgentDisabled(Unknown):
    """The server lists no VPN service for a disabled agent, whatever its routers have."""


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


class ConnectionSettings(Value, frozen=True):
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
    return tuple(sorted({cidr.network for cidr in map(read_cidr, texts) if cidr}))


class Connection(_Outline, frozen=True, kw_only=True):
    # Either of these is None.
    settings: ConnectionSettings | None
    why_invalid: str | None = field(name="objection")

    @property
    def resource(self) -> Resource:
        return Resource(CONNECTION, self.id)

    @property
    def local_prefixes(self) -> tuple[Cidr, ...]:
        return _prefixes(self.local_cidrs)

    @property
    def peer_prefixes(self) -> tuple[Cidr, ...]:
        return _prefixes(self.peer_cidrs)

    @property
    def pair_count(self) -> int:
        return len(self.local_cidrs) * len(self.peer_cidrs)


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
        return Connection(**fields, settings=parse(raw, ConnectionSettings, "its settings"), why_invalid=None)
    except MalformedInput as error:
        return Connection(**fields, settings=None, why_invalid=str(error))


def _by_router(reply: object) -> dict[str, list[object]]:
    """Each router's services are parsed alone, so that a bad one harms no other."""
    found = collections.defaultdict(list)
    for raw in parse_list(reply, "VPN services", MAX_ROUTERS):
        found[parse(raw, _Located, "VPN service").router_id].append(raw)
    return dict(found)


def _service(raw: object) -> Service:
    found = parse(raw, _RawService, "VPN service")
    connections = (_connection(each, f"VPN service {found.id}") for each in found.ipsec_site_connections)
    return Service(
        found.id, found.status, found.admin_state_up, tuple(sorted(connections, key=lambda c: c.id))
    )


def l3_agent(calls: BatchCalls, host: str) -> AgentObject | None:
    return next(iter(calls.pull_all(AgentObject, host=[host], agent_type=[constants.AGENT_TYPE_L3])), None)


def _on_host(calls: BatchCalls, host: str) -> dict[str, list[object]]:
    method = Method("get_vpn_services_on_host", topic=PLUGIN_TOPIC)
    if found := _by_router(calls.api.call(method, host=host)):
        return found
    with contextlib.suppress(NotSaved):
        if (agent := l3_agent(calls, host)) and not agent.admin_state_up:
            raise AgentDisabled(f"the agent on {host} is disabled, so the server hides its routers' VPNs")
    # The agent may have been enabled just now.
    return _by_router(calls.api.call(method, host=host))


def of_router(calls: BatchCalls, host: str, router_id: str) -> Services:
    """The services of a router that is scheduled to this host. A batch asks once for each host."""
    found = calls.once((PLUGIN_TOPIC, host), lambda: _on_host(calls, host))
    return tuple(sorted(map(_service, found.get(router_id, ())), key=lambda each: each.id))


class Unusable(Exception):
    """The text says why."""


class _Algorithm(NamedTuple):
    # In a proposal, and in charon's list of what it implements.
    keyword: str
    name: str


_INTEGRITY = {
    "sha1": _Algorithm("sha1", "HMAC_SHA1_96"),
    **{f"sha{n}": _Algorithm(f"sha{n}", f"HMAC_SHA2_{n}_{n // 2}") for n in (256, 384, 512)},
    "aes-xcbc": _Algorithm("aesxcbc", "AES_XCBC_96"),
    "aes-cmac": _Algorithm("aescmac", "AES_CMAC_96"),
}
_GROUPS = {
    **{f"group{n}": _Algorithm(f"modp{bits}", f"MODP_{bits}") for n, bits in _MODP.items()},
    **{f"group{n}": _Algorithm(f"modp{a}s{b}", f"MODP_{a}_{b}") for n, (a, b) in _SUBGROUPS.items()},
    **{f"group{n}": _Algorithm(f"ecp{bits}", f"ECP_{bits}") for n, bits in _ECP.items()},
    **{f"group{n}": _Algorithm(f"ecp{bits}bp", f"ECP_{bits}_BP") for n, bits in _BRAINPOOL.items()},
    "group31": _Algorithm("curve25519", "CURVE_25519"),
}


def _cipher(text: str) -> _Algorithm:
    if text == "3des":
        return _Algorithm("3des", "3DES_CBC")
    if not (found := _AES.fullmatch(text)):
        raise Unusable(f"the cipher {text!a:.40} is unknown")
    bits, counter, combined, tag = found.groups("")
    name = f"AES_{counter or combined or 'cbc'}_{tag}".upper().rstrip("_")
    return _Algorithm(f"aes{bits}{counter}{combined}{tag}", f"{name}-{bits}")


def _algorithms(policy: Policy) -> tuple[_Algorithm, _Algorithm, _Algorithm]:
    for text, known in ((policy.auth_algorithm, _INTEGRITY), (policy.pfs, _GROUPS)):
        if text not in known:
            raise Unusable(f"the algorithm {text!a:.40} is unknown")
    return _cipher(policy.encryption_algorithm), _INTEGRITY[policy.auth_algorithm], _GROUPS[policy.pfs]


def _authenticates_too(cipher: _Algorithm) -> bool:
    return "cm" in cipher.keyword


def _proposal(*algorithms: _Algorithm, implied: Iterable[str] = ()) -> Proposal:
    """The last of `algorithms` is the group."""
    names = (*(each.name for each in algorithms), *implied)
    return Proposal("-".join(each.keyword for each in algorithms), names, algorithms[-1].name)


def _ike_proposal(policy: Policy) -> Proposal:
    cipher, integrity, group = _algorithms(policy)
    if _authenticates_too(cipher) and policy.ike_version != "v2":
        raise Unusable("CCM and GCM in an IKE policy need IKEv2")
    return _proposal(cipher, integrity, group, implied=[_PRFS[policy.auth_algorithm]])


def _child_proposal(policy: Policy) -> Proposal:
    if policy.transform_protocol not in ("esp", "ah"):
        raise Unusable("strongSwan cannot combine AH and ESP")
    if policy.encapsulation_mode != "tunnel":
        raise Unusable("transport mode cannot carry the packets of hosts behind a router")
    cipher, integrity, group = _algorithms(policy)
    if policy.transform_protocol == "ah":
        return _proposal(integrity, group)
    return _proposal(cipher, group) if _authenticates_too(cipher) else _proposal(cipher, integrity, group)


def _seconds(value: int) -> int:
    return min(max(value, 0), _LONGEST)


def _lifetime(policy: Policy) -> int:
    if policy.lifetime_units != "seconds":
        raise Unusable("a lifetime must be in seconds")
    return _seconds(policy.lifetime_value)


def _addresses(settings: ConnectionSettings, gateway: Container[IP]) -> tuple[IP, IP]:
    try:
        peer = IP(settings.peer_address)
    except ValueError as error:
        raise Unusable(f"its peer: {error}") from None
    try:
        local = IP(settings.external_ip or "")
    except ValueError:
        raise Unusable(f"its service has no IPv{peer.version} address") from None
    if local not in gateway:
        raise Unusable(f"the gateway no longer has the service's address {local}: make the service anew")
    return local, peer


def _ike(settings: ConnectionSettings, gateway: Container[IP]) -> Ike:
    policy, (local, peer) = settings.ikepolicy, _addresses(settings, gateway)
    is_v2 = policy.ike_version == "v2"
    timeout = 0 if settings.dpd_action == "disabled" else _seconds(settings.dpd_timeout)
    return Ike(
        2 if is_v2 else 1,
        local,
        peer,
        settings.local_id or Label(local),
        settings.peer_id,
        settings.psk,
        _ike_proposal(policy),
        _lifetime(policy),
        aggressive=not is_v2 and policy.phase1_negotiation_mode == "aggressive",
        # The other half of the timeout is for repeating a probe that gets no answer.
        dpd_interval=timeout and max(min(settings.dpd_interval, timeout // 2), 1),
        dpd_timeout=timeout,
    )


def _tunnel(connection: Connection, gateway: Container[IP]) -> Tunnel:
    if (settings := connection.settings) is None:
        raise Unusable(connection.why_invalid)
    local, peer = connection.local_prefixes, connection.peer_prefixes
    if not (local and peer) or len({prefix.version for prefix in (*local, *peer)}) > 1:
        raise Unusable("its prefixes are not of one family")
    if settings.dpd_action not in _DPD_ACTIONS:
        raise Unusable(f"the DPD action {settings.dpd_action!a:.40} is unknown")
    initiates = settings.initiator != "response-only"
    return Tunnel(
        connection.id,
        _ike(settings, gateway),
        "ah" if settings.ipsecpolicy.transform_protocol == "ah" else "esp",
        _child_proposal(settings.ipsecpolicy),
        _lifetime(settings.ipsecpolicy),
        local,
        peer,
        initiates,
        _DPD_ACTIONS[settings.dpd_action] if initiates else "clear",
    )


def _as_a_responder_sees(ike: Ike) -> Ike:
    """What a responder picks a connection by: addresses, ids, mode, and with IKEv2 the proposal."""
    proposal = ike.proposal if ike.version == 2 else Proposal("", (), "")
    return replace(ike, proposal=proposal, lifetime=0, dpd_interval=0, dpd_timeout=0)


def _shared(one: Ike, other: Ike) -> Ike:
    """Connections that a responder cannot tell apart share an IKE SA, with the shortest of their timers."""
    if one.proposal != other.proposal:
        raise Unusable("with IKEv1, all connections to one peer need the same IKE algorithms")
    timers = {
        name: min(filter(None, (getattr(one, name), getattr(other, name))), default=0)
        for name in ("lifetime", "dpd_interval", "dpd_timeout")
    }
    return replace(one, **timers)


def decide(connections: Iterable[Connection], gateway: Container[IP]) -> tuple[list[Tunnel], list[LeftOut]]:
    """The tunnels for a router's enabled connections, and why any gets none.

    Where two cannot both work, the one that works already goes first.
    """
    tunnels, left_out, room = [], [], MAX_VPN_PREFIX_PAIRS
    keys: dict[tuple[str, str], str | None] = {}
    ikes: dict[Ike, Ike] = {}
    for each in sorted(connections, key=lambda c: (c.status != "ACTIVE", c.status != "DOWN", c.pair_count)):
        try:
            if each.pair_count > room:
                raise Unusable(f"a router's tunnels can have {MAX_VPN_PREFIX_PAIRS} pairs of prefixes")
            tunnel = _tunnel(each, gateway)
            ike, seen = tunnel.ike, _as_a_responder_sees(tunnel.ike)
            if keys.setdefault((ike.local_id, ike.peer_id), ike.key) != ike.key:
                raise Unusable("another connection has the same two ids, and another key")
            ikes[seen] = _shared(ikes.get(seen, ike), ike)
        except Unusable as reason:
            left_out.append(each.resource.left_out(str(reason)))
        else:
            tunnels.append(tunnel)
            room -= each.pair_count
    shared = (replace(tunnel, ike=ikes[_as_a_responder_sees(tunnel.ike)]) for tunnel in tunnels)
    return sorted(shared, key=lambda tunnel: tunnel.id), sorted(left_out, key=lambda item: item.id)
