"""Gives unused `fg-` ports back to the server. Each holds an external address."""

import functools
from collections.abc import Mapping

from neutron_lib import constants

from l3agent.agent.core.fetch_queue import FetchQueue
from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.core.sync import Sync
from l3agent.loop import Loop, Retries
from l3agent.model.objects import PortObject
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.namespace import Absent

_ROUTERS_REMEMBERED = 64
_SHORTEST_RECHECK = 5.0


def _still_have_gateways(api: PluginApi, users: Mapping[str, list[str]]) -> set[str]:
    """The networks that one of their former routers has its gateway on."""
    owner = [constants.DEVICE_OWNER_ROUTER_GW]
    return {
        network
        for network, routers in users.items()
        if api.pull_all(PortObject, device_id=routers, network_id=[network], device_owner=owner)
    }


class GatewayRelease(Observer):
    """A port is kept a while, as VMs come and go.

    A stock server deletes all of a network's `fg-` ports with its last router gateway. It gives up for good
    if one changes at that moment, as ours does when the OVS agent reports that we have unplugged it.
    """

    def __init__(self, loop: Loop, api: PluginApi, sync: Sync, queue: FetchQueue, grace: float) -> None:
        self._loop, self._api, self._sync, self._queue, self._grace = loop, api, sync, queue, grace
        self._retries = Retries(loop, "Releasing gateway ports", self._release, longest=30)
        self._synced = False
        # By external network: the routers that used this host's port, latest last.
        self._users: dict[str, dict[str, None]] = {}
        # The networks whose `fip-` namespace has gone.
        self._unused: set[str] = set()

    def start(self) -> None:
        """Call it once the first sync is done."""
        self._synced = True
        self.protocol_changed()

    def protocol_changed(self) -> None:
        if self._synced:
            self._retries.timer.start(self._grace)

    def reconciled(self, done: Reconciled) -> None:
        if done.component and (port := done.component.info.agent_gateway):
            self._unused.discard(port.network_id)
            users = self._users.setdefault(port.network_id, {})
            users.pop(done.component.router_id, None)
            users[done.component.router_id] = None
            if len(users) > _ROUTERS_REMEMBERED:
                del users[next(iter(users))]
        elif isinstance(done.job, Absent) and done.job.name.is_fip and done.outcome.changes:
            self._unused.add(done.job.name.owner_id)
            self.protocol_changed()

    def _release(self) -> None:
        unused = {
            network: list(self._users[network]) for network in sorted(self._unused & self._users.keys())
        }
        if self._sync.has_plugin:
            self._retries.submit(self._api.release_agent_gateways)
        elif unused:
            check = functools.partial(_still_have_gateways, self._api, unused)
            self._loop.submit(check, functools.partial(self._checked, list(unused)), self._retries.failed)

    def _checked(self, networks: list[str], kept: set[str]) -> None:
        """A router that keeps its gateway may come back, and BGP would not learn of a new port."""
        if kept:
            self._retries.timer.no_later_than(max(self._grace, _SHORTEST_RECHECK))
        for network in networks:
            if network in self._unused and network not in kept:
                finish = functools.partial(self._deleted, network)
                self._loop.submit(functools.partial(self._api.delete_agent_gateway, network), finish, finish)

    def _deleted(self, network_id: str, error: Exception | None) -> None:
        # A router that arrived meanwhile may have been given the port that is now gone.
        self._queue.touch(network_id)
        if error:
            return self._retries.failed(error)
        self._retries.succeeded()
        if network_id in self._unused:
            self._unused.remove(network_id)
            del self._users[network_id]
