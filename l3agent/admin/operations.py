"""The control socket, the probes and the link to systemd, started and stopped with the agent."""

import contextlib
import functools
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from msgspec import Meta
from oslo_config.cfg import ConfigOpts
from oslo_reports import guru_meditation_report, opts

import l3agent
from l3agent.admin import inventory, show, status, summaries, tracing, who
from l3agent.admin.check.commands import Checks
from l3agent.admin.check.local import LocalCheck
from l3agent.admin.control import ControlSocket, ServerThread, call_checked
from l3agent.admin.handovers import Handovers
from l3agent.admin.inventory import Inventory
from l3agent.admin.reach import Reach
from l3agent.admin.standing import Standing
from l3agent.admin.status import AgentView, Status
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.host import running
from l3agent.loop import Timer
from l3agent.model import agent_modes
from l3agent.model.parsing import plain
from l3agent.model.values import IP, PortNumber
from l3agent.rpc import plugin_api
from l3agent.rpc.transport import Endpoint, Message
from l3agent.state.diagnostics import HOST_NEIGHBOUR_LIMIT, Protocol, Trace

LOG = logging.getLogger(__name__)
_STATUS_LINE_SECONDS = 10.0
# Each may hold one of the dataplane's threads, of which most must stay free for the routers.
_DIAGNOSIS_THREADS = 6


class _Package:
    def product_string(self) -> str:
        return "l3agent"

    def version_string_with_package(self) -> str:
        return l3agent.__version__


def set_up_guru_meditation(conf: ConfigOpts) -> None:
    """Have SIGUSR2 write a Guru Meditation Report: each thread's stack, and the config."""
    opts.set_defaults(conf)
    report = guru_meditation_report.TextGuruMeditation
    # Also where a file is the trigger: oslo.reports would then let the signal end the process.
    report.setup_autorun(_Package(), "l3agent", signum=signal.SIGUSR2, conf=conf)
    if trigger := conf["oslo_reports"].file_event_handler:
        try:
            report.setup_autorun(_Package(), "l3agent", conf=conf)
        except OSError as error:
            raise ConfigError(f"[oslo_reports] file_event_handler: {trigger}: {error.strerror}") from None


class SystemdNotifier:
    """Tells systemd of readiness, and feeds its watchdog, by the sd_notify protocol.

    Make it first. It takes the variables out of the environment, where oslo.service and children look.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        watched = microseconds.isdigit() and int(microseconds) > 0 and pid in ("", str(os.getpid()))
        self.watchdog_interval = int(microseconds) / 3e6 if watched else None

    def __bool__(self) -> bool:
        return bool(self._address)

    def send(self, *lines: str) -> bool:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            return bool(self) and bool(sender.sendto("\n".join(lines).encode(), self._address))
        return False


def _methods(commands: Iterable[Callable[..., object]]) -> dict[str, Callable[[object, Message], object]]:
    """Commands as RPC methods, which answer as on the control socket."""

    def serve(command: Callable[..., object], context: object, message: Message) -> object:
        try:
            return {"result": plain(call_checked(command.__name__, command, message))}
        except L3AgentError as error:
            return {"error": one_line(error)}

    return {command.__name__: functools.partial(serve, command) for command in commands}


class Operations:
    """The control socket and the web server. Making it opens them, so a taken port stops the start."""

    def __init__(self, view: AgentView, notifier: SystemdNotifier) -> None:
        self._view, self._notifier = view, notifier
        self._handovers = Handovers(view)
        self._inventory = Inventory(view, self._handovers.drained)
        self._standing, reach = Standing(view, self._handovers.drained), Reach(self._inventory)
        checks = Checks(self._inventory, self._handovers.drained)
        # `drain --host` and the moves call these through the broker.
        for_draining = (
            self.status,
            self._standing.set_host_drained,
            self._handovers.rehearse,
            self._handovers.drain_members,
            self._handovers.undrain,
            self._handovers.without_live_peer,
            reach.uplinks,
            reach.reached,
        )
        # `--cloud` calls these. They only read and probe.
        for_diagnosis: tuple[Callable[..., object], ...] = (
            self.status,
            self.summary,
            self.top,
            self.who,
            *checks.for_other_hosts,
        )
        diagnosis = Endpoint(plugin_api.COMMANDS_VERSION, _methods(for_diagnosis), threads=_DIAGNOSIS_THREADS)
        self.endpoints = {plugin_api.DIAGNOSIS_TOPIC: [diagnosis]}
        if agent_modes.takes_scheduled(view.settings.host.mode):
            self.endpoints[plugin_api.HA_TOPIC] = [self._ha_endpoint(for_draining)]
        self._next_notice, self._announced = Timer(view.loop, self._notify), False
        self._servers: dict[str, ServerThread] = {}
        self._on_the_loop: list[Callable[[], object]] = [
            lambda: view.agent.observers.append(self._handovers),
            self._handovers.load,
            self._standing.start,
        ]
        if view.settings.metrics_port:
            self._open_web(view.settings.metrics_address, view.settings.metrics_port)
        commands = (
            self.show,
            self.trace,
            self.where,
            LocalCheck(checks, self._inventory).check,
            self.top,
            *for_draining,
        )
        self._servers["The control socket"] = ControlSocket(
            view.settings.state_path, {c.__name__: c for c in commands}
        )
        running.remember(view.settings.state_path)

    def _ha_endpoint(self, commands: Iterable[Callable[..., object]]) -> Endpoint:
        """The RPC methods of `rebalance`, and these commands."""
        handovers = self._handovers
        return Endpoint(
            plugin_api.COMMANDS_VERSION,
            {
                "list_members": lambda *_: plain(handovers.members(self._standing.drained)),
                "hand_over": lambda _, message: plain(
                    call_checked("hand_over", handovers.hand_over, message)
                ),
                **_methods(commands),
            },
        )

    def _open_web(self, address: str, port: int) -> None:
        from l3agent.admin.metrics import Metrics, WebServer, probe

        view, metrics = self._view, Metrics(self._inventory, self._status)
        pages = {
            "/metrics": metrics.page,
            "/live": probe(lambda: list(filter(None, [view.loop.ask(lambda: status.stuck(view))]))),
            "/ready": probe(lambda: self._status().reasons),
        }
        self._servers["Serving metrics"] = WebServer(address, port, pages)
        self._on_the_loop += lambda: view.agent.observers.append(metrics), metrics.start_sampling

    def start(self) -> None:
        for table in self._view.dataplane.neighbour_tables():
            if table.is_small:
                LOG.warning(
                    "All routers share room for %d neighbours, and the agent cannot raise that: set %s to %d",
                    table.limit,
                    table.sysctl,
                    HOST_NEIGHBOUR_LIMIT,
                )
        loop = self._view.loop
        for step in self._on_the_loop:
            loop.post(step)
        for name, server in self._servers.items():
            server.start(self._view.threads, name)
        if self._notifier:
            loop.post(self._notify)
            # Start-up ends when every router has been tried, so that one bad router cannot hold it up.
            loop.when(lambda: self._view.agent.synced).add_done_callback(lambda _: loop.post(self._notify))

    def stopping(self) -> None:
        self._notifier.send("STOPPING=1")

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def _notify(self) -> None:
        def sent(arrived: object) -> None:
            self._announced |= arrived is True and now.synced

        notifier, now = self._notifier, status.read(self._view, self._handovers.drained)
        lines = [f"STATUS={'; '.join(now.reasons) or f'ready, {len(now.components)} components'}"]
        lines += ["READY=1"] if now.synced and not self._announced else []
        lines += ["WATCHDOG=1"] if now.live and notifier.watchdog_interval else []
        self._view.loop.submit(lambda: notifier.send(*lines), sent, sent)
        self._next_notice.start(min(notifier.watchdog_interval or _STATUS_LINE_SECONDS, _STATUS_LINE_SECONDS))

    def _status(self) -> Status:
        found = self._view.loop.ask(lambda: status.read(self._view, self._handovers.drained))
        found.drained, found.disabled = self._standing.drained, self._standing.disabled
        return found

    def status(self, router: str | None) -> Status:
        answer = self._status()
        if router is not None:
            router_id, _ = inventory.resolve(self._inventory, answer.components, router)
            answer.components = [row for row in answer.components if row.router_id == router_id]
        status.add_details(self._view, answer.components)
        return answer

    def summary(self) -> dict[str, Any]:
        """`status`, with a size that does not grow with the routers."""
        found = self._status()
        return summaries.of_status(vars(found), list(map(vars, found.components)))

    def who(
        self,
        address: IP,
        port: Annotated[int, Meta(ge=0, le=65535)] | None,
        at: Annotated[float, Meta(ge=0, le=2.3e11)],
        slack: Annotated[float, Meta(ge=0, le=86400)],
        wait: Annotated[int, Meta(ge=1, le=300)],
    ) -> object:
        return who.search(self._inventory, address, port, at, slack, wait)

    def show(self, router: str) -> dict[str, Any]:
        rows = self._status().components
        return show.describe(self._inventory, inventory.resolve(self._inventory, rows, router)[0], rows)

    def trace(
        self,
        router: str,
        source: IP,
        destination: IP,
        protocol: Protocol,
        port: PortNumber | None,
        device: str | None,
    ) -> Trace:
        router_id, _ = inventory.resolve(self._inventory, self._status().components, router)
        return tracing.trace(
            self._inventory, router_id, tracing.TraceQuestion(source, destination, protocol, port, device)
        )

    def where(self, address: IP) -> dict[str, Any]:
        matches, notes = inventory.find(self._inventory, address)
        return {
            "matches": matches,
            "notes": notes,
            "announced": inventory.announced(self._inventory, matches),
        }

    def top(
        self, count: Annotated[int, Meta(ge=1, le=100)], seconds: Annotated[float, Meta(ge=0.1, le=30)]
    ) -> dict[str, Any]:
        return show.top_users(self._inventory, count, seconds)
