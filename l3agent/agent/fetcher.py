"""One batch's calls to the server, ending in an answer for each component. It runs on a worker."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.agent.tracker import TrackedComponent
from l3agent.errors import L3AgentError, MalformedInput, ServerError, ServerUnreachable, Unknown
from l3agent.features.feature import Feature, PartialAnswer
from l3agent.model.components import QUERIED_TYPES, ComponentKey, ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.router import (
    Neighbour,
    Port,
    Router,
    RouterInfo,
    SubnetObject,
    keeping_owners,
    parse_router,
    parse_router_id,
)
from l3agent.routers import segments
from l3agent.routers.centralized import CentralizedDvrComponent
from l3agent.routers.component import component_here
from l3agent.routers.distributed import DistributedDvrComponent, external_network
from l3agent.routers.legacy import LegacyRouter
from l3agent.rpc.plugin_api import BatchCalls, PluginApi, SilentTopics, SyncReply
from l3agent.rpc.transport import carrying

T = TypeVar("T")
_COMPONENTS = {kind.type: kind for kind in (LegacyRouter, CentralizedDvrComponent, DistributedDvrComponent)}


class AgentGateways:
    """Gets `fg-` ports. Asking creates one, so the fetches in flight share a request for each network."""

    def __init__(self) -> None:
        self._locks: dict[str, threading.Lock] = {}
        self._latest: dict[str, tuple[int, Port]] = {}
        # Orders the starts of fetches and the answers.
        self.ticks = itertools.count(1)

    def get(self, api: PluginApi, network_id: str, not_before: int) -> Port:
        with self._locks.setdefault(network_id, threading.Lock()):
            answered, port = self._latest.get(network_id, (0, None))
            if port is None or answered < not_before:
                port = api.agent_gateway(network_id)
                if port is None or port.network_id != network_id:
                    raise ServerError(f"the server gave no agent gateway port on network {network_id}")
                self._latest[network_id] = next(self.ticks), port
            return port


class RouterDetails:
    """Makes the further calls of one batch's routers: neighbours, `fg-` ports, subnets and features."""

    def __init__(
        self, calls: BatchCalls, host: HostSettings, features: Sequence[Feature[Any]], gateways: AgentGateways
    ) -> None:
        self._calls, self._host, self._features, self._gateways = calls, host, features, gateways
        self._began = next(gateways.ticks)

    def agent_gateway(self, network_id: str) -> Port:
        ask = functools.partial(self._gateways.get, self._calls.api, network_id, self._began)
        return self._calls.once(("gateway", network_id), ask)

    def _neighbours(self, subnet_id: str) -> tuple[Neighbour, ...]:
        return self._calls.once(("neighbours", subnet_id), lambda: self._calls.api.neighbours(subnet_id))

    def _subnets(self, network_id: str) -> tuple[SubnetObject, ...]:
        try:
            pulled = self._calls.pull_all(SubnetObject, network_id=[network_id])
        except Unknown:
            # Saved replies need not have them.
            return ()
        return tuple(sorted(pulled, key=lambda subnet: subnet.id))

    def _with_segments(
        self,
        info: RouterInfo,
        component: ComponentType,
        pull: Callable[[str], tuple[SubnetObject, ...] | None],
    ) -> RouterInfo:
        """Narrow `fg-` to its segment. The subnets are pulled only if the ports leave a doubt."""
        gateway, agent_gateway = info.router.gw_port, info.agent_gateway
        if not gateway:
            return info

        def knowing(subnets: tuple[SubnetObject, ...]) -> RouterInfo:
            port = agent_gateway and segments.within_its_segment(agent_gateway, gateway, subnets)
            return replace(info, agent_gateway=port, external_subnets=subnets)

        inferred = knowing(())
        in_doubt = agent_gateway and segments.has_doubtful_subnets(agent_gateway, gateway)
        if in_doubt or segments.off_link(_COMPONENTS[component](inferred, self._host)):
            return knowing(pull(gateway.network_id) or ())
        return inferred

    def gather(
        self, router: Router, component: ComponentType, before: RouterInfo | None, in_full: bool
    ) -> tuple[RouterInfo, list[L3AgentError], bool]:
        """Make the calls for one router. One that fails leaves its part as it was, or unknown.

        Returns the result, the errors, and whether all is known that routing needs, apart from the features.
        """
        errors: list[L3AgentError] = []
        before = before or RouterInfo(router)

        def ask_or(ask: Callable[[], T], otherwise: T | None) -> T | None:
            try:
                return ask()
            except PartialAnswer as partial:
                errors.append(partial.error)
                return cast(T, partial.data)
            except L3AgentError as error:
                errors.append(error)
                return otherwise

        agent_gateway, neighbours, features = None, {}, {}
        if component is ComponentType.DISTRIBUTED:
            if network := external_network(router, self._host):
                agent_gateway = router.agent_gateway or ask_or(lambda: self.agent_gateway(network), None)
            # They are among the subnets' ports, and no ARP update tells of them.
            snat_ports_changed = {p.id for p in router.snat_interfaces} != {
                p.id for p in before.router.snat_interfaces
            }
            for subnet in sorted({s for port in router.interfaces for s, _ in port.addresses_by_subnet()}):
                known = before.neighbours.get(subnet)
                if router.neighbours is not None:
                    known = router.neighbours.get(subnet, ())
                elif in_full or known is None or snat_ports_changed:
                    known = ask_or(functools.partial(self._neighbours, subnet), known)
                if known is not None:
                    neighbours[subnet] = keeping_owners(known, before.neighbours.get(subnet, ()))
        can_route = not errors
        for feature in self._features:
            last = before.features.get(feature.name)
            fetch = functools.partial(
                feature.fetch, self._calls, router, component, None if in_full else last
            )
            if (data := ask_or(fetch, last)) is not None or (data := last) is not None:
                features[feature.name] = data
        info = RouterInfo(replace(router, neighbours=None), agent_gateway, neighbours, features)
        info = self._with_segments(
            info, component, lambda network: ask_or(lambda: self._subnets(network), before.external_subnets)
        )
        return info, errors, can_route


@dataclasses.dataclass(frozen=True)
class FetchOrder:
    keys: Sequence[ComponentKey]
    has_plugin: bool
    in_full: Container[ComponentKey]
    # What the agent knows already. A call that fails leaves its part of this as it is.
    known: Mapping[ComponentKey, RouterInfo] = dataclasses.field(default_factory=dict)
    # For each distributed component, the routers scheduled here that may be its reason to be here.
    related_routers: Mapping[ComponentKey, Sequence[str]] = dataclasses.field(default_factory=dict)
    # In a full sync, such a router may be in a batch that has yet to come.
    too_early_to_remove: Container[ComponentKey] = ()
    # The HA ports count as unwired, whatever their status.
    hold_vrrp: bool = False
    timeout: float | None = None
    request_id: str | None = None
    # These are not called, and what needs them fails at once.
    silent_topics: SilentTopics | None = None


@dataclasses.dataclass
class FetchResult:
    # None: a complete, successful reply says that this host does not have the component.
    answers: dict[ComponentKey, TrackedComponent | None] = dataclasses.field(default_factory=dict)
    # A key may have an answer too, if only a detail is missing.
    failures: dict[ComponentKey, list[L3AgentError]] = dataclasses.field(default_factory=dict)
    batch_failed: bool = False
    # Those of `failures` that lack nothing but a feature's data, or their subnets' segments.
    lacking_features: set[ComponentKey] = dataclasses.field(default_factory=set)
    # As in `BatchCalls`.
    topics: Mapping[str, ServerUnreachable | None] = dataclasses.field(default_factory=dict)
    needed_topics: set[str] = dataclasses.field(default_factory=set)
    # Distributed routers that the server added unasked, because they share a network with these.
    unasked: set[str] = dataclasses.field(default_factory=set)
    # To be asked about again, once the rest of the full sync has been.
    postponed: set[ComponentKey] = dataclasses.field(default_factory=set)
    # Those that `hold_vrrp` has changed.
    held: set[ComponentKey] = dataclasses.field(default_factory=set)
    # The plugin was expected, and a stock worker answered.
    fell_back: bool = False
    # Those of the reply that lack a component that was asked for, by id.
    declined: dict[str, Router] = dataclasses.field(default_factory=dict)


class _ParsedReply:
    def __init__(self, reply: SyncReply, feature_fields: Mapping[str, Any]) -> None:
        self.from_plugin = reply.from_plugin
        self.routers: dict[str, tuple[Router | MalformedInput, Any]] = {}
        # A router without a usable id might be any of those that seem to be absent.
        self.anonymous: MalformedInput | None = None
        for raw in reply.routers:
            try:
                router_id = parse_router_id(raw)
            except MalformedInput as error:
                self.anonymous = error
                continue
            try:
                self.routers[router_id] = parse_router(raw, feature_fields), raw
            except MalformedInput as error:
                self.routers[router_id] = error, raw

    def valid(self) -> list[Router]:
        return [router for router, _ in self.routers.values() if isinstance(router, Router)]


def _router_ids(keys: Iterable[ComponentKey]) -> list[str]:
    return list(dict.fromkeys(key.router_id for key in keys))


class Fetcher:
    def __init__(self, api: PluginApi, host: HostSettings, features: Sequence[Feature[Any]]) -> None:
        self._api, self._host, self._features = api, host, features
        self._gateways = AgentGateways()
        fields = {key: kind for feature in features for key, kind in feature.router_fields.items()}
        self._parse = functools.partial(_ParsedReply, feature_fields=fields)

    def fetch(self, order: FetchOrder) -> FetchResult:
        calls = BatchCalls(self._api, _router_ids(order.keys), order.silent_topics)
        result = FetchResult(topics=calls.topics, needed_topics=calls.needed)
        details = RouterDetails(calls, self._host, self._features, self._gateways)
        # One stock reply answers both queries.
        queries: Sequence[ComponentType | None] = QUERIED_TYPES if order.has_plugin else [None]
        with carrying(order.request_id):
            for queried in queries:
                if keys := [key for key in order.keys if queried in (None, key.type)]:
                    self._query(order, queried, keys, details, result)
        return result

    def _query(
        self,
        order: FetchOrder,
        queried: ComponentType | None,
        keys: list[ComponentKey],
        details: RouterDetails,
        result: FetchResult,
    ) -> None:
        try:
            reply = self._sync(queried, _router_ids(keys), details, order.timeout)
            if not reply.from_plugin:
                absent = [k for k in keys if k in order.related_routers and k.router_id not in reply.routers]
                early = {key for key in absent if key in order.too_early_to_remove}
                self._confirm_absences(order, [key for key in absent if key not in early], reply)
                result.postponed |= early
        except L3AgentError as error:
            result.failures |= {key: [error] for key in keys}
            result.batch_failed = True
            return
        result.fell_back |= order.has_plugin and not reply.from_plugin
        for key in keys:
            if key not in result.postponed:
                self._answer(key, order, reply, details, result)
        result.unasked |= {
            router.id
            for router in reply.valid()
            if component_here(router, ComponentType.DISTRIBUTED, self._host)
        }.difference(_router_ids(keys))

    def _sync(
        self, queried: ComponentType | None, ids: list[str], details: RouterDetails, timeout: float | None
    ) -> _ParsedReply:
        if queried is None:
            return self._parse(self._api.sync_classic(ids, timeout))
        reply = self._parse(self._api.sync_components(queried, ids, timeout))
        if (
            reply.from_plugin
            and queried is ComponentType.DISTRIBUTED
            and self._create_gateways(reply, details)
        ):
            # The plugin's own description of the port leaves out other segments' subnets.
            reply = self._parse(self._api.sync_components(queried, ids, timeout))
        return reply

    def _confirm_absences(self, order: FetchOrder, absent: list[ComponentKey], reply: _ParsedReply) -> None:
        """Ask a stock server again for absent routers, together with those that may draw them here.

        A distributed router is also wherever a router on one of its networks is scheduled.
        """
        if related := sorted({router_id for key in absent for router_id in order.related_routers[key]}):
            ids = _router_ids(absent)
            second = self._parse(self._api.sync_classic([*ids, *related], order.timeout))
            reply.routers |= {id_: second.routers[id_] for id_ in ids if id_ in second.routers}
            reply.anonymous = reply.anonymous or second.anonymous

    def _create_gateways(self, reply: _ParsedReply, details: RouterDetails) -> bool:
        created = False
        for router in reply.valid():
            if not router.agent_gateway and (network := external_network(router, self._host)):
                # `details` remembers an error, and names it for each router that needs the port.
                with contextlib.suppress(L3AgentError):
                    created |= bool(details.agent_gateway(network))
        return created

    def _answer(
        self,
        key: ComponentKey,
        order: FetchOrder,
        reply: _ParsedReply,
        details: RouterDetails,
        result: FetchResult,
    ) -> None:
        router, raw = reply.routers.get(key.router_id, (reply.anonymous, None))
        if isinstance(router, MalformedInput):
            result.failures[key] = [router]
            return
        component = (
            component_here(router, key.type, self._host, from_plugin=reply.from_plugin) if router else None
        )
        if router is None or component is None:
            result.answers[key] = None
            result.declined |= {key.router_id: router} if router else {}
            return
        ports = (*router.all_interfaces, *router.snat_interfaces, router.gw_port, router.ha_interface)
        references = {router.id, *(port.network_id for port in ports if port)}
        if order.hold_vrrp and router.ha_interface and key.type is ComponentType.CENTRALIZED:
            router = replace(
                router, ha_interface=replace(router.ha_interface, status=constants.PORT_STATUS_DOWN)
            )
            result.held.add(key)
        info, errors, can_route = details.gather(
            router, component, order.known.get(key), key in order.in_full
        )
        for feature in self._features:
            references.update(feature.refers_to(router, info.features.get(feature.name)))
        size = info.size + sum(
            f.size(info.features[f.name]) for f in self._features if f.name in info.features
        )
        result.answers[key] = TrackedComponent(component, info, frozenset(references), raw, size=size)
        if errors:
            result.failures[key] = errors
            if can_route:
                result.lacking_features.add(key)
