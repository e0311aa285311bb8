"""The log of `[network_log]`, which the features that log packets or connections share."""

import collections
import contextlib
import logging
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from oslo_log import handlers

from l3agent.config import journal
from l3agent.config.settings import Settings, option
from l3agent.errors import ConfigError
from l3agent.features.feature import Series
from l3agent.loop import Loop
from l3agent.state.diagnostics import Finding

LOG = logging.getLogger(__name__)

# The lines tell where tenants' traffic goes.
_MODE = 0o640
_MOST_WAITING = 10_000
_WARNING_SPACING = 60.0

# Each line with its time. None stands for one that cannot be made, and counts as lost.
Lines = Iterable[tuple[str | None, float]]


class NetworkLogSettings(Settings):
    path: str | None = option(
        "network_log",
        None,
        "The file for the log of filtered packets and the NAT log. If unset, they go to the journal under "
        "use_journal, and otherwise to syslog.",
        name="local_output_log_base",
    )
    _rate: int = option(
        "network_log",
        100,
        "Most packets a second that each logging rule logs, and connections that each router does. At "
        "least 100.",
        name="rate_limit",
    )
    _burst: int = option(
        "network_log", 25, "Most packets that a logging rule logs at once. At least 25.", name="burst_limit"
    )

    @property
    def rate(self) -> int:
        """A second: packets for each port, direction, family and verdict; or a router's connections."""
        return max(self._rate, 100)

    @property
    def burst(self) -> int:
        return max(self._burst, 25)

    def doctor(self) -> Iterator[Finding]:
        if self.path:
            path = Path(self.path).absolute()
            if not os.access(path if path.exists() else path.parent, os.W_OK) or path.is_dir():
                text = f"[network_log] local_output_log_base: cannot write {path}"
                yield Finding("log", "error", text, "give it to the agent's user")


class _FileHandler(logging.Handler):
    """A handler that opens the file for each line, and so lets a rotated log go at once."""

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
    return handlers.OSJournalHandler() if settings.conf.use_journal else handlers.OSSysLogHandler()


class NetworkLog:
    """One feature's lines, written in order by a worker. A slow disk loses lines, and delays nothing."""

    def __init__(self, loop: Loop, name: str, settings: NetworkLogSettings) -> None:
        self._loop, self._name = loop, name
        try:
            self._handler = _handler(settings)
        except OSError as error:
            raise ConfigError(
                f"[network_log] local_output_log_base: cannot write {settings.path} ({error.strerror})"
            ) from None
        # Each with the number of its lines that count. The first is being written.
        self.waiting: collections.deque[tuple[Lines, int]] = collections.deque()
        self._backlog, self._warned_at = 0, -math.inf
        self.written = self.lost = 0

    def add(self, lines: Lines, count: int = 0) -> bool:
        """Queue lines, which a worker takes from the iterable. False if `count` of them find no room.

        Without a `count` they are about the log itself, and are neither refused nor counted.
        """
        if count and self._backlog >= _MOST_WAITING:
            return False
        self.waiting.append((lines, count))
        self._backlog += count
        if len(self.waiting) == 1:
            self._write_next()
        return True

    def count_lost(self, count: int) -> None:
        self.lost += count
        if count and self._loop.now() > self._warned_at + _WARNING_SPACING:
            self._warned_at = self._loop.now()
            LOG.warning("The %s has lost %d lines since the start", self._name, self.lost)

    def _write_next(self) -> None:
        lines, count = self.waiting[0]

        def ended(results: list[bool]) -> None:
            if count:
                self.written += sum(results)
                self.count_lost(results.count(False))
            self.waiting.popleft()
            self._backlog -= count
            if self.waiting:
                self._write_next()

        def failed(error: Exception) -> None:
            LOG.error("The %s cannot be written", self._name, exc_info=error)
            ended([False] * count)

        self._loop.submit(lambda: [bool(line and self._write(line, at)) for line, at in lines], ended, failed)

    def _write(self, line: str, time: float) -> bool:
        record = logging.LogRecord("l3agent.network_log", logging.INFO, "", 0, line, (), None)
        record.created = time
        try:
            self._handler.emit(record)
        except OSError:
            return False
        return True


def line_counts(name: str, log: NetworkLog | None) -> Series:
    values = {("written",): log.written if log else 0, ("lost",): log.lost if log else 0}
    return Series(
        f"{name}_lines",
        f"Lines of the {name.replace('_', ' ')} that were written or lost.",
        ["fate"],
        values,
        is_counter=True,
    )
