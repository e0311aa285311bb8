"""Gives an HA router to another member, for `drain` and `rebalance`, and takes it back if that fails.

keepalived runs throughout, and steps down by itself. So an agent that is killed midway leaves VRRP at work.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from l3agent.dataplane.daemons import programs
from l3agent.features.ha.adverts import HIGHEST, LOWEST, RESIGNING, HaPort, skew_time
from l3agent.features.ha.feature import Handover, VrrpSettings
from l3agent.features.ha.fitness import Successor
from l3agent.features.ha.member import HaMember
from l3agent.features.ha.probes import Probe, Target, Uplink
from l3agent.model.values import Mac
from l3agent.state.handover import NO_LIVE_PEER, Fitness, Peer, Rejection

# With this priority, it gives way to any member that takes over.
_LEAVING = LOWEST + 1
_ARP_TIMEOUT, _ASKING_INTERVAL = 3.0, 0.1
# For a peer whose host is busy.
_SLACK = 1.5
_TRIES = 3
# The best first.
_WORDS = {"fit": "fit", "unknown": "not known to be fit", "unfit": "unfit"}


def choose(successors: list[Successor], to: Peer | None) -> tuple[Peer | None, Fitness]:
    """The standby that is to take over, and its fitness. None leaves the choice to VRRP."""
    reported = [one for one in successors if not to or one.peer.address == to.address]
    if not reported:
        return to, Fitness("unknown", "no standby has reported on itself")
    results = ((one, one.fitness or Fitness("unfit", "it has not finished its test")) for one in reported)
    best, found = min(results, key=lambda result: list(_WORDS).index(result[1].state))
    reason = found.reason and f"the standby on {best.host} is {_WORDS[found.state]}: {found.reason}"
    return best.peer, replace(found, reason=reason)


class MemberHandover:
    """One handover. The caller has the namespace's turn, and asks for a pass afterwards."""

    def __init__(
        self,
        member: HaMember,
        port: HaPort,
        settings: VrrpSettings,
        order: Handover,
        rejoin: Callable[[], None],
    ) -> None:
        self._member, self._port, self._settings, self._rejoin = member, port, settings, rejoin
        self._order, self._name, self._keepalived = order, order.name, member.keepalived

    def _is_primary(self) -> bool:
        return self._keepalived.is_primary(self._name)

    def hand_over(self, to: Peer | None, witnesses: dict[Target, Mac], priority: int) -> Rejection | None:
        """Move the router. `priority` is the one to go back to, if it stays in its group."""
        if self._keepalived.vrrp_child(self._name) is None:
            return Rejection("its keepalived does not run")
        self._keepalived.load_now(self._name, replace(self._order.vrrp, priority=_LEAVING))
        try:
            refusal = self._move(to, witnesses)
            if self._order.drain and not refusal:
                self._member.drain(self._name)
            return refusal
        finally:
            self._keepalived.reconfigure(self._name, replace(self._order.vrrp, priority=priority))

    def _move(self, to: Peer | None, witnesses: dict[Target, Mac]) -> Rejection | None:
        peer = self._resign(to)
        if peer is None or not programs.until(lambda: not self._is_primary(), _SLACK):
            return Rejection("that member did not take over" if to else NO_LIVE_PEER)
        if silent := self._silent_port(witnesses):
            reason = f"the member at {peer.address} took over, but does not answer on {silent}"
            if any(self._take_back(peer) for _ in range(_TRIES)):
                return Rejection(f"{reason}, so the router was taken back", was_undone=True)
            return Rejection(f"{reason}, and the router could not be taken back", is_outage=True)
        if self._order.to and peer.address != self._order.to.address:
            return Rejection(f"another member took over, at {peer.address}", is_outage=True)
        return None

    def _resign(self, to: Peer | None) -> Peer | None:
        """Follow each of keepalived's adverts with a resignation, so that a skew time fits before the next.

        This member forwards until it hears the one that has taken over.
        """
        port = self._port
        for heard in port.adverts(2 * self._settings.interval + _SLACK):
            if port.is_rival(heard):
                return heard.sender
            if heard.priority == _LEAVING:
                port.advertise(RESIGNING, to.mac if to else None)
        # It may have taken the last resignation.
        return port.active_peer(skew_time(self._settings, 0))

    def _silent_port(self, witnesses: dict[Target, Mac]) -> str | None:
        """A port on which a neighbour answers ARP, and the new active member does not."""
        vrrp = self._order.vrrp
        own = {a.device: Target(a.device, a.cidr.ip) for a in reversed(vrrp.addresses) if a.cidr.version == 4}
        neighbours: dict[Target, Mac | None] = dict(witnesses)
        if gateway := Uplink.of(vrrp).gateway:
            neighbours.setdefault(gateway)
        # On a fabric, the new one may be in another rack.
        asked = {own[one.device] for one in neighbours if one.device in own}
        asked = {one for one in asked if not (one.is_outside and vrrp.checks_by_arp)}
        found, deadline = set[Target](), time.monotonic() + _ARP_TIMEOUT
        with Probe(self._name, vrrp, self._port.mac, lambda channel: channel.close()) as probe:
            while not asked <= found and time.monotonic() < deadline:
                probe.ask(
                    item for item in (neighbours | dict.fromkeys(asked)).items() if item[0] not in found
                )
                time.sleep(_ASKING_INTERVAL)
                found.update(probe.answers())
        return min({one.device for one in asked - found} & {one.device for one in found}, default=None)

    def _take_back(self, peer: Peer) -> bool:
        """Outbid the peer, so that it steps down. Then resign for it, with the shortest skew time of all."""
        port, skew = self._port, skew_time(self._settings, self._order.vrrp.priority)
        self._keepalived.load_now(self._name, replace(self._order.vrrp, priority=HIGHEST - 1))
        # Under AH, only an advert that follows the peer's last one counts.
        list(port.read())
        port.advertise(HIGHEST, peer.mac)
        # It speaks once more as it steps down.
        list(port.adverts(skew / 4))
        port.advertise_to_all(RESIGNING)
        return programs.until(self._is_primary, skew + _SLACK) and not port.active_peer(skew)

    def leave_as_standby(self) -> Rejection | None:
        """Drain a standby. The active member may be leaving too, so it is heard before and after."""
        is_running = self._keepalived.vrrp_child(self._name) is not None
        timeout = self._settings.interval + _SLACK
        if is_running and not self._port.active_peer(timeout):
            return Rejection(NO_LIVE_PEER)
        self._member.drain(self._name)
        if is_running and not self._port.active_peer(timeout):
            self._rejoin()
            return Rejection("its peer left too, so it has rejoined its group")
        return None
