"""Takes what the dataplane has gathered to the log of `[network_log]`, and counts the lines that are lost."""

import abc
import logging
import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.pacing import Retries

LOG = logging.getLogger(__name__)

_WARNING_SPACING = 60.0

News = TypeVar("News")


class LineCount(NamedTuple):
    written: int
    lost: int


class LogRelay(abc.ABC, Generic[News]):
    """It asks for more only when all is written, so a slow disk loses lines and delays no router."""

    def __init__(self, loop: Loop, name: str, poll: Callable[[], News]) -> None:
        self._loop, self._name, self._poll = loop, name, poll
        self._retries = Retries(loop, f"Writing the {name}", self.listen)
        self.written = self.lost = 0
        self._warned_at = -math.inf

    @abc.abstractmethod
    def _writer(self, news: News) -> Callable[[], LineCount]:
        """Runs on the loop, to look up the routers. What it returns runs on a worker."""

    def listen(self) -> None:
        self._loop.submit(self._poll, self._heard, self._retries.failed)

    def _heard(self, news: News) -> None:
        self._loop.submit(self._writer(news), self._count, self._retries.failed)

    def _count(self, lines: LineCount) -> None:
        self._retries.succeeded()
        self.listen()
        self.written, self.lost = self.written + lines.written, self.lost + lines.lost
        if lines.lost and self._loop.now() > self._warned_at + _WARNING_SPACING:
            self._warned_at = self._loop.now()
            LOG.warning("The %s has lost %d lines since the start", self._name, self.lost)
