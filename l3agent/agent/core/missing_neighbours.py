"""Keeps a neighbour that a stock server's reply lacks, until a later reply agrees.

That server lists only bound ports. A port is unbound for a moment at each step of a migration, and no
message follows its binding. A port that is really gone has its own message, so the wait costs nothing.
"""

import functools

from msgspec.structs import replace

from l3agent.agent.core.fetch_queue import FetchInFlight, FetchQueue, FetchRequest
from l3agent.agent.core.pacing import Priority
from l3agent.agent.core.tracker import Tracker
from l3agent.loop import Loop, Timer
from l3agent.model.components import ComponentKey
from l3agent.model.router import Neighbour
from l3agent.model.router_info import RouterInfo

_TIME_TO_BIND = 5.0


class MissingNeighbours:
    def __init__(self, loop: Loop, tracker: Tracker, queue: FetchQueue) -> None:
        self._loop, self._tracker, self._queue = loop, tracker, queue
        # By subnet and entry, the time from which a fetch that lacks it is believed.
        self.doubts: dict[ComponentKey, dict[tuple[str, Neighbour], float]] = {}

    def kept_in(self, answer: RouterInfo, key: ComponentKey, fetch: FetchInFlight) -> RouterInfo:
        before = self._tracker.info(key)
        if before is None or before.neighbours == answer.neighbours:
            if fetch.requests[key].deep:
                self.doubts.pop(key, None)
            return answer
        earlier, doubts, neighbours = self.doubts.pop(key, {}), {}, dict(answer.neighbours)
        deadline = self._loop.now() + _TIME_TO_BIND
        for subnet, listed in answer.neighbours.items():
            addresses = {entry.ip_address for entry in listed}
            missing = [e for e in before.neighbours.get(subnet, ()) if e.ip_address not in addresses]
            kept = [e for e in missing if fetch.began < earlier.get((subnet, e), deadline)]
            doubts.update({(subnet, e): earlier.get((subnet, e), deadline) for e in kept})
            neighbours[subnet] = (*listed, *kept)
        if doubts:
            self.doubts[key] = doubts
            if doubts.keys() - earlier.keys():
                Timer(self._loop, functools.partial(self._ask_again, key)).by(deadline)
        return replace(answer, neighbours=neighbours)

    def _ask_again(self, key: ComponentKey) -> None:
        if not self._tracker.slot_of(key):
            self.doubts.pop(key, None)
        elif key in self.doubts:
            self._queue.put([key], FetchRequest(Priority.SYNC, deep=True))
