"""`l3agent-privsep-helper`: the privileged process. It reads its paths from the config files itself."""

import contextlib
import logging
import os
import socket
import sys
import threading
import warnings

from oslo_config import cfg
from oslo_config.cfg import ConfigOpts

from l3agent.config.settings import DataplaneSettings
from l3agent.features import registry

# Older releases import eventlet, whose notice of its own deprecation would go to the agent's log.
with warnings.catch_warnings(action="ignore"):
    from oslo_privsep import capabilities, comm, daemon

from l3agent import loading, runtime_tuning, unix_sockets
from l3agent.dataplane.linux_dataplane import LinuxDataplane
from l3agent.dataplane.requirements import raise_file_limit
from l3agent.errors import L3AgentError, one_line
from l3agent.privsep import context, helper_command

# The batches in flight, the long poll for events, housekeeping, and a few commands.
_THREADS = 16
_CLOSE_TIMEOUT = 2.0
_LONGEST_PATH = 4096


class _Daemon(daemon.Daemon):
    def __init__(self, channel: comm.ServerChannel, conf: ConfigOpts, uid: int, gid: int) -> None:
        super().__init__(channel, context.CONTEXT)
        # A container may withhold this one, and the agent works without it.
        self.caps -= {capabilities.CAP_NET_BROADCAST} - set(capabilities.get_caps()[1])
        self._settings = DataplaneSettings(conf, uid, gid)
        self._drivers = registry.driver_types()

    def loop(self) -> None:
        os.umask(0o022)
        # Capabilities are per thread, so the engine's threads must start after they were dropped.
        engine = LinuxDataplane(self._settings, self._drivers)
        context.served.append(engine)
        with contextlib.suppress(OSError):
            super().loop()
        closer = threading.Thread(target=engine.close, daemon=True)
        closer.start()
        closer.join(_CLOSE_TIMEOUT)
        # The next agent need not wait until the kernel has closed all our other sockets.
        engine.give_up_claim()


def main() -> int:
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    try:
        flags = helper_command.config_flags(sys.argv[1:])
        path = os.fsdecode(sys.stdin.buffer.read(_LONGEST_PATH))
        conf = loading.load(flags)
        cfg.CONF.set_override("thread_pool_size", _THREADS, context.CONTEXT.cfg_section)
        service = socket.socket(socket.AF_UNIX)
        service.connect(path)
        _, uid, gid = unix_sockets.peer(service)
        channel = comm.ServerChannel(service)
        server = _Daemon(channel, conf, uid, gid)
    except (L3AgentError, cfg.Error, OSError, ValueError) as error:
        print(one_line(error), file=sys.stderr)
        return 2
    raise_file_limit()
    runtime_tuning.import_without_eventlet("ovs.poller")
    runtime_tuning.tune()
    # The service waits for the root helper to end before it accepts the connection.
    if os.fork():
        os._exit(0)
    os.setsid()
    daemon.replace_logging(daemon.PrivsepLogHandler(channel), logging.getLogger())
    logging.getLogger().setLevel(logging.WARNING)
    # The service leaves out what its config does not ask for.
    logging.getLogger("l3agent").setLevel(logging.DEBUG)
    server.run()
    # A long poll may still be waiting in the pool.
    os._exit(0)


if __name__ == "__main__":
    sys.exit(main())
