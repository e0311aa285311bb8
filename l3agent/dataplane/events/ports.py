"""Events at the ports' other ends: their devices on the host, and their records in the switch."""

import os
import socket

from pyroute2.netlink import rtnl

from l3agent.dataplane.events.drift import DriftDetector, Expected
from l3agent.dataplane.events.kernel import listener
from l3agent.dataplane.events.watcher import EventWatcher, queued
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.netlink_socket import notification
from l3agent.dataplane.ports.driver import InterfaceDriver, outer_name


class PortEvents:
    def __init__(self, watcher: EventWatcher, drift: DriftDetector, driver: InterfaceDriver) -> None:
        self._drift, self._driver = drift, driver
        self._host = Netlink(netns.HOST)
        self._socket = listener(socket.NETLINK_ROUTE, rtnl.RTMGRP_LINK)
        watcher.add_reader(os.dup(self._socket.fileno()), self._read)
        driver.watch(lambda name: watcher.post(lambda: self._changed(name)))

    def _read(self) -> None:
        for event in queued(self._socket):
            self._changed(links.parse(notification(event[0]).payload).name if event else None)

    def _changed(self, name: str | None) -> None:
        """None stands for all."""

        def is_faulty(expected: Expected) -> bool:
            devices = {link.name: link for link in expected.links.values()}
            if any(self._driver.is_wired(device) != was for device, was in expected.wired.items()):
                return True
            return any(
                port.device not in devices or self._driver.fault(self._host, port, devices[port.device])
                for port in expected.ports
                if name in (None, port.device, outer_name(port.device))
            )

        for place in [None] if name else self._drift.watched():
            self._drift.add(place, name, is_faulty)

    def close(self) -> None:
        self._host.close()
        self._socket.close()
