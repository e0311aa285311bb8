"""Setting up the log as the config says."""

import contextlib
import logging

from oslo_config.cfg import ConfigOpts
from oslo_log import handlers, log

from l3agent.config import journal
from l3agent.errors import ConfigError, one_line


def _follow_neutron() -> None:
    """What a config says of the logger `neutron` holds for ours, unless it gives ours a handler."""
    ours = logging.getLogger("l3agent")
    ours.parent = logging.getLogger(None if ours.handlers else "neutron")
    # This empties the loggers' caches of their levels.
    ours.setLevel(ours.level)


_handle = logging.Handler.handle


def _handle_without_raising(handler: logging.Handler, record: logging.LogRecord) -> bool:
    """Lose a line that cannot be logged, in place of failing the code that logs it.

    A file handler raises when it reopens a rotated file on a full disk. Its old file is then closed, which
    frees the space if that was deleted, and the next line opens the new one.
    """
    try:
        return _handle(handler, record)
    except Exception:
        handler.handleError(record)
    if isinstance(handler, logging.FileHandler):
        handler.acquire()
        stream, handler.stream = handler.stream, None
        handler.release()
        if stream:
            with contextlib.suppress(OSError):
                stream.close()
    return False


def set_up(conf: ConfigOpts, *, on_eventlet: bool = False) -> None:
    quiet = ["oslo_privsep=WARN", "oslo.privsep=WARN", "oslo_service=ERROR", "ovsdbapp=WARN", "asyncio=WARN"]
    log.set_defaults(default_log_levels=[*log.get_default_log_levels(), *quiet])
    handlers.journal = handlers.journal or journal  # type: ignore[attr-defined]
    # For all handlers, as SIGHUP can make new ones from `log_config_append`.
    logging.Handler.handle = _handle_without_raising  # type: ignore[assignment]
    try:
        log.setup(conf, "l3agent", fix_eventlet=on_eventlet)
    except Exception as error:
        raise ConfigError(f"the log cannot be set up: {one_line(error)}") from None
    _follow_neutron()
