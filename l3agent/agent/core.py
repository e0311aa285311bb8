"""The agent's parts, wired together and set running."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from l3agent.agent.change_log import ChangeLog
from l3agent.agent.daemon_exit import DaemonExit
from l3agent.agent.events import Observer
from l3agent.agent.extensions import Extensions
from l3agent.agent.fetch_queue import FetchQueue
from l3agent.agent.fetcher import Fetcher
from l3agent.agent.floating_status import FloatingStatus
from l3agent.agent.gateway_release import GatewayRelease
from l3agent.agent.ha_status import HaStatus
from l3agent.agent.heartbeat import Heartbeat
from l3agent.agent.housekeeping import Housekeeping
from l3agent.agent.intake import Intake
from l3agent.agent.pacing import Priority, keep_running
from l3agent.agent.programmer import Programmer
from l3agent.agent.sync import Sync
from l3agent.agent.tracker import Tracker
from l3agent.config import derive
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Transport
from l3agent.state.dataplane import Dataplane

LOG = logging.getLogger(__name__)

# The least urgent work that each fetching thread takes. One is always free for notifications.
_FETCHERS = (Priority.NOTIFIED, Priority.BACKGROUND, Priority.BACKGROUND)


class Agent:
    def __init__(self, conf: Any, transport: Transport, dataplane: Dataplane, rpc_timeout: float) -> None:
        self.conf, self.dataplane = conf, dataplane
        self.host = derive.host(conf)
        self.server = PluginApi(transport, self.host.name)
        # Guards the tracker and the queue, and is notified when either changes.
        self.changed = threading.Condition()
        self.stopping = threading.Event()
        # Every router that the server listed at the start has been tried once.
        self.synced = threading.Event()
        self.tracker = Tracker(self.host)
        self.queue = FetchQueue(conf.l3agent.sync_batch_size)
        self.observers: list[Observer] = [ChangeLog()]

        third_party = [name for name in derive.extension_names(conf) if name not in self.host.extensions]
        if third_party:
            self.observers.append(Extensions(third_party, self.host, self.server))
        fetcher = Fetcher(self.server, self.tracker, self.changed, rpc_timeout)
        self.intake = Intake(
            self.tracker, self.queue, fetcher, self.changed, self.observers, keep_raw=bool(third_party)
        )
        self.sync = Sync(
            self.server,
            self.tracker,
            self.queue,
            self.intake,
            self.changed,
            resync_interval=conf.l3agent.resync_interval,
            base_timeout=rpc_timeout,
        )
        interval = min(
            filter(None, (conf.l3agent.drift_check_interval, conf.agent.check_child_processes_interval))
        )
        self.programmer = Programmer(self.tracker, dataplane, self.changed, self.observers, interval)
        self.housekeeping = Housekeeping(
            dataplane, self.tracker, self.intake, self.changed, self.synced, interval
        )
        self.heartbeat = Heartbeat(conf, self.server, self.tracker, self.changed)
        hold_time = max(conf.l3agent.ha_vrrp_fast_advert_int or conf.ha_vrrp_advert_int, 0.5)
        self.ha_status = HaStatus(
            self.server, dataplane, self.tracker, self.changed, self.observers, hold_time
        )
        self.floating_status = FloatingStatus(self.server)
        self.gateway_release = GatewayRelease(
            self.server,
            transport,
            self.host.name,
            conf.l3agent.agent_gateway_port_grace,
            lambda network_id: self.intake.touched(network_id, None),
        )
        self.observers += [self.ha_status, self.floating_status, self.gateway_release]

        self.intake.on_agent_changed = self.sync.request_full
        self.intake.on_protocol_sign = self.sync.protocol_sign
        self.sync.on_protocol_change = self.gateway_release.schedule
        self.heartbeat.on_revived = functools.partial(self._returned, self.sync.request_full)
        self.heartbeat.on_reconnected = functools.partial(self._returned, self.sync.request_catch_up)
        self.threads: list[threading.Thread] = []
        if conf.agent.check_child_processes_action == "exit" and conf.agent.check_child_processes_interval:
            self.observers.append(DaemonExit(self._give_up))
        self.exit_status = 0
        # The service sets this to end itself.
        self.on_giving_up: Callable[[], None] = self.stopping.set
        self._rebooted = self._swept = False
        self._programming: threading.Thread | None = None

    def _give_up(self) -> None:
        if not self.exit_status:
            self.exit_status = 1
            self.on_giving_up()

    def _returned(self, sync: Callable[[], None]) -> None:
        sync()
        self.ha_status.report_all()

    def start(self, listen: Callable[[], None]) -> None:
        """Returns at once. `listen` opens the agent's queues, and may wait for the broker."""
        survey = self.dataplane.survey()
        self.tracker.adopt_links(survey)
        self.tracker.found(survey.namespaces)
        self.programmer.inherited.update(survey.namespaces)
        self._rebooted = self.host.mode in ("legacy", "dvr_snat") and not survey.in_service

        self._programming = self._run("Programming", self._program)
        self._run("Housekeeping", lambda: self.housekeeping.step(self.stopping))
        self._run("Watching HA states", self.ha_status.listen)
        self._run("Reporting HA states", self.ha_status.report)
        self._run("Reporting floating IPs", self.floating_status.step)
        self._run("Releasing gateway ports", self.gateway_release.step, after=self.synced)
        listening = threading.Event()
        self._run("Connecting", functools.partial(self._connect, listen, listening))
        self._run("The heartbeat", self.heartbeat.step, after=listening)
        # An agent that the server does not know is told that it has no routers.
        self._run("Syncing", self._sync, after=self.heartbeat.registered)
        for lowest in _FETCHERS:
            self._run("Fetching", functools.partial(self.intake.step, lowest), after=self.sync.protocol_known)

    def _run(
        self, name: str, step: Callable[[], object], after: threading.Event | None = None
    ) -> threading.Thread:
        thread = keep_running(name, lambda: (after is None or after.wait(1)) and step(), self.stopping)
        self.threads.append(thread)
        return thread

    def _connect(self, listen: Callable[[], None], listening: threading.Event) -> None:
        listen()
        listening.set()
        self.stopping.wait()

    def _sync(self) -> None:
        if self._rebooted:
            self.server.rewire_ha_ports()
            self._rebooted = False
        self.sync.step()

    def _program(self) -> None:
        with self.changed:
            if not self.synced.is_set() and self.sync.listed and not self.queue.awaits_answers():
                self._finish_first_sync()
            wait = self.programmer.seconds_to_wait()
            if (wait is None or wait > 0) and not self.stopping.is_set():
                self.changed.wait(wait)
                return
        self.programmer.step()

    def _finish_first_sync(self) -> None:
        if not self._swept:
            # Only now is it known which of the `fip-` namespaces that were found have a use.
            self.tracker.wake_unused_floating()
            self._swept = True
        if not self.programmer.backlog():
            LOG.info("The first sync is done: %d components", len(self.tracker.components()))
            self.synced.set()

    def stop(self) -> None:
        """Routers keep running, unless `cleanup_on_shutdown` is set."""
        self.stopping.set()
        with self.changed:
            self.changed.notify_all()
        for part in (self.sync, self.heartbeat, self.ha_status, self.floating_status, self.gateway_release):
            part.wake()
        if self._programming:
            self._programming.join()
        if self.conf.cleanup_on_shutdown and not self.exit_status:
            self._remove_everything()
        self.dataplane.flush()

    def _remove_everything(self) -> None:
        tracker = Tracker(self.host)
        for key in tracker.found(self.dataplane.survey().namespaces):
            tracker.remove(key, Priority.SYNC)
        tracker.wake_unused_floating()
        programmer = Programmer(tracker, self.dataplane, threading.Condition(), self.observers, None)
        while programmer.step():
            pass
