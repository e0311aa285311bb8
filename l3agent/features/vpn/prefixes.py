"""Where a host learns each router's VPN prefixes, and the last that it has learnt. That outlasts a reboot."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace
from neutron_lib import constants

from l3agent.errors import L3AgentError, MalformedInput, Unknown, one_line
from l3agent.features.vpn import services
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.parsing import parse, plain
from l3agent.model.router import Router
from l3agent.model.values import Cidr, Text, Uuid, Value, encode_text, merged, read_cidr
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.saved import SavedReplies, SnapshotPart
from l3agent.rpc.transport import Method, NotSaved
from l3agent.state.feature_table import PrefixSets

LOG = logging.getLogger(__name__)
KEY = "_vpn_prefixes"
# The agents' own topic. One that listens on it says so in its heartbeat, under this key.
TOPIC, VERSION, SHARES_KEY = "l3agent_vpn", "1.0", "shares_vpn_prefixes"
_AGENT_TIMEOUT, _MOST_ASKED = 3, 3
_SERVICES, _PLUGINS = "get_vpn_services_on_host", "get_service_plugin_list"


class VpnPrefixes(Value, frozen=True):
    """The two sides of a VPN connection, in the tenant's notation. In saved routers 1, each is one text."""

    local: Text | tuple[Text, ...]
    peer: Text | tuple[Text, ...]


def listed_for(router: Router) -> tuple[VpnPrefixes, ...] | None:
    """The prefixes that came with the router, from the plugin or a snapshot. None says nothing."""
    return router.feature_fields.get(KEY)


def _read(texts: str | Iterable[str]) -> list[Cidr]:
    return list(filter(None, map(read_cidr, [texts] if isinstance(texts, str) else texts)))


class Guarded(Value, frozen=True):
    """What must not leave a router in the clear."""

    connections: tuple[VpnPrefixes, ...] = ()
    # The server has told of a change, and has not said what it is. There may be more prefixes than these.
    is_outdated: bool = False

    @classmethod
    def of(cls, connections: Iterable[VpnPrefixes]) -> "Guarded":
        """The connections' prefixes in one form, whichever source they come from."""
        return cls(
            tuple(VpnPrefixes(sets.local, sets.peer) for sets in cls(tuple(connections)).prefix_sets())
        )

    def prefix_sets(self) -> list[PrefixSets]:
        """One for each family, and for all the connections that have the same local prefixes."""
        peers: dict[tuple[Cidr, ...], list[Cidr]] = {}
        for connection in self.connections:
            local, peer = merged(_read(connection.local)), _read(connection.peer)
            for version in {prefix.version for prefix in local} & {prefix.version for prefix in peer}:
                own = tuple(prefix for prefix in local if prefix.version == version)
                peers.setdefault(own, []).extend(prefix for prefix in peer if prefix.version == version)
        return sorted(PrefixSets(local, merged(peer)) for local, peer in peers.items())


class _Record(Value, frozen=True):
    format: Literal[1]
    guarded: Guarded


class KnownPrefixes:
    """The last VPN prefixes learnt of each router, for any thread. After `load` they are kept on disk."""

    def __init__(self) -> None:
        self._lock, self._ticks = threading.Lock(), itertools.count(1)
        self._records: MutableMapping[str, str] = {}
        self._known: dict[str, Guarded] = {}
        # By router: when a message last named it, and its namespaces on this host.
        self._named_at: dict[str, int] = {}
        self._holders: dict[str, set[NamespaceId]] = {}

    def load(self, records: MutableMapping[str, str]) -> None:
        self._records = records
        for router_id in list(records):
            try:
                raw = msgspec.json.decode(records.get(router_id, ""))
                self._known[router_id] = parse(raw, _Record, "its record").guarded
            except (MalformedInput, msgspec.DecodeError, RecursionError) as error:
                LOG.warning("Ignored the saved VPN prefixes of router %s: %s", router_id, error)

    def _store(self, router_id: str, guarded: Guarded) -> None:
        if self._known.get(router_id) != guarded:
            self._known[router_id] = guarded
            self._records[router_id] = msgspec.json.encode(_Record(1, guarded), enc_hook=encode_text).decode()

    def now(self) -> int:
        """A number that orders the beginnings of fetches and the messages."""
        return next(self._ticks)

    def get(self, router_id: str) -> Guarded | None:
        return self._known.get(router_id)

    def learn(self, router_id: str, guarded: Guarded, asked_at: int) -> None:
        """Take in an answer, unless a message has outdated it. The fetch that follows that will."""
        with self._lock:
            if asked_at > self._named_at.get(router_id, 0):
                self._store(router_id, guarded)

    def outdate(self, router_id: str) -> None:
        """The server says that the router's VPN has changed."""
        with self._lock:
            self._named_at[router_id] = self.now()
            last = self._known.get(router_id, Guarded())
            if self._holders.get(router_id) or router_id in self._records:
                self._store(router_id, replace(last, is_outdated=True))
            else:
                # It may be on its way here. After a restart, a router without a record is unknown anyway.
                self._known[router_id] = replace(last, is_outdated=True)

    def hear(self, router_id: str, guarded: Guarded) -> None:
        """Another agent says what the router has now. Most such routers are not on this host."""
        with self._lock:
            if router_id in self._holders or router_id in self._known:
                self._named_at[router_id] = self.now()
                self._store(router_id, guarded)

    def hold(self, name: NamespaceId) -> None:
        with self._lock:
            self._holders.setdefault(name.owner_id, set()).add(name)

    def release(self, name: NamespaceId) -> None:
        """Forget a router with its last namespace: nobody would tell this host of its changes."""
        with self._lock:
            self._holders.get(name.owner_id, set()).discard(name)
            self._forget_unless_held(name.owner_id)

    def forget_strays(self) -> None:
        with self._lock:
            for router_id in list(self._records):
                self._forget_unless_held(router_id)

    def _forget_unless_held(self, router_id: str) -> None:
        if not self._holders.get(router_id):
            for by_router in (self._holders, self._named_at, self._known, self._records):
                by_router.pop(router_id, None)


def from_server(calls: BatchCalls, host: str, router_id: str) -> Guarded:
    """Ask the VPN plugin about a host's routers, and keep nothing but this one's prefixes."""
    found = services.of_router(calls, host, router_id)
    return Guarded.of(VpnPrefixes(c.local_cidrs, c.peer_cidrs) for each in found for c in each.connections)


def shares_prefixes(calls: BatchCalls, host: str) -> bool:
    agent = services.l3_agent(calls, host)
    return bool(agent and agent.reported.get(SHARES_KEY))


def _from_agent(calls: BatchCalls, host: str, router_id: str) -> Guarded:
    def ask() -> dict[str, Guarded]:
        method = Method("get_vpn_prefixes", VERSION, TOPIC, server=host)
        try:
            reply = calls.api.call(method, _AGENT_TIMEOUT, router_ids=calls.router_ids)
        except L3AgentError as error:
            raise Unknown(f"the agent on {host} does not answer ({one_line(error)})") from None
        return parse(reply, dict[Uuid, Guarded], f"the VPN prefixes of {host}")

    if (found := calls.once((TOPIC, host), ask).get(router_id)) is None:
        raise Unknown(f"the agent on {host} does not know the router's VPN prefixes yet")
    return found


def from_gateway(calls: BatchCalls, router: Router) -> Guarded:
    """Ask the agent that has the router's gateway. Only if that is one that cannot tell, ask the server."""
    if not (host := router.gw_port_host):
        raise Unknown("no host has the router's gateway, so none knows its VPN prefixes")
    return (_from_agent if shares_prefixes(calls, host) else from_server)(calls, host, router.id)


def from_other_agents(calls: BatchCalls, router: Router, *, only_members: bool) -> Guarded | None:
    """Ask an HA router's other members, and unless `only_members` some hosts that have its VMs."""
    hosts: list[str | None] = []
    with contextlib.suppress(L3AgentError):
        if router.ha:
            owners = [constants.DEVICE_OWNER_ROUTER_HA_INTF]
            hosts += (port.host for port in calls.api.ports(device_id=[router.id], device_owner=owners))
        if not only_members and (networks := [port.network_id for port in router.interfaces]):
            hosts += (port.host for port in calls.api.ports(network_id=networks))
    others = [host for host in dict.fromkeys(hosts) if host and host != calls.api.host]
    for host in others[:_MOST_ASKED]:
        with contextlib.suppress(L3AgentError):
            # A disabled agent is told of no change.
            if (agent := services.l3_agent(calls, host)) and agent.admin_state_up:
                found = _from_agent(calls, host, router.id)
                if not found.is_outdated:
                    return found
    return None


def announce(api: PluginApi, router_id: str, guarded: Guarded) -> None:
    method = Method("vpn_prefixes_changed", VERSION, TOPIC, fanout=True)
    api.call(method, _AGENT_TIMEOUT, router_id=router_id, guarded=plain(guarded))


def of_stock_gateways(api: PluginApi, gateways: Iterable[tuple[str, str]]) -> dict[str, Guarded]:
    """The prefixes of those routers whose gateway's agent announces nothing. Each is given with that host."""
    calls, found = BatchCalls(api, []), {}
    for router_id, host in gateways:
        # One host's trouble must not hide another's news.
        with contextlib.suppress(L3AgentError):
            if not shares_prefixes(calls, host):
                found[router_id] = from_server(calls, host, router_id)
    return found


class SavedServices(SnapshotPart):
    """A snapshot's VPN services: this host's whole, and of another host's only the prefixes."""

    lists = (_SERVICES, _PLUGINS)

    def record(
        self, method: str, arguments: dict[str, Any], ask: Callable[[], Any], files: dict[str, Any]
    ) -> Any:
        if method == _PLUGINS or (method == _SERVICES and arguments["host"] == files["snapshot"]["host"]):
            files[method] = ask()
            return files[method]
        return NotImplemented

    def annotate(
        self, raw: dict[str, Any], component: ComponentType, data: Guarded, *, has_exit: bool
    ) -> None:
        if component is ComponentType.DISTRIBUTED and has_exit:
            raw[KEY] = plain(data.connections)

    def replay(self, method: str, arguments: dict[str, Any], saved: SavedReplies) -> Any:
        if method == _PLUGINS:
            return saved.files.get(method, ["VPN"] * (_SERVICES in saved.files))
        if method != _SERVICES:
            return NotImplemented
        if saved.host not in (None, arguments["host"]):
            raise NotSaved(f"the VPN services of {arguments['host']} are not saved")
        if method not in saved.files:
            raise NotSaved(f"there is no {method}.json")
        return saved.files[method]
