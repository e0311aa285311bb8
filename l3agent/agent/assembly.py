"""The agent's parts, put together on a loop. They run alike on threads and in simulated time."""

import logging
from collections.abc import Callable, Iterable

from l3agent.agent.decider import Decider
from l3agent.agent.extensions import Extensions
from l3agent.agent.fetch_queue import FetchQueue
from l3agent.agent.fetch_scheduler import Fetching
from l3agent.agent.fetcher import Fetcher
from l3agent.agent.ha_reports import HaReports
from l3agent.agent.heartbeat import Heartbeat
from l3agent.agent.host_events import ChangeLog, DaemonExit, HostEvents
from l3agent.agent.housekeeping import GatewayRelease, HaPortRewiring, Housekeeping, Restoring
from l3agent.agent.inbox import Announcements, NotificationInbox, Rechecks
from l3agent.agent.pass_scheduler import Reconciling
from l3agent.agent.saved_routers import SavedRouters
from l3agent.agent.slots import DueSlots, Observer, Priority
from l3agent.agent.status_reports import FeatureReports, FloatingIpReports
from l3agent.agent.sync import Polling, Sync
from l3agent.agent.tracker import Tracker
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
    ) -> None:
        """`give_up` ends the process with an error."""
        host, interval = settings.host, settings.drift_check_interval
        self.all_features = registry.features(host, settings.conf)
        features = [feature for feature in self.all_features if feature.is_on()]
        topics = [topic for feature in features for topic in feature.topics]
        third_party = registry.third_party(host)
        api = self.api = PluginApi(BackingOffTransport(transport, timeouts, loop.now), host.name)
        observers: list[Observer] = [ChangeLog()]
        self._loop, self.observers = loop, observers

        due = self.due = DueSlots(loop)
        tracker = self.tracker = Tracker(host, due)
        for feature in features:
            feature.start(Context(loop, api, saved.records(feature.name), tracker.info_in))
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
        self.endpoints = NotificationInbox(
            loop, tracker, queue, self.sync, rechecks, announcements
        ).endpoints(topics)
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
            Decider(host, features, saved),
            dataplane.submit,
            observers,
            interval,
            settings.drift_check_spacing,
        )
        self.reconciling.batches.uses_veths = OvsSettings(settings.conf).use_veth
        self.housekeeping = Housekeeping(loop, dataplane, tracker, queue, interval)
        self._rewiring = HaPortRewiring(loop, api)
        self._restoring = Restoring(loop, tracker, saved, dataplane)
        self.host_events = HostEvents(loop, dataplane, tracker, due, observers, self.reconciling, features)

        self.heartbeat = Heartbeat(
            loop,
            api,
            settings,
            tracker,
            features,
            has_plugin=lambda: self.sync.has_plugin,
            on_registered=self._registered,
            on_revived=self._revived,
            on_reconnected=self._reconnected,
        )
        self.ha_reports = HaReports(loop, api, tracker, queue, VrrpSettings(settings.conf).interval)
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
        self._gateway_release = GatewayRelease(loop, api, self.sync, queue, settings.agent_gateway_port_grace)
        self._extensions = Extensions(loop, due, third_party, host, api)
        observers += (
            self._restoring,
            self.host_events,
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
        self.host_events.listen()
        for feature in self.features:
            feature.found(survey.namespaces if survey.in_service else ())

    def _registered(self) -> None:
        """Start the first sync.

        It waits for registration, as the server tells an unknown agent that it has no routers.
        """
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
        for feature in self.features:
            feature.stop()
        if remove_routers:
            self.tracker.wake_unused_fips()

    def has_stopped(self) -> bool:
        removing = self._cleaning_up and (
            self.due.backlog() or self.reconciling.batches.of_slot or self._extensions.is_busy()
        )
        is_logging = any(feature.is_busy() for feature in self.features)
        return self._stopping and not removing and not is_logging and not self.reconciling.batches.in_flight

    def service_rows(self, names: Iterable[NamespaceId]) -> list[tuple[str, ServiceRow]]:
        """The features' resources in these namespaces, each with its router's id."""
        return [
            (name.owner_id, row) for name in names for each in self.feature_reports for row in each.rows(name)
        ]
