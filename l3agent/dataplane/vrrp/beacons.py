"""Keeps the switches pointed at the active member.

All members have the same MACs, and a switch believes the last frame. After a split or a late rewiring that
may be the loser's, so the active member speaks again: often at first, and then once a minute.
"""

import dataclasses
import random

from l3agent.dataplane.events.ha_roles import HaRoles
from l3agent.dataplane.events.watcher import EventWatcher
from l3agent.dataplane.linux.announcer import Announcer
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.daemons import Vrrp
from l3agent.state.network import ProxiedAddress

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


@dataclasses.dataclass
class _Beacon:
    vrrp: Vrrp
    # Each restart of the schedule ends the one before.
    schedule: object = None


class Beacons:
    def __init__(self, watcher: EventWatcher, roles: HaRoles, announcer: Announcer) -> None:
        self._watcher, self._announcer = watcher, announcer
        self._beacons: dict[NamespaceId, _Beacon] = {}
        roles.on_news = self._role_heard

    def watch(self, name: NamespaceId, vrrp: Vrrp) -> None:
        with self._watcher.lock:
            if name in self._beacons:
                self._beacons[name].vrrp = vrrp
            else:
                self._beacons[name] = _Beacon(vrrp)

    def forget(self, name: NamespaceId) -> None:
        with self._watcher.lock:
            self._beacons.pop(name, None)

    def _role_heard(self, name: NamespaceId, primary: bool, is_transition: bool) -> None:
        if beacon := self._beacons.get(name):
            beacon.schedule = object()
            if primary:
                self._send_after(name, beacon.schedule, _FIRST_PAUSE if is_transition else _LONGEST_PAUSE)

    def _send_after(self, name: NamespaceId, schedule: object, pause: float) -> None:
        def send() -> None:
            beacon = self._beacons.get(name)
            if beacon and beacon.schedule is schedule:
                self._announcer.announce(
                    name, name, _one_per_port(beacon.vrrp), 1, beacon.vrrp.primary_address.ip
                )
                self._send_after(name, schedule, min(2 * pause, _LONGEST_PAUSE))

        # A whole host's routers change role together, and must not all speak together.
        self._watcher.later(pause * random.uniform(0.5, 1), send)


def _one_per_port(vrrp: Vrrp) -> list[ProxiedAddress]:
    """One frame teaches a switch the port's MAC, and no neighbour's cache has changed."""
    usable = (address for address in vrrp.addresses if not address.cidr.ip.is_link_local_v6)
    chosen: dict[str, ProxiedAddress] = {}
    for address in sorted(usable, key=lambda address: address.cidr.version):
        chosen.setdefault(address.device, ProxiedAddress(address.device, address.cidr.ip))
    return list(chosen.values())
