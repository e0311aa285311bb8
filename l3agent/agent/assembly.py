"""The agent's parts, put together on a loop. They run alike on threads and in simulated time."""

import logging
from collections.abc import Callable, Iterable

from l3agent.agent.core import Core
from l3agent.agent.decider import Decider
from l3agent.agent.extensions import Extensions
from l3agent.agent.fetch_scheduler import FetchScheduler
from l3agent.agent.heartbeat import Heartbeat
from l3agent.agent.host_events import ChangeLog, DaemonExit, HostEvents
from l3agent.agent.housekeeping import GatewayRelease, HaPortRewiring, Housekeeping, Restoring
from l3agent.agent.inbox import Casts, NotificationInbox, Polling, Rechecks
from l3agent.agent.pass_scheduler import PassScheduler
from l3agent.agent.saved_routers import SavedRouters
from l3agent.agent.status_reports import FeatureReports, FloatingIpReports, HaReports
from l3agent.agent.sync import Sync
from l3agent.agent.tracker import Priority
from l3agent.config.settings import AgentSettings, OvsSettings
from l3agent.features import registry
from l3agent.features.feature import Context, ServiceRow
from l3agent.features.ha.feature import VrrpSettings
from l3agent.loop import Loop
from l3agent.model import agent_modes
from l3agent.model.components import NamespaceId
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import BackingOffTransport, RpcTimeouts, Transport
from l3agent.state.dataplane import Dataplane, Survey

LOG = logging.getLogger(__name__)


class Agent:
    """The whole agent. Once it has been made, only the loop may call it or read its parts."""

    def __init__(
        self,
        loop: Loop,
        settings: AgentSettings,
        transport: Transport,
        timeouts: RpcTimeouts,
        dataplane: Dataplane,
        saved: SavedRouters,
        give_up: Callable[[], None],
    ) -> None:
        """`give_up` ends the process with an error."""
        host, self._loop = settings.host, loop
        self.all_features = registry.features(host, settings.conf)
        features = self.features = [feature for feature in self.all_features if feature.is_on()]
        self.api = PluginApi(BackingOffTransport(transport, timeouts, loop.now), host.name)
        core = self.core = Core(loop, self.api, settings, features, timeouts.first)
        self.due, self.tracker, self.queue, self.observers = (
            core.due,
            core.tracker,
            core.queue,
            core.observers,
        )
        for feature in features:
            feature.start(Context(loop, self.api, saved.records(feature.name), self.tracker.info_in))

        # The parts observe in the order in which they are made.
        self.observers.append(ChangeLog())
        self._rewiring, self._restoring = HaPortRewiring(core), Restoring(core, saved, dataplane)
        self.sync, rechecks, casts = Sync(core), Rechecks(core), Casts(core)
        topics = (topic for feature in features for topic in feature.topics)
        self.endpoints = NotificationInbox(core, self.sync, rechecks, casts).endpoints(topics)
        self._polls = [Polling(core, casts, feature) for feature in features if feature.poll_interval]
        self.fetches = FetchScheduler(core, self.sync, rechecks, casts)
        decider = Decider(host, features, saved)
        self.passes = PassScheduler(loop, self.tracker, self.due, decider, dataplane.submit, self.observers)
        self.passes.check_interval = settings.drift_check_interval
        self.passes.check_spacing = settings.drift_check_spacing
        self.passes.batches.uses_veths = OvsSettings(settings.conf).use_veth
        self.housekeeping = Housekeeping(core, dataplane)
        self.host_events = HostEvents(core, dataplane, self.passes)
        self.heartbeat = Heartbeat(core)
        self.ha_reports = HaReports(core, VrrpSettings(settings.conf).interval)
        self.floating_ip_reports = FloatingIpReports(core)
        self.feature_reports = [FeatureReports(core, feature) for feature in features]
        self._gateway_release = GatewayRelease(core)
        self._extensions = Extensions(core, registry.third_party(host))
        if settings.exit_if_a_daemon_dies:
            self.observers.append(DaemonExit(give_up))
        # Every router that the server listed at the start has been tried once.
        self.synced = False
        self._fips_swept = self._stopping = self._cleaning_up = False

    def start(self, survey: Survey) -> None:
        """Take note of what is on the host. `heartbeat.beat` sets the rest going."""
        self.tracker.adopt_links(survey)
        self.tracker.found(survey.namespaces)
        self.passes.batches.inherited.update(survey.namespaces)
        self._rewiring.is_needed = (
            agent_modes.takes_scheduled(self.tracker.host.mode) and not survey.in_service
        )
        self._restoring.start()
        self.host_events.listen()
        for feature in self.features:
            feature.found(survey.namespaces if survey.in_service else ())

    def advance(self) -> None:
        """Begin whatever is due. The loop calls this whenever it has handled all that was waiting."""
        if self._cleaning_up:
            # Also what a fetch that was in flight has brought since.
            for key in self.tracker.held_keys():
                self.tracker.remove(key, Priority.SYNC)
            self.passes.advance()
        elif not self._stopping:
            self.sync.advance()
            self.fetches.advance(hold_vrrp=self._rewiring.is_needed)
            if not self.synced and self.sync.listed and not self.queue.awaits_answers():
                self._finish_first_sync()
            self.passes.advance()

    def _finish_first_sync(self) -> None:
        if not self._fips_swept:
            # Only now is it known which of the `fip-` namespaces that were found have a use.
            self.tracker.wake_unused_fips()
            self._fips_swept = True
        if not self.passes.has_untried_work():
            LOG.info("The first sync is done: %d components", len(self.tracker.confirmed()))
            self.synced = True
            self.housekeeping.take_census()
            self._gateway_release.start()
            for polling in self._polls:
                polling.start()
            for feature in self.features:
                self._loop.submit(
                    feature.synced,
                    lambda _: None,
                    lambda error: LOG.error("A feature's records cannot be tidied", exc_info=error),
                )

    def stop(self, *, remove_routers: bool) -> None:
        """Begin nothing more, but the removals. `has_stopped` tells when the host is left alone."""
        self._stopping, self._cleaning_up = True, remove_routers
        self.passes.check_interval = None
        for feature in self.features:
            feature.stop()
        if remove_routers:
            self.tracker.wake_unused_fips()

    def has_stopped(self) -> bool:
        removing = self._cleaning_up and (
            self.due.backlog() or self.passes.batches.of_slot or self._extensions.is_busy()
        )
        is_logging = any(feature.is_busy() for feature in self.features)
        return self._stopping and not removing and not is_logging and not self.passes.batches.in_flight

    def service_rows(self, names: Iterable[NamespaceId]) -> list[tuple[str, ServiceRow]]:
        """The features' resources in these namespaces, each with its router's id."""
        return [
            (name.owner_id, row) for name in names for each in self.feature_reports for row in each.rows(name)
        ]
