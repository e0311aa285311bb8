"""The agent as an oslo.service: start-up checks, signals and shutdown."""

import logging
import os
import signal
from typing import Any, cast

from oslo_log import log
from oslo_service import backend

import l3agent
from l3agent.agent import exclusion
from l3agent.agent.core import Agent
from l3agent.config import derive
from l3agent.dataplane.api import Dataplane
from l3agent.dataplane.client import PrivilegedDataplane
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.ops.operations import Operations
from l3agent.ops.systemd import Notifier
from l3agent.rpc.broker import Broker
from l3agent.rpc.listener import Listener

LOG = logging.getLogger(__name__)


def _set_up_logging(conf: Any) -> None:
    quiet = ["oslo_privsep=WARN", "oslo.privsep=WARN", "oslo_service=ERROR", "ovsdbapp=WARN", "asyncio=WARN"]
    log.set_defaults(default_log_levels=[*log.get_default_log_levels(), *quiet])
    try:
        log.setup(conf, "l3agent", fix_eventlet=conf.l3agent.backend == "eventlet")
    except Exception as error:
        raise ConfigError(f"the log cannot be set up: {one_line(error)}") from None


def _launch(
    conf: Any, agent: Agent, listener: Listener, privileged: PrivilegedDataplane, notifier: Notifier
) -> int:
    backend.init_backend(backend.BackendType(conf.l3agent.backend))
    from oslo_service import service

    operations = Operations(agent, notifier)
    agent.on_giving_up = lambda: os.kill(os.getpid(), signal.SIGTERM)

    class Service(service.ServiceBase):
        def start(self) -> None:
            operations.start()
            agent.start(listener.start)

        def wait(self) -> None:
            # With a timeout, so that signals are seen.
            while not agent.stopping.wait(1):
                pass

        def reset(self) -> None:
            """SIGHUP has made oslo.log read `debug` again, and that is all that it changes."""

        def stop(self) -> None:
            LOG.info("Stopping")
            operations.stopping()
            try:
                agent.stop()
            except L3AgentError as error:
                LOG.warning("Delayed work is left for the next start: %s", error)
            operations.close()
            privileged.close()
            # The broker's connections would hold up the exit while it is away.
            logging.shutdown()
            os._exit(agent.exit_status)

    options = {"no_fork": True} if conf.l3agent.backend == "threading" else {}
    return int(service.launch(conf, Service(), restart_method="mutate", **options).wait() or 0)


def run(conf: Any, flags: list[str]) -> int:
    """Whatever can be found wrong at once is raised before anything on the host changes."""
    notifier = Notifier()
    _set_up_logging(conf)
    derive.dataplane(conf, os.getuid(), os.getgid())
    broker = Broker(conf)
    privileged = PrivilegedDataplane(conf, flags)
    agent = Agent(conf, broker, cast(Dataplane, privileged), broker.timeout)
    with exclusion.claim(conf.state_path):
        agent.dataplane.claim_host()
        agent.dataplane.check()
        broker.on_trouble(agent.heartbeat.connection_troubled)
        LOG.info(
            "l3agent %s starts on host %s in mode %s, on %s",
            l3agent.__version__,
            conf.host,
            conf.agent_mode,
            conf.l3agent.backend,
        )
        return _launch(conf, agent, Listener(broker, agent.host, agent.intake), privileged, notifier)
