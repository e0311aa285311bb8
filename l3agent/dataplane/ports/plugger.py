"""Plugs ports on a thread of its own, so that a switch that hangs holds up only the passes that need it."""

import dataclasses
import threading
from concurrent.futures import Future

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.ports.driver import InterfaceDriver, PortStep
from l3agent.errors import one_line
from l3agent.threads import WatchedThreads

# A transaction with the switch costs more than a port, but a huge router must not have it to itself for long.
_STEPS_PER_ROUND = 200


@dataclasses.dataclass
class _Order:
    steps: list[PortStep]
    done: Future[None]


class Plugger:
    def __init__(self, driver: InterfaceDriver, threads: WatchedThreads) -> None:
        self._driver = driver
        self._orders: list[_Order] = []
        self._changed = threading.Condition()
        self._closed = False
        # While another thread holds this, no port is halfway plugged.
        self.between_rounds = threading.Lock()
        threads.start("The plugger", self._run)

    def order(self, steps: list[PortStep]) -> Future[None]:
        """Failures are left in the steps. Call `begin` once all that can share a transaction is ordered."""
        with self._changed:
            self._orders.append(order := _Order(list(steps), Future()))
        return order.done

    def begin(self) -> None:
        with self._changed:
            if self._orders:
                self._changed.notify()

    def _next_round(self) -> tuple[list[PortStep], list[_Order]]:
        """Its steps, and the orders that it completes. Short ones go first."""
        steps: list[PortStep] = []
        with self._changed:
            self._changed.wait_for(lambda: self._orders or self._closed)
            for order in sorted(self._orders, key=lambda order: len(order.steps)):
                room = _STEPS_PER_ROUND - len(steps)
                steps += order.steps[:room]
                del order.steps[:room]
            complete = [order for order in self._orders if not order.steps]
            self._orders = [order for order in self._orders if order.steps]
        return steps, complete

    def _run(self) -> None:
        while self._orders or not self._closed:
            steps, complete = self._next_round()
            if steps or complete:
                with self.between_rounds:
                    self.execute(steps)
            for order in complete:
                order.done.set_result(None)

    def execute(self, steps: list[PortStep]) -> None:
        try:
            with Netlink(netns.HOST) as host:
                self._driver.execute(host, steps)
        except BaseException as error:
            for step in steps:
                step.error = step.error or one_line(error)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
