"""Gives unused `fg-` ports back to the server. Each holds an external address."""

import math
import threading
import time
from collections.abc import Callable

from l3agent.agent.events import Observer, Work
from l3agent.model.objects import BoundPort
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Method, Transport
from l3agent.state.dataplane import Outcome
from l3agent.state.names import owner_id
from l3agent.state.namespace import Absent

_GATEWAY_OWNER = "network:router_gateway"
_ROUTERS_REMEMBERED = 64
_SHORTEST_RECHECK = 5.0


class GatewayRelease(Observer):
    """A port is kept a while, as VMs come and go.

    A stock server deletes all of a network's `fg-` ports with its last router gateway. It gives up for good
    if one changes at that moment, as ours does when the OVS agent reports that we have unplugged it.
    """

    def __init__(
        self, server: PluginApi, transport: Transport, host: str, grace: float, refetch: Callable[[str], None]
    ) -> None:
        """`refetch` has the routers on a network fetched again."""
        self._server, self._transport, self._host = server, transport, host
        self._grace, self._refetch = grace, refetch
        self._due = math.inf
        self._woken = threading.Event()
        self._lock = threading.Lock()
        # By external network: the routers that used this host's port, latest last.
        self._users: dict[str, dict[str, None]] = {}
        # The networks whose `fip-` namespace has gone.
        self._unused: set[str] = set()

    def schedule(self) -> None:
        self._due = time.monotonic() + self._grace
        self._woken.set()

    def wake(self) -> None:
        self._woken.set()

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        with self._lock:
            if work.component and (port := work.component.facts.agent_gateway):
                self._used(port.network_id, work.component.router_id)
            elif isinstance(work.job, Absent) and work.job.name.startswith("fip-") and outcome.changes:
                self._unused.add(owner_id(work.job.name))
                self.schedule()

    def _used(self, network_id: str, router_id: str) -> None:
        self._unused.discard(network_id)
        users = self._users.setdefault(network_id, {})
        users.pop(router_id, None)
        users[router_id] = None
        if len(users) > _ROUTERS_REMEMBERED:
            del users[next(iter(users))]

    def step(self) -> None:
        self._woken.clear()
        due = self._due
        if time.monotonic() < due:
            self._woken.wait(min(due - time.monotonic(), 3600))
            return
        with self._lock:
            unused = {network: list(self._users[network]) for network in self._unused & self._users.keys()}
        kept = False
        if self._server.has_plugin:
            self._server.release_agent_gateways()
        else:
            for network_id, router_ids in unused.items():
                kept |= not self._release_from_stock(network_id, router_ids)
        if self._due == due:
            self._due = time.monotonic() + max(self._grace, _SHORTEST_RECHECK) if kept else math.inf

    def _release_from_stock(self, network_id: str, router_ids: list[str]) -> bool:
        """A router that keeps its gateway may come back, and BGP would not learn of a new port."""
        if self._server.pull_all(
            "Port", BoundPort, device_id=router_ids, network_id=[network_id], device_owner=[_GATEWAY_OWNER]
        ):
            return False
        with self._lock:
            if network_id not in self._unused:
                return True
        try:
            arguments = {"host": self._host, "network_id": network_id}
            self._transport.call(Method("delete_agent_gateway_port", "1.7"), arguments)
        finally:
            # A router that arrived meanwhile may have been given the port that is now gone.
            self._refetch(network_id)
        with self._lock:
            if network_id in self._unused:
                self._unused.remove(network_id)
                del self._users[network_id]
        return True
