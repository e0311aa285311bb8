"""`l3agent keeper`: run the daemons for an agent in another container. It takes the agent's flags."""

import logging
import os
import signal
import threading

import l3agent
from l3agent import loading
from l3agent.config import logs
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons.keeper import Keeper
from l3agent.dataplane.requirements import raise_file_limit
from l3agent.errors import ConfigError, L3AgentError
from l3agent.features import registry

LOG = logging.getLogger(__name__)


def main(argv: list[str]) -> int:

    conf = loading.load(
        argv,
        usage="l3agent keeper [--config-file FILE]... [--config-dir DIR]... [OPTIONS]",
        description="Start and signal the daemons for the agent, so that they outlive its container.",
        epilog="example: l3agent keeper --config-file neutron.conf --config-file l3_agent.ini",
    )
    settings = DataplaneSettings(conf, os.getuid(), os.getgid())
    settings.validate()
    if settings.keeper_path is None:
        raise ConfigError(
            "[l3agent] keeper_path is not set", "name a directory that is shared with the agent"
        )
    if os.geteuid() != 0:
        raise L3AgentError("the daemons need privileges", "run the keeper as root")
    logs.set_up(conf)
    raise_file_limit()
    os.umask(0o022)
    with Keeper(
        settings, [program for driver in registry.driver_types() for program in driver.programs]
    ) as keeper:
        # A mask would be inherited by the daemons, so these are handlers.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: threading.Thread(target=keeper.shutdown).start())
        for number in (signal.SIGHUP, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        LOG.info("The keeper of l3agent %s serves %s", l3agent.__version__, settings.keeper_path)
        keeper.serve_forever()
    LOG.info("Stopping")
    keeper.resign()
    return 0
