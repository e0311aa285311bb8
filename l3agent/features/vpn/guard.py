"""Keeps what is for a VPN peer from leaving in the clear. It runs on every host, with or without `vpnaas`."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable
from typing import Any

from oslo_config.cfg import ConfigOpts

from l3agent.errors import L3AgentError, Unknown
from l3agent.features.feature import Context, DropReport, Feature, PartialAnswer
from l3agent.features.vpn import prefixes, rules, services
from l3agent.features.vpn.prefixes import Guarded, KnownPrefixes, VpnPrefixes, listed_for
from l3agent.features.vpn.state import GUARD_TABLE
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.parsing import parse, plain
from l3agent.model.router import Port, Router, parse_router_id
from l3agent.model.values import Uuid, Value
from l3agent.routers.component import RouterComponent
from l3agent.routers.distributed import external_network
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.transport import NotSaved, Topic
from l3agent.state.namespace import Namespace

# A gateway that is younger than this, in seconds, has been on no other host.
_NEW_GATEWAY = 30
_NO_VPN = Guarded()


class _Changed(Value, frozen=True):
    router_id: Uuid
    guarded: Guarded


def _has_exit(router: Router, component: ComponentType, host: HostSettings) -> bool:
    return bool(external_network(router, host) if component is ComponentType.DISTRIBUTED else router.gw_port)


class VpnGuardFeature(Feature[Guarded]):
    """docs/design/protocol.md lists the sources of a router's prefixes, in the order that `fetch` tries."""

    name = "vpn_guard"
    reported = {prefixes.SHARES_KEY: True}  # noqa: RUF012
    saved_as = Guarded
    # A gateway under the stock agent tells no other host of a change.
    poll_interval = 10.0

    router_fields = {prefixes.KEY: tuple[VpnPrefixes, ...]}  # noqa: RUF012
    snapshot = prefixes.SavedServices()
    drop_reports = (
        DropReport(
            GUARD_TABLE,
            "VPN",
            "{what} is dropped, because it may pass only through a VPN tunnel, and none carries it",
            "see the VPN connections in `l3agent show`",
        ),
    )

    def __init__(self, host: HostSettings, conf: ConfigOpts) -> None:
        super().__init__(host, conf)
        told, asked = {"vpn_prefixes_changed": self._told_by_agent}, {"get_vpn_prefixes": self._tell_agent}
        self.topics = (
            Topic("ipsec_agent", "1.0", {"vpnservice_updated": self._named_by_server}),
            Topic(prefixes.TOPIC, prefixes.VERSION, told, queries=asked),
        )
        self._known = KnownPrefixes()
        self._wall_time: Callable[[], float] = time.time
        # Only a running agent hears the server's casts, and tells other agents.
        self._started_at = math.inf
        # By router: what this process has last announced, and the gateway's host if that is another.
        self._announced: dict[str, Guarded | None] = {}
        self._gateways: dict[str, str] = {}
        self._is_listed = False

    def is_on(self) -> bool:
        return True

    def start(self, context: Context) -> None:
        self._known.load(context.records)
        self._wall_time, self._started_at = context.loop.wall_time, context.loop.wall_time()

    def synced(self) -> None:
        self._known.forget_strays()

    def forget(self, name: NamespaceId) -> None:
        self._known.release(name)
        self._announced.pop(name.owner_id, None)
        if name.is_qrouter:
            self._gateways.pop(name.owner_id, None)

    def _named_by_server(self, message: dict[str, Any]) -> list[str]:
        router_id = parse_router_id(message.get("router"))
        self._known.outdate(router_id)
        # Another agent may ask before the answer is here, so even the same prefixes are announced again.
        self._announced[router_id] = None
        return [router_id]

    def _told_by_agent(self, message: dict[str, Any]) -> list[str]:
        news = parse(message, _Changed, "the message")
        if self._known.get(news.router_id) == news.guarded and news.router_id in self._announced:
            return []
        self._known.hear(news.router_id, news.guarded)
        return [news.router_id]

    def _tell_agent(self, context: object, message: dict[str, Any]) -> object:
        asked = parse(message.get("router_ids"), list[Uuid], "router_ids")
        return plain({id_: guarded for id_ in asked if (guarded := self._known.get(id_))})

    def _is_gateway(self, router: Router, component: ComponentType) -> bool:
        """Whether the router is scheduled to this host, so that the server tells this agent of its VPN."""
        is_scheduled = router.ha_interface is not None or router.gw_port_host == self.host.name
        return component is not ComponentType.DISTRIBUTED or is_scheduled

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Guarded | None
    ) -> Guarded:
        asked_at = calls.once(self.name, self._known.now)
        is_gateway, last = self._is_gateway(router, component), self._known.get(router.id)
        if not _has_exit(router, component, self.host):
            return _NO_VPN
        self._known.hold(NamespaceId.of(router.id, component))
        if is_gateway or not router.gw_port_host:
            self._gateways.pop(router.id, None)
        else:
            self._gateways[router.id] = router.gw_port_host
        if listed_for(router) is None and current and current == last and not current.is_outdated:
            return current
        try:
            guarded = self._ask(calls, router, is_gateway)
        except L3AgentError as error:
            return self._go_without_answer(calls, router, is_gateway, asked_at, error)
        self._known.learn(router.id, guarded, asked_at)
        if is_gateway:
            self._announce(calls.api, router, guarded)
        if guarded.is_outdated:
            raise PartialAnswer(guarded, Unknown("the router's gateway does not know its VPN prefixes"))
        return guarded

    def _ask(self, calls: BatchCalls, router: Router, is_gateway: bool) -> Guarded:
        if (listed := listed_for(router)) is not None:
            return Guarded.of(listed)
        self._is_listed = "VPN" in calls.once("service plugins", calls.api.service_plugins)
        # A server that has lost its plugin by mistake must not open what is guarded.
        is_expected = self._is_listed or self._known.get(router.id) not in (None, _NO_VPN)
        if not is_gateway:
            return prefixes.from_gateway(calls, router) if is_expected else _NO_VPN
        if is_expected or "vpnaas" in self.host.extensions:
            try:
                return prefixes.from_server(calls, self.host.name, router.id)
            except L3AgentError as error:
                if is_expected or isinstance(error, NotSaved):
                    raise
        return _NO_VPN

    def _is_new(self, gateway: Port) -> bool:
        """Whether it was made just now, so that this agent would have been told of any connection."""
        with contextlib.suppress(ValueError):
            made = datetime.datetime.fromisoformat(gateway.created_at or "").replace(tzinfo=datetime.UTC)
            return made.timestamp() >= max(self._started_at, self._wall_time() - _NEW_GATEWAY)
        return False

    def _go_without_answer(
        self, calls: BatchCalls, router: Router, is_gateway: bool, asked_at: int, error: L3AgentError
    ) -> Guarded:
        """Go by the last answer, or else by what other agents know."""
        guarded = self._known.get(router.id)
        if guarded is None and router.gw_port and self._is_new(router.gw_port):
            guarded = _NO_VPN
        elif guarded is None or guarded.is_outdated:
            only_members = is_gateway or guarded is not None
            guarded = prefixes.from_other_agents(calls, router, only_members=only_members) or guarded
        if guarded is None:
            raise error
        self._known.learn(router.id, guarded, asked_at)
        if guarded.is_outdated and is_gateway:
            self._announce(calls.api, router, guarded)
        # The gateway's agent announces its routers when it is back, and an agent that is enabled syncs.
        is_told_later = not is_gateway or isinstance(error, services.AgentDisabled)
        if guarded.is_outdated or not is_told_later:
            raise PartialAnswer(guarded, error)
        return guarded

    def _announce(self, api: PluginApi, router: Router, guarded: Guarded) -> None:
        """Tell the router's other hosts of a change. If that fails, the next fetch tries again."""
        is_shared = (router.distributed or router.ha) and self._started_at < math.inf
        if is_shared and self._announced.get(router.id, _NO_VPN) != guarded:
            with contextlib.suppress(L3AgentError):
                prefixes.announce(api, router.id, guarded)
                self._announced[router.id] = guarded

    def poll(self, api: PluginApi) -> dict[str, Guarded]:
        return prefixes.of_stock_gateways(api, list(self._gateways.items())) if self._is_listed else {}

    def is_outdated(self, router: Router, data: Guarded, answer: dict[str, Guarded]) -> bool:
        return answer.get(router.id, data) != data

    def size(self, data: Guarded) -> int:
        return sum(len(each.local) + len(each.peer) for each in data.connections)

    def extend(self, wanted: Namespace, component: RouterComponent, data: Guarded | None) -> Namespace:
        router = component.info.router
        if not _has_exit(router, component.type, self.host):
            return wanted
        if data is None and (listed := listed_for(router)):
            data = Guarded.of(listed)
        return wanted if data == _NO_VPN else rules.add_guard(wanted, router, data)
