"""The control socket, the probes and the link to systemd, started and stopped with the agent."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from l3agent.admin import show, status, tracing
from l3agent.admin.control import ControlSocket
from l3agent.admin.drain import Drain
from l3agent.admin.status import Status
from l3agent.admin.systemd import SystemdNotifier
from l3agent.agent.core import Agent
from l3agent.agent.pacing import keep_running
from l3agent.host import neighbour_tables, running
from l3agent.model.values import IP, PortNumber
from l3agent.state.diagnostics import Protocol, Trace
from l3agent.state.names import NamespaceName

LOG = logging.getLogger(__name__)

_STATUS_LINE_SECONDS = 10.0


class Operations:
    """Making it opens the sockets, so that a taken port stops start-up."""

    def __init__(self, agent: Agent, notifier: SystemdNotifier) -> None:
        self._agent, self._notifier = agent, notifier
        self._drain = Drain(agent)
        agent.observers.append(self._drain)
        self._announced = False
        self._closed = threading.Event()
        self._steps: dict[str, Callable[[], object]] = {"Reading what is drained": self._load_drained}
        self._closers: list[Callable[[], None]] = []
        if agent.conf.l3agent.metrics_port:
            self._open_web(agent.conf.l3agent)
        commands = (self.status, self.show, self.trace, self.drain, self.undrain)
        control = ControlSocket(agent.conf.state_path, {command.__name__: command for command in commands})
        self._steps["The control socket"] = control.accept
        self._closers.append(control.close)
        running.remember(agent.conf.state_path)
        if notifier:
            self._steps["Notifying systemd"] = self._notify

    def _open_web(self, options: Any) -> None:
        from l3agent.admin.metrics import Metrics
        from l3agent.admin.web import Page, WebServer

        def probe(read_reasons: Callable[[], list[str]]) -> Page:
            def page() -> tuple[bool, bytes]:
                reasons = read_reasons()
                return not reasons, ("\n".join(reasons or ["ok"]) + "\n").encode()

            return page

        metrics = Metrics(self._agent, lambda: self.status(None))
        pages = {
            "/metrics": lambda: (True, metrics.render()),
            "/live": probe(lambda: list(filter(None, [status.stuck(self._agent)]))),
            "/ready": probe(lambda: self.status(None).reasons),
        }
        web = WebServer(options.metrics_address, options.metrics_port, pages)
        self._agent.observers.append(metrics)
        self._steps |= {
            "Serving metrics": web.accept,
            "Sampling conntrack": lambda: metrics.sample(self._closed),
        }
        self._closers.append(web.close)

    def start(self) -> None:
        for table in neighbour_tables.read():
            if table.is_small:
                LOG.warning(
                    "All routers share room for %d neighbours: set %s to %d or more",
                    table.limit,
                    table.sysctl,
                    neighbour_tables.ADVISED_LIMIT,
                )
        for name, step in self._steps.items():
            keep_running(name, step, self._closed)

    def stopping(self) -> None:
        self._notifier.send("STOPPING=1")

    def close(self) -> None:
        self._closed.set()
        while self._closers:
            self._closers.pop()()

    def _load_drained(self) -> None:
        self._drain.load()
        self._closed.wait()

    def _notify(self) -> None:
        """Start-up ends when every router has been tried, so that one bad router cannot hold it up."""
        agent, notifier = self._agent, self._notifier
        synced, now = agent.synced.is_set(), self.status(None)
        lines = [f"STATUS={'; '.join(now.reasons) or f'ready, {len(now.components)} components'}"]
        lines += ["READY=1"] if synced and not self._announced else []
        lines += ["WATCHDOG=1"] if now.live and notifier.watchdog_interval else []
        self._announced |= notifier.send(*lines) and synced
        pause = min(notifier.watchdog_interval or _STATUS_LINE_SECONDS, _STATUS_LINE_SECONDS)
        (self._closed if synced else agent.synced).wait(pause)

    def status(self, router: str | None) -> Status:
        answer = status.read(self._agent, self._drain.drained)
        if router is not None:
            router_id = status.find_router(answer.components, router)
            answer.components = [row for row in answer.components if row.router_id == router_id]
        return answer

    def show(self, router: str) -> dict[str, Any]:
        rows = self.status(None).components
        return show.describe(self._agent, status.find_router(rows, router), rows)

    def trace(
        self,
        router: str,
        source: IP,
        destination: IP,
        protocol: Protocol,
        port: PortNumber | None,
        device: str | None,
    ) -> Trace:
        router_id = status.find_router(self.status(None).components, router)
        return tracing.trace(self._agent, router_id, source, destination, protocol, port, device)

    def drain(self, namespaces: list[NamespaceName]) -> dict[str, str]:
        staying = self._drain.drain(namespaces)
        for name in namespaces:
            LOG.info("%s %s", name, f"is not drained: {staying[name]}" if name in staying else "is drained")
        return staying

    def undrain(self, namespaces: list[NamespaceName]) -> dict[str, str]:
        failures = self._drain.undrain(namespaces)
        for name in set(namespaces) - failures.keys():
            LOG.info("%s is no longer drained", name)
        return failures
