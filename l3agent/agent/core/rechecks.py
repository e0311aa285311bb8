"""Fetches again where a message may have come before the server's commit.

A stock server sends some messages from inside a transaction, and we fetch faster than it commits. Each
message should show as a change in one fetch. A router with more messages than changes is fetched once more
when they have stopped. So a change that was seen costs nothing, and a burst costs one fetch.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from l3agent.agent.core.fetch_queue import FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.tracker import Tracker
from l3agent.loop import Loop, Timer
from l3agent.model.components import ComponentKey
from l3agent.model.router_info import RouterInfo

# Seconds of quiet before each further fetch. Many router updates change nothing for a host, so they get one.
AFTER_ROUTER_UPDATE, AFTER_PUSH = (2.0,), (0.5, 4.0)
# A server that is slow to answer is slow to commit.
_ANSWERS_PER_COMMIT, _LONGEST_WAIT = 3, 30.0


@dataclasses.dataclass
class _Unexplained:
    timer: Timer
    messages: int = 0
    delays: Sequence[float] = ()
    deep: bool = False


def _announced_part(info: RouterInfo) -> object:
    """What changes only with a message. Statuses and bindings change without, and so explain none."""
    router = info.router
    ports = filter(None, (*router.all_interfaces, *router.snat_interfaces, router.gw_port))
    return (
        (router.name, router.enable_snat, router.external_gateway_info, frozenset(router.routes)),
        {(port.id, port.fixed_ips) for port in ports},
        {(ip.id, ip.fixed_ip_address, ip.qos_policy_id) for ip in router.floating_ips},
        {name: set(data) if isinstance(data, tuple) else data for name, data in info.features.items()},
    )


class Rechecks:
    def __init__(self, loop: Loop, tracker: Tracker, queue: FetchQueue) -> None:
        self._loop, self._tracker, self._queue = loop, tracker, queue
        self.unexplained: dict[ComponentKey, _Unexplained] = {}

    def expect_change(self, keys: Iterable[ComponentKey], delays: Sequence[float], *, deep: bool) -> None:
        for key in filter(self._tracker.slot_of, keys):
            if key not in self.unexplained:
                self.unexplained[key] = _Unexplained(Timer(self._loop, functools.partial(self._recheck, key)))
            entry = self.unexplained[key]
            entry.messages, entry.deep = entry.messages + 1, entry.deep or deep
            entry.delays = max(entry.delays, delays, key=len)
            entry.timer.start(delays[0])

    def answered(self, key: ComponentKey, before: RouterInfo | None, now: RouterInfo, seconds: float) -> None:
        if entry := self.unexplained.get(key):
            if before is None or _announced_part(before) != _announced_part(now):
                entry.messages -= 1
            if entry.messages:
                entry.timer.start(max(entry.delays[0], min(_ANSWERS_PER_COMMIT * seconds, _LONGEST_WAIT)))
            else:
                self.unexplained.pop(key).timer.cancel()

    def _recheck(self, key: ComponentKey) -> None:
        entry = self.unexplained[key]
        if not self._tracker.slot_of(key):
            del self.unexplained[key]
        elif self._queue.is_fetching(key):
            entry.timer.start(entry.delays[0])
        else:
            self._queue.put([key], FetchRequest(Priority.SYNC, deep=entry.deep, only_for_news=True))
            entry.delays = entry.delays[1:]
            if not entry.delays:
                del self.unexplained[key]
