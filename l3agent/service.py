"""The running agent: its parts on a threaded loop, with the operators' sockets."""

import functools
import threading
from collections.abc import Callable

from l3agent import runtime_tuning
from l3agent.admin.operations import Operations, SystemdNotifier
from l3agent.admin.status import AgentView
from l3agent.agent import saved_routers
from l3agent.agent.assembly import Agent
from l3agent.config.settings import AgentSettings
from l3agent.errors import L3AgentError
from l3agent.features import registry
from l3agent.loop import Retries
from l3agent.rpc.transport import Endpoint, RpcTimeouts, Transport
from l3agent.state.dataplane import Dataplane
from l3agent.threads import ThreadedLoop, WatchedThreads

# Opens the agent's queues, with these endpoints by topic. It may wait for the broker.
Listen = Callable[[dict[str, list[Endpoint]]], None]


class Service:
    def __init__(
        self,
        settings: AgentSettings,
        transport: Transport,
        timeouts: RpcTimeouts,
        dataplane: Dataplane,
        ask_to_stop: Callable[[], None],
        on_fault: Callable[[], object],
    ) -> None:
        """`ask_to_stop` has another thread call `stop`. `on_fault` ends the process at once."""
        self._settings, self._dataplane, self._ask_to_stop = settings, dataplane, ask_to_stop
        threads = WatchedThreads()
        self.loop = ThreadedLoop(threads, on_fault)
        host = settings.host
        saved = saved_routers.SavedRouters(settings.state_path, host, registry.enabled(host, settings.conf))
        self.agent = Agent(self.loop, settings, transport, timeouts, dataplane, saved, self._give_up)
        self._view = AgentView(settings, self.loop, self.agent, dataplane, threads)
        self._operations: Operations | None = None
        self.stopping = threading.Event()
        self.exit_status = 0

    def open_sockets(self, notifier: SystemdNotifier) -> Operations:
        """The caller must hold the host's claim. They answer once the service has started."""
        self._operations = Operations(self._view, notifier)
        self._operations.start()
        return self._operations

    def connection_troubled(self) -> None:
        self.loop.post(self.agent.heartbeat.connection_troubled)

    def start(self, listen: Listen) -> None:
        """Returns at once."""

        def connect() -> None:
            opening = functools.partial(
                listen, self.agent.endpoints | (self._operations.endpoints if self._operations else {})
            )
            self.loop.submit(opening, lambda _: self.agent.heartbeat.beat(), retries.failed)

        survey, retries = self._dataplane.survey(), Retries(self.loop, "Connecting", connect)
        saved_routers.discard(self._settings.state_path, keep=set(survey.namespaces))
        self.loop.post(lambda: self.agent.start(survey))
        self.loop.post(connect)
        self.loop.when(lambda: self.agent.synced).add_done_callback(
            lambda _: runtime_tuning.return_free_memory()
        )
        self.loop.start(self.agent.advance)

    def _give_up(self) -> None:
        if not self.exit_status:
            self.exit_status = 1
            self._ask_to_stop()

    def stop(self) -> None:
        """Routers keep running, unless `cleanup_on_shutdown` is set."""
        self.stopping.set()
        if self._operations:
            self._operations.stopping()
        remove = self._settings.cleanup_on_shutdown and not self.exit_status
        try:
            self.loop.ask(lambda: self.agent.stop(remove_routers=remove))
            self.loop.when(self.agent.has_stopped).result(None if remove else self._settings.stuck_after)
        except TimeoutError:
            raise L3AgentError("the dataplane has not finished its batch") from None
        finally:
            self.loop.close()
            if self._operations:
                self._operations.close()
        self._dataplane.flush()
