"""Where the lines of `[network_log]` go."""

import logging
import logging.handlers

from oslo_log import handlers

from l3agent.config import journal
from l3agent.config.agent_settings import NetworkLogSettings
from l3agent.errors import ConfigError


def _handler(settings: NetworkLogSettings) -> logging.Handler:
    if settings.path:
        handler = logging.handlers.WatchedFileHandler(settings.path, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        return handler
    handlers.journal = handlers.journal or journal  # type: ignore[attr-defined]
    return handlers.OSJournalHandler() if settings.use_journal else handlers.OSSysLogHandler()


def _raise(record: logging.LogRecord) -> None:
    raise OSError("the line was not written")


class NetworkLog:
    def __init__(self, settings: NetworkLogSettings) -> None:
        try:
            self._handler = _handler(settings)
        except OSError as error:
            raise ConfigError(
                f"[network_log] local_output_log_base: cannot write {settings.path} ({error.strerror})"
            ) from None
        self._handler.handleError = _raise  # type: ignore[method-assign]

    def write(self, line: str, time: float) -> bool:
        """False if the line is lost."""
        record = logging.LogRecord("l3agent.network_log", logging.INFO, "", 0, line, (), None)
        record.created = time
        try:
            self._handler.handle(record)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._handler.close()
