"""Where the lines of `[network_log]` go."""

import contextlib
import logging
import os

from oslo_log import handlers

from l3agent.config import journal
from l3agent.config.agent_settings import NetworkLogSettings
from l3agent.errors import ConfigError

# The lines tell where tenants' traffic goes.
_MODE = 0o640


class _FileHandler(logging.Handler):
    """It opens the file for each line, so a log that is rotated or deleted is let go at once."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = os.path.abspath(path)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s\n", "%Y-%m-%d %H:%M:%S"))
        self._append("")
        # It may be another user's file, or a device.
        with contextlib.suppress(PermissionError):
            if os.path.isfile(path):
                os.chmod(path, os.stat(path).st_mode & 0o770)

    def _append(self, text: str) -> None:
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, _MODE)) as file:
            file.write(text.encode())

    def emit(self, record: logging.LogRecord) -> None:
        self._append(self.format(record))


def _handler(settings: NetworkLogSettings) -> logging.Handler:
    if settings.path:
        return _FileHandler(settings.path)
    handlers.journal = handlers.journal or journal  # type: ignore[attr-defined]
    return handlers.OSJournalHandler() if settings.use_journal else handlers.OSSysLogHandler()


class NetworkLog:
    def __init__(self, settings: NetworkLogSettings) -> None:
        try:
            self._handler = _handler(settings)
        except OSError as error:
            raise ConfigError(
                f"[network_log] local_output_log_base: cannot write {settings.path} ({error.strerror})"
            ) from None

    def write(self, line: str, time: float) -> bool:
        """False if the line is lost."""
        record = logging.LogRecord("l3agent.network_log", logging.INFO, "", 0, line, (), None)
        record.created = time
        try:
            self._handler.emit(record)
        except OSError:
            return False
        return True
