"""State reports. They keep the stock agent's identity, so its id, bindings and ports stay this host's."""

import functools
import logging
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from neutron_lib import constants

from l3agent.agent.core import Core, Part
from l3agent.agent.tracker import Contact
from l3agent.errors import ServerError
from l3agent.features import registry
from l3agent.loop import Retries, Timer
from l3agent.model.component_protocol import PROTOCOL_KEY, RPC_VERSION, protocol_name
from l3agent.rpc.transport import AGENT_TOPIC

LOG = logging.getLogger(__name__)

# A report that is sent just before the server declares its queue is lost, so the next follows soon.
_FIRST_SPACING, _LONGEST_SPACING = 3.0, 30.0
# After trouble with the broker, the time that the other connections get to come back.
_SETTLING = 3.0
_MOST_IN_FLIGHT = 24


class Heartbeat(Part):
    """Sends state reports. None waits for the last one's answer, so a lost one does not silence us."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        settings, features = core.settings, core.features
        topics = (topic for feature in features for topic in feature.topics)
        self._resource_versions = {name: v for topic in topics for name, v in topic.resource_versions.items()}
        working = {*registry.third_party(settings.host), *(name for f in features for name in f.extensions)}
        self._reported_by_features = {
            "extensions": [name for name in settings.host.extensions if name in working],
            **{key: value for feature in features for key, value in feature.reported.items()},
        }
        self._host, self._settings = settings.host, settings
        self._next, self._settled = Timer(core.loop, self.beat), Timer(core.loop, self.beat)
        self._retries = Retries(core.loop, "The heartbeat", self.beat)
        self._in_flight = self._unanswered = 0
        # Contact was lost, and so notifications may have been.
        self._interrupted = False
        self.registered = False
        self.last_success: float | None = None
        # What the report says beyond the agent's settings and counts.
        self.more_configurations: Callable[[], dict[str, object]] = dict

    def _state(self, more: dict[str, object]) -> dict[str, Any]:
        routers = {c.router_id: c.info.router for c in self._tracker.confirmed()}.values()
        state = {
            "binary": constants.AGENT_PROCESS_L3,
            "host": self._host.name,
            "topic": AGENT_TOPIC,
            "agent_type": constants.AGENT_TYPE_L3,
            "availability_zone": self._settings.availability_zone,
            "uuid": str(uuid.UUID(int=self._loop.random.getrandbits(128), version=4)),
            "resource_versions": dict(self._resource_versions),
            "configurations": {
                "agent_mode": self._host.mode,
                "handle_internal_only_routers": self._host.internal_only_routers,
                "interface_driver": self._settings.conf.interface_driver,
                "log_agent_heartbeats": self._settings.log_agent_heartbeats,
                **self._reported_by_features,
                "component_rpc_version": RPC_VERSION,
                PROTOCOL_KEY: protocol_name(self._core.has_plugin),
                "routers": len(routers),
                "ex_gw_ports": sum(router.gw_port is not None for router in routers),
                "interfaces": sum(len(router.all_interfaces) for router in routers),
                "floating_ips": sum(len(router.floating_ips) for router in routers),
                **more,
            },
        }
        return state if self.registered else state | {"start_flag": True}

    def connection_troubled(self) -> None:
        """Send an extra report once the broker's trouble has ended."""
        if self.registered:
            self._interrupted = True
            self._settled.start(_SETTLING)

    def beat(self) -> Future[None]:
        """Send a report. The future is done when the server has taken it."""
        taken: Future[None] = Future()
        interval, more = self._settings.report_interval, self.more_configurations()
        if not self.registered or self._retries.failures:
            self._next.start(
                min(_FIRST_SPACING * 2 ** min(self._unanswered, 8), interval or _LONGEST_SPACING)
            )
        elif interval:
            self._next.start(interval)
        if self._in_flight < _MOST_IN_FLIGHT:
            self._in_flight, self._unanswered = self._in_flight + 1, self._unanswered + 1
            self._loop.submit(
                functools.partial(self._api.report_state, self._state(more)),
                functools.partial(self._answered, taken, more),
                functools.partial(self._failed, taken),
            )
        return taken

    def _failed(self, taken: Future[None], error: Exception) -> None:
        taken.set_exception(error)
        self._in_flight -= 1
        if self.registered:
            self._interrupted = True
        self._retries.failed(error)

    def _tell(self, contact: Contact) -> None:
        for observer in self._core.observers:
            observer.contact_made(contact)

    def _answered(self, taken: Future[None], more: dict[str, object], status: object) -> None:
        if status is None:
            cause = "the server discarded a report from before its start: if that goes on, check the clocks"
            return self._failed(taken, ServerError(cause))
        taken.set_result(None)
        self._in_flight, self._unanswered = self._in_flight - 1, 0
        self.last_success = self._loop.wall_time()
        if not self.registered or self._retries.failures:
            self._retries.succeeded()
            self._retries.timer.cancel()
            self._next.cancel()
            if self._settings.report_interval:
                self._next.start(self._settings.report_interval)
        if not self.registered:
            self.registered = True
            self._tell("registered")
        elif status in ("revived", "new"):
            LOG.info("The server had given this agent up")
            self._interrupted = False
            self._tell("revived")
        elif self._interrupted and not self._settled.is_running:
            LOG.info("The server answers again")
            self._interrupted = False
            self._tell("reconnected")
        if more != self.more_configurations():
            # This report may have overtaken a newer one.
            self.beat()
