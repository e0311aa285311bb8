"""State reports. They keep the stock agent's identity, so its id, bindings and ports stay this host's."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from l3agent.agent.tracker import Tracker
from l3agent.errors import ServerError
from l3agent.rpc.listener import pushed_versions
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import COMPONENTS_VERSION

LOG = logging.getLogger(__name__)

# A report that is sent just before the server declares its queue is lost, so early ones wait only briefly.
_FIRST_TIMEOUT = 3.0
# After trouble with the broker, the time that the other connections get to come back.
_SETTLING = 3.0


class Heartbeat:
    def __init__(self, conf: Any, server: PluginApi, tracker: Tracker, lock: threading.Condition) -> None:
        self._conf, self._server, self._tracker, self._lock = conf, server, tracker, lock
        self._interval = conf.agent.report_interval
        self._woken = threading.Event()
        self._due: float | None = 0
        self._failures = 0
        self._interrupted = False
        self.registered = threading.Event()
        self.last_success: float | None = None
        self.on_revived: Callable[[], None] = lambda: None
        self.on_reconnected: Callable[[], None] = lambda: None

    def _state(self) -> dict[str, Any]:
        conf, host = self._conf, self._tracker.host
        with self._lock:
            routers = {c.router_id: c.facts.router for c in self._tracker.components().values()}.values()
        state = {
            "binary": "neutron-l3-agent",
            "host": host.name,
            "topic": "l3_agent",
            "agent_type": "L3 agent",
            "availability_zone": conf.agent.availability_zone,
            "uuid": str(uuid.uuid4()),
            "resource_versions": pushed_versions(host),
            "configurations": {
                "agent_mode": host.mode,
                "handle_internal_only_routers": conf.handle_internal_only_routers,
                "interface_driver": conf.interface_driver,
                "log_agent_heartbeats": conf.agent.log_agent_heartbeats,
                "extensions": conf.agent.extensions,
                "component_rpc_version": COMPONENTS_VERSION,
                "routers": len(routers),
                "ex_gw_ports": sum(router.gw_port is not None for router in routers),
                "interfaces": sum(len(router.all_interfaces) for router in routers),
                "floating_ips": sum(len(router.floating_ips) for router in routers),
            },
        }
        return state if self.registered.is_set() else state | {"start_flag": True}

    def connection_troubled(self) -> None:
        if self.registered.is_set():
            self._interrupted, self._due = True, time.monotonic() + _SETTLING
            self._woken.set()

    def wake(self) -> None:
        self._woken.set()

    def step(self) -> None:
        self._woken.clear()
        if self._due is None or self._due > time.monotonic():
            self._woken.wait(self._due and self._due - time.monotonic())
            return
        timeout = (
            max(self._interval, _FIRST_TIMEOUT) if self.registered.is_set() and not self._failures else None
        )
        try:
            status = self._server.report_state(
                self._state(), timeout or _FIRST_TIMEOUT * (1 + self._failures % 4)
            )
            if status is None:
                raise ServerError(
                    "the server discarded a report from before its start: if that goes on, check the clocks"
                )
        except Exception:
            self._failures += 1
            self._interrupted = self.registered.is_set()
            raise
        self._failures, self.last_success = 0, time.time()
        if self._due is None or self._due <= time.monotonic():
            self._due = time.monotonic() + self._interval if self._interval else None
            interrupted, self._interrupted = self._interrupted, False
            if status in ("revived", "new") and self.registered.is_set():
                LOG.info("The server had given this agent up")
                self.on_revived()
            elif interrupted:
                LOG.info("The server answers again")
                self.on_reconnected()
        self.registered.set()
