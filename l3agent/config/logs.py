"""Setting up the log as the config says."""

import logging

from oslo_log import handlers, log

from l3agent.config import journal
from l3agent.config.conf import Conf, for_library
from l3agent.errors import ConfigError, one_line


def _follow_neutron() -> None:
    """What a config says of the logger `neutron` holds for ours, unless it gives ours a handler."""
    ours = logging.getLogger("l3agent")
    ours.parent = logging.getLogger(None if ours.handlers else "neutron")
    # This empties the loggers' caches of their levels.
    ours.setLevel(ours.level)


def set_up(conf: Conf, *, on_eventlet: bool = False) -> None:
    quiet = ["oslo_privsep=WARN", "oslo.privsep=WARN", "oslo_service=ERROR", "ovsdbapp=WARN", "asyncio=WARN"]
    log.set_defaults(default_log_levels=[*log.get_default_log_levels(), *quiet])
    handlers.journal = handlers.journal or journal  # type: ignore[attr-defined]
    try:
        log.setup(for_library(conf), "l3agent", fix_eventlet=on_eventlet)
    except Exception as error:
        raise ConfigError(f"the log cannot be set up: {one_line(error)}") from None
    _follow_neutron()
