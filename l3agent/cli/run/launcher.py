"""The agent as an oslo.service: start-up checks, signals and shutdown.

oslo.service's backend is chosen before this is imported.
"""

import contextlib
import logging
import os
import queue
import signal
from collections.abc import Iterator
from typing import NoReturn, cast

from oslo_config import cfg
from oslo_config.cfg import ConfigOpts
from oslo_service import service

import l3agent
from l3agent import ending, loading, runtime_tuning
from l3agent.admin.operations import SystemdNotifier
from l3agent.config import logs
from l3agent.config.settings import AgentSettings
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.host import compatibility
from l3agent.host import running as exclusion
from l3agent.host.screen import Screen
from l3agent.privsep.client import PrivilegedDataplane
from l3agent.rpc.client import Listener, RpcClient
from l3agent.rpc.transport import RpcTimeouts
from l3agent.service import Service
from l3agent.state.dataplane import Dataplane

LOG = logging.getLogger(__name__)


class _Service(service.ServiceBase):
    def __init__(self, running: Service, listener: Listener, privileged: PrivilegedDataplane) -> None:
        self._running, self._listener, self._privileged = running, listener, privileged

    def start(self) -> None:
        # The launchers would hang, or call `stop`, which ends with status 0.
        with ending.on_failure():
            self._running.start(self._listener.start)

    def wait(self) -> None:
        # With a timeout, so that signals are seen.
        while not self._running.stopping.wait(1):
            pass

    def reset(self) -> None:
        """SIGHUP has made oslo.log read `debug` again, and that is all that it changes."""

    def stop(self) -> NoReturn:
        with ending.on_failure():
            LOG.info("Stopping")
            try:
                self._running.stop()
            except L3AgentError as error:
                LOG.warning("Delayed work is left for the next start: %s", error)
            self._privileged.close()
            ending.now(self._running.exit_status)


def _has_terminal() -> bool:
    try:
        return os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        return False


class _ThreadedService(_Service):
    """Handles its own signals: this backend's launcher has no handlers in 4.3, and ends on SIGHUP in 4.5."""

    def start(self) -> None:
        self._conf = cfg.CONF
        self._conf.register_opts(dict(service.list_opts())[None])
        self._requests: queue.SimpleQueue[str] = queue.SimpleQueue()
        signal.signal(signal.SIGTERM, self._ask_to_stop)
        signal.signal(signal.SIGHUP, self._ask_to_stop if _has_terminal() else self._ask_to_reload)
        for at_once in (signal.SIGINT, signal.SIGALRM):
            signal.signal(at_once, lambda *_: os._exit(1))
        super().start()

    def _ask_to_stop(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.alarm(self._conf.graceful_shutdown_timeout)
        self._requests.put("stop")

    def _ask_to_reload(self, *_: object) -> None:
        self._requests.put("reload")

    def wait(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty), _surviving_a_bad_config():
                # With a timeout, so that a signal that reached another thread is seen.
                if self._requests.get(timeout=1) == "stop":
                    self.stop()
                self._conf.mutate_config_files()


@contextlib.contextmanager
def _surviving_a_bad_config() -> Iterator[None]:
    """logrotate may send SIGHUP while a file is half edited."""
    try:
        yield
    except (cfg.Error, ConfigError) as error:
        LOG.error("The config was not read again: %s", one_line(error))


def run(conf: ConfigOpts, flags: list[str], backend: str) -> int:
    """Whatever can be found wrong at once is raised before anything on the host changes."""
    notifier = SystemdNotifier()
    logs.set_up(conf, on_eventlet=backend == "eventlet")
    for doubt in loading.doubts(conf, flags):
        LOG.warning("%s", doubt)
    loading.validate(conf)
    compatibility.check(conf)
    client, privileged = RpcClient(conf), PrivilegedDataplane(conf, flags)
    dataplane = cast(Dataplane, privileged)
    running = Service(
        AgentSettings(conf),
        Screen(client, conf.host),
        RpcTimeouts(client.timeout, client.max_timeout),
        dataplane,
        ask_to_stop=lambda: os.kill(os.getpid(), signal.SIGTERM),
        on_fault=lambda: ending.now(ending.TROUBLE),
    )
    runtime_tuning.tune()
    with exclusion.claim(conf.state_path):
        dataplane.claim_host()
        dataplane.check()
        client.on_trouble(running.connection_troubled)
        running.open_sockets(notifier)
        LOG.info(
            "l3agent %s starts on host %s in mode %s, on %s",
            l3agent.__version__,
            conf.host,
            conf.agent_mode,
            backend,
        )
        parts = (running, Listener(client, conf.host), privileged)
        if backend == "threading":
            return int(service.launch(conf, _ThreadedService(*parts), no_fork=True).wait())
        launcher = service.launch(conf, _Service(*parts), restart_method="mutate")
        while True:
            with _surviving_a_bad_config():
                return int(launcher.wait() or 0)
