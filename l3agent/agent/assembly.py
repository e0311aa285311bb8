"""The agent's parts, put together on a loop. They run alike on threads and in simulated time."""

import logging
from collections.abc import Callable

from l3agent.agent.core.announcements import Announcements
from l3agent.agent.core.clock import Loop
from l3agent.agent.core.daemon_exit import DaemonExit
from l3agent.agent.core.due_slots import DueSlots
from l3agent.agent.core.fetch_queue import FetchQueue
from l3agent.agent.core.fetching import Fetching
from l3agent.agent.core.ha_port_rewiring import HaPortRewiring
from l3agent.agent.core.host_events import HostEvents
from l3agent.agent.core.housekeeping import Housekeeping
from l3agent.agent.core.inbox import NotificationInbox
from l3agent.agent.core.observer import Observer
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.polling import Polling
from l3agent.agent.core.rechecks import Rechecks
from l3agent.agent.core.reconciling import Reconciling
from l3agent.agent.core.restoring import Restoring
from l3agent.agent.core.sync import Sync
from l3agent.agent.core.tracker import Tracker
from l3agent.agent.extensions import Extensions
from l3agent.agent.reports.change_log import ChangeLog
from l3agent.agent.reports.feature_statuses import FeatureReports
from l3agent.agent.reports.floating_ips import FloatingIpReports
from l3agent.agent.reports.gateway_release import GatewayRelease
from l3agent.agent.reports.ha_states import HaReports
from l3agent.agent.reports.heartbeat import Heartbeat
from l3agent.agent.reports.nat_log import NatLog
from l3agent.agent.reports.packet_log import PacketLog
from l3agent.agent.workers.fetcher import Fetcher
from l3agent.agent.workers.programming import Programming
from l3agent.agent.workers.saved_routers import SavedRouters
from l3agent.config import services
from l3agent.config.agent_settings import AgentSettings
from l3agent.config.network_log import NetworkLog
from l3agent.features import registry
from l3agent.model import agent_modes
from l3agent.rpc import notifications
from l3agent.rpc.back_off import BackingOffTransport
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import RpcTimeouts, Transport
from l3agent.state.dataplane import Dataplane, Survey

LOG = logging.getLogger(__name__)

# How long a batch waits for the switch and the daemons, before the passes that need them go on by themselves.
_PATIENCE = 0.5


class Agent:
    """Only the loop may call its methods or read its parts, once it has been made."""

    def __init__(
        self,
        loop: Loop,
        settings: AgentSettings,
        transport: Transport,
        timeouts: RpcTimeouts,
        dataplane: Dataplane,
        saved: SavedRouters,
        give_up: Callable[[], None],
        known_features: registry.FeatureTypes = registry.BUILT_IN,
    ) -> None:
        """`give_up` ends the process with an error."""
        host, interval = settings.host, settings.drift_check_interval
        features = registry.enabled(host, known_features)
        for feature in features:
            feature.start(saved.records(feature.name), loop.wall_time)
        topics = [topic for feature in features for topic in feature.listens_to()]
        third_party = registry.third_party(host, known_features)
        api = self.api = PluginApi(BackingOffTransport(transport, timeouts, loop.now), host.name)
        observers: list[Observer] = [ChangeLog()]
        self._loop, self.observers = loop, observers

        due = self.due = DueSlots(loop)
        tracker = self.tracker = Tracker(host, due)
        queue = self.queue = FetchQueue(loop, tracker, settings.sync_batch_size)
        self.sync = Sync(
            loop,
            api,
            tracker,
            queue,
            observers,
            resync_interval=settings.resync_interval,
            rpc_timeout=timeouts.first,
        )
        rechecks = Rechecks(loop, tracker, queue)
        announcements = Announcements(loop, tracker, queue, features)
        self.endpoints = notifications.endpoints(
            NotificationInbox(loop, tracker, queue, self.sync, rechecks, announcements), topics
        )
        self.fetching = Fetching(
            loop,
            tracker,
            queue,
            Fetcher(api, host, features),
            self.sync,
            rechecks,
            announcements,
            observers,
            rpc_timeout=timeouts.first,
            keep_raw=bool(third_party),
        )
        self.reconciling = Reconciling(
            loop,
            tracker,
            due,
            Programming(dataplane, host, features, saved, patience=_PATIENCE),
            observers,
            interval,
            settings.drift_check_spacing,
        )
        self.reconciling.batches.uses_veths = settings.ovs_use_veth
        self.housekeeping = Housekeeping(loop, dataplane, tracker, queue, interval)
        self._rewiring = HaPortRewiring(loop, api, queue)
        self._restoring = Restoring(loop, tracker, saved, dataplane)
        self._host_events = HostEvents(loop, dataplane, tracker, due, observers, self.reconciling)

        self.heartbeat = Heartbeat(
            loop,
            api,
            settings,
            tracker,
            {name: version for topic in topics for name, version in topic.resource_versions.items()},
            {key: value for feature in features for key, value in feature.reported.items()},
            has_plugin=lambda: self.sync.has_plugin,
            on_registered=self._registered,
            on_revived=self._revived,
            on_reconnected=self._reconnected,
        )
        self.ha_reports = HaReports(loop, api, tracker, queue, settings.vrrp_advert_interval)
        self.features = features
        self.feature_reports = [FeatureReports(loop, api, feature) for feature in features]
        self.status_reports: list[FloatingIpReports | FeatureReports] = [
            FloatingIpReports(loop, api),
            *self.feature_reports,
        ]
        self._polls = [
            Polling(
                loop,
                api,
                tracker,
                queue,
                announcements,
                feature,
                has_plugin=lambda: self.sync.has_plugin,
                resync_interval=settings.resync_interval,
            )
            for feature in features
            if feature.poll_interval
        ]
        self.packet_log: PacketLog | None = None
        self.nat_log: NatLog | None = None
        if log := settings.network_log and NetworkLog(settings.network_log):
            if services.FIREWALL_LOG in host.extensions:
                self.packet_log = PacketLog(loop, dataplane, tracker, features, log)
            if services.NAT_LOG in host.extensions:
                self.nat_log = NatLog(loop, api, dataplane, tracker, log)
                observers.append(self.nat_log)
        self._gateway_release = GatewayRelease(loop, api, self.sync, queue, settings.agent_gateway_port_grace)
        self._extensions = Extensions(loop, due, third_party, host, api)
        observers += (
            self._restoring,
            self._host_events,
            self.ha_reports,
            *self.status_reports,
            self._gateway_release,
        )
        observers += [self._extensions] if third_party else []
        observers += [DaemonExit(give_up)] if settings.exit_if_a_daemon_dies else []

        # Every router that the server listed at the start has been tried once.
        self.synced = False
        self._fips_swept = self._stopping = self._cleaning_up = False

    def start(self, survey: Survey) -> None:
        """`heartbeat.beat` sets the rest going. Call it once the agent's queues are open."""
        self.tracker.adopt_links(survey)
        self.tracker.found(survey.namespaces)
        self.reconciling.batches.inherited.update(survey.namespaces)
        self._rewiring.is_needed = (
            agent_modes.takes_scheduled(self.tracker.host.mode) and not survey.in_service
        )
        self._restoring.start()
        self._host_events.listen()
        self.housekeeping.maintain()
        if self.nat_log:
            self.nat_log.started(survey.namespaces if survey.in_service else ())
        for log in (self.packet_log, self.nat_log):
            if log:
                log.listen()

    def _registered(self) -> None:
        """Not before, as an agent that the server does not know is told that it has no routers."""
        self._rewiring.start()
        self.sync.request_full()

    def _revived(self) -> None:
        self.sync.request_full()
        self.ha_reports.report_all()

    def _reconnected(self) -> None:
        self.sync.request_catch_up()
        for reports in self.status_reports:
            reports.sender.hurry()

    def advance(self) -> None:
        """Begin whatever is due. The loop calls this whenever it has handled all that was waiting."""
        if self._cleaning_up:
            # Also what a fetch that was in flight has brought since.
            for key in self.tracker.held_keys():
                self.tracker.remove(key, Priority.SYNC)
            self.reconciling.advance()
        elif not self._stopping:
            self.sync.advance()
            self.fetching.advance(hold_vrrp=self._rewiring.is_needed)
            if not self.synced and self.sync.listed and not self.queue.awaits_answers():
                self._finish_first_sync()
            self.reconciling.advance()

    def _finish_first_sync(self) -> None:
        if not self._fips_swept:
            # Only now is it known which of the `fip-` namespaces that were found have a use.
            self.tracker.wake_unused_fips()
            self._fips_swept = True
        if not self.reconciling.has_untried_work():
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
        self.reconciling.check_interval = None
        if self.nat_log:
            self.nat_log.stopped()
        if remove_routers:
            self.tracker.wake_unused_fips()

    def has_stopped(self) -> bool:
        removing = self._cleaning_up and (
            self.due.backlog() or self.reconciling.pending or self._extensions.is_busy()
        )
        is_logging = self.nat_log and self.nat_log.notes_in_flight
        return self._stopping and not removing and not is_logging and not self.reconciling.batches.in_flight
