"""The further calls that turn a router of a reply into all that its component needs."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from l3agent.errors import L3AgentError, ServerError
from l3agent.features.feature import Feature, PartialAnswer
from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.neighbours import keeping_owners
from l3agent.model.router import Neighbour, Port, Router
from l3agent.model.router_info import RouterInfo
from l3agent.routers.distributed import external_network
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.plugin_api import PluginApi

T = TypeVar("T")


class AgentGateways:
    """Asking creates the `fg-` port, so the fetches in flight share one request for each network."""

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
    """For one batch."""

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

    def gather(
        self, router: Router, component: ComponentType, before: RouterInfo | None, deep: bool
    ) -> tuple[RouterInfo, list[L3AgentError], bool]:
        """Make the calls for one router. One that fails leaves its part as it was, or unknown.

        Returns the result, the errors, and whether all is known that routing needs, apart from the features.
        """
        errors: list[L3AgentError] = []
        before = before or RouterInfo(router)

        def attempt(ask: Callable[[], T], otherwise: T | None) -> T | None:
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
                agent_gateway = router.agent_gateway or attempt(lambda: self.agent_gateway(network), None)
            # They are among the subnets' ports, and no ARP update tells of them.
            snat_ports_changed = {p.id for p in router.snat_interfaces} != {
                p.id for p in before.router.snat_interfaces
            }
            for subnet in sorted({s for port in router.interfaces for s, _ in port.addresses_by_subnet()}):
                known = before.neighbours.get(subnet)
                if router.neighbours is not None:
                    known = router.neighbours.get(subnet, ())
                elif deep or known is None or snat_ports_changed:
                    known = attempt(functools.partial(self._neighbours, subnet), known)
                if known is not None:
                    neighbours[subnet] = keeping_owners(known, before.neighbours.get(subnet, ()))
        can_route = not errors
        for feature in self._features:
            last = before.features.get(feature.name)
            fetch = functools.partial(feature.fetch, self._calls, router, component, None if deep else last)
            if (data := attempt(fetch, last)) is not None or (data := last) is not None:
                features[feature.name] = data
        info = RouterInfo(replace(router, neighbours=None), agent_gateway, neighbours, features)
        return info, errors, can_route
