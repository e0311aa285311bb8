"""The chores around a start and a sync: restoring, rewiring HA ports, and clearing up what is unused."""

import functools
import logging
from collections.abc import Mapping

from neutron_lib import constants

from l3agent.agent.core import Core, Part
from l3agent.agent.fetch_queue import FetchRequest
from l3agent.agent.saved_routers import SavedRouters
from l3agent.agent.tracker import Contact, Priority, Reconciled, TrackedComponent
from l3agent.errors import DataplaneError, ServerTimeout, ServerUnreachable, one_line
from l3agent.loop import Retries, Timer
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.parsing import PortObject
from l3agent.model.router import RouterInfo
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.dataplane import Dataplane, Survey
from l3agent.state.namespace import Absent, Outcome

LOG = logging.getLogger(__name__)
# A server that answers is quicker to ask than the files are to check.
_TIMEOUT = 2.0
_ATTEMPTS = 5
_ROUTERS_REMEMBERED = 64
_SHORTEST_RECHECK = 5.0


class Restoring(Part):
    """Repairs the namespaces found at the start from their saved routers, until the server answers."""

    def __init__(self, core: Core, saved: SavedRouters, dataplane: Dataplane) -> None:
        super().__init__(core)
        self._saved, self._dataplane = saved, dataplane
        self._timer = Timer(core.loop, self._load)

    def start(self) -> None:
        self._timer.start(_TIMEOUT)

    def fetched(self, seconds: float, failures: int) -> None:
        if self._timer.is_running and not failures:
            self.start()

    def _load(self) -> None:
        if names := [name for name, slot in self._tracker.routers.items() if slot.unanswered]:
            self._loop.submit(
                functools.partial(self._read, names),
                self._loaded,
                lambda error: LOG.error("The saved routers cannot be read", exc_info=error),
            )

    def _read(self, names: list[NamespaceId]) -> list[tuple[ComponentType, RouterInfo]]:
        """Load the saved routers, on a worker. An outdated file could open what has been closed since."""
        outdated = set(self._dataplane.with_outdated_file(names))
        return self._saved.load(name for name in names if name not in outdated)

    def _loaded(self, saved: list[tuple[ComponentType, RouterInfo]]) -> None:
        restored = 0
        for component_type, info in saved:
            component = TrackedComponent(component_type, info, size=info.size)
            slot = self._tracker.routers.get(NamespaceId.of(component.router_id, component_type))
            if slot and component.key.type in slot.unanswered and not self._tracker.slot_of(component.key):
                self._tracker.restore(slot, component)
                restored += 1
        if restored:
            LOG.info("Keeping %d components as they were saved, until the server confirms them", restored)


class HaPortRewiring(Part):
    """Has the server mark the HA ports down after a reboot, when they are unwired but still active.

    keepalived would take over on such a port, so it is held until then.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._retries = Retries(core.loop, "Rewiring the HA ports", self._start, longest=30)
        self._refusals = 0
        self.is_needed = False

    def contact_made(self, contact: Contact) -> None:
        if contact == "registered":
            self._start()

    def _start(self) -> None:
        if self.is_needed:
            self._loop.submit(self._api.rewire_ha_ports, lambda _: self._finish(), self._failed)

    def _failed(self, error: Exception) -> None:
        self._refusals += not isinstance(error, ServerUnreachable) or isinstance(error, ServerTimeout)
        if self._refusals < _ATTEMPTS:
            self._retries.failed(error)
        else:
            LOG.error("keepalived starts without the HA ports having been rewired: %s", one_line(error))
            self._finish()

    def _finish(self) -> None:
        self.is_needed = False


class Housekeeping(Part):
    """Finds the namespaces and the ports on the host that no router explains."""

    def __init__(self, core: Core, dataplane: Dataplane) -> None:
        super().__init__(core)
        self._dataplane = dataplane
        self._census = Retries(core.loop, "Looking for strays", self.take_census, longest=30)

    def take_census(self) -> None:
        """Look for strays, now and again after each interval. Call it once the first sync is done."""
        self._loop.submit(self._dataplane.survey, self._surveyed, self._census.failed)

    def _surveyed(self, survey: Survey) -> None:
        self._queue.put(self._tracker.found(survey.namespaces), FetchRequest(Priority.SYNC))
        self._tracker.wake_unused_fips()
        sweep = functools.partial(self._dataplane.sweep_ports, self._tracker.wanted_devices(), False)
        self._loop.submit(sweep, self._swept, self._census.failed)

    def _swept(self, outcome: Outcome) -> None:
        if outcome.changes:
            LOG.info("Swept ports that no router has: %s", outcome.summary)
        if outcome.failures:
            return self._census.failed(DataplaneError(outcome.errors[0]))
        self._census.succeeded()
        self._census.timer.start(self._core.settings.drift_check_interval)


def _still_have_gateways(api: PluginApi, users: Mapping[str, list[str]]) -> set[str]:
    """The networks that one of their former routers has its gateway on."""
    owner = [constants.DEVICE_OWNER_ROUTER_GW]
    return {
        network
        for network, routers in users.items()
        if api.pull_all(PortObject, device_id=routers, network_id=[network], device_owner=owner)
    }


class GatewayRelease(Part):
    """Gives unused `fg-` ports back to the server. Each holds an external address.

    A port is kept a while, as VMs come and go.

    A stock server deletes all of a network's `fg-` ports with its last router gateway. It gives up for good
    if one changes at that moment, as ours does when the OVS agent reports that we have unplugged it.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._grace = core.settings.agent_gateway_port_grace
        self._retries = Retries(core.loop, "Releasing gateway ports", self._release, longest=30)
        self._synced = False
        # By external network: the routers that used this host's port, latest last.
        self._users: dict[str, dict[str, None]] = {}
        # The networks whose `fip-` namespace has gone.
        self._unused: set[str] = set()

    def start(self) -> None:
        """Begin to release ports. Call it once the first sync is done."""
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
        if self._core.has_plugin:
            self._retries.submit(self._api.release_agent_gateways)
        elif unused:
            check = functools.partial(_still_have_gateways, self._api, unused)
            self._loop.submit(check, functools.partial(self._checked, list(unused)), self._retries.failed)

    def _checked(self, networks: list[str], kept: set[str]) -> None:
        """Delete the ports, unless a router keeps its gateway: BGP would not learn of a new port."""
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
