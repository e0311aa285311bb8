"""Gives a router to another member before this one lets go, so that a router never loses its last."""

import contextlib

from l3agent.config.dataplane_settings import VrrpSettings
from l3agent.dataplane.daemons.keepalived import Speaker
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.vrrp import fence, successor
from l3agent.dataplane.vrrp.adverts import HaPort
from l3agent.model.values import IP
from l3agent.state.handover import Handover
from l3agent.state.refusal import NO_LIVE_PEER, Refusal

# For a peer whose host is busy.
_SLACK = 1.5


class MemberHandover:
    """The caller has the namespace's turn."""

    def __init__(self, drivers: Drivers, settings: VrrpSettings, order: Handover) -> None:
        self._drivers, self._settings, self._order = drivers, settings, order
        self._name, self._address = order.name, order.vrrp.primary_address.ip
        self._member = drivers.daemons.ha.member(order.name)

    def run(self) -> Refusal | None:
        with (
            Netlink.open(self._name) as netlink,
            contextlib.closing(HaPort(netlink, self._settings, self._address)) as port,
        ):
            speaker = self._member.keepalived.speaker(self._name)
            if not fence.holds(netlink, self._address):
                return self._leave_as_standby(port, speaker) if self._order.drain else None
            if speaker is None:
                return Refusal("its keepalived does not run")
            return self._hand_over(netlink, port, speaker)

    def _hand_over(self, netlink: Netlink, port: HaPort, speaker: Speaker) -> Refusal | None:
        """While keepalived is paused, this member still forwards, and can go on if nobody takes over."""
        keepalived, to, peer = self._member.keepalived, self._order.to, None
        self._drivers.watchdog.forget(self._name)
        try:
            keepalived.pause(speaker)
            port.forget_heard()
            peer = port.active_peer(port.resign(to.mac if to else None) + _SLACK)
        finally:
            if peer is None:
                keepalived.resume(speaker)
        if peer is None:
            return Refusal("that member did not take over" if to else NO_LIVE_PEER)
        fence.strip(netlink, self._address)
        port.prompt_announcements()
        if self._order.drain:
            self._member.drain(self._name)
        else:
            keepalived.kill()
        refusal = self._judge(port, peer)
        if refusal or not self._order.drain:
            self._rejoin()
        return refusal

    def _judge(self, port: HaPort, peer: IP) -> Refusal | None:
        if silent := successor.silent_ports(self._name, self._order.vrrp, port.link.mac):
            return Refusal(
                f"the member at {peer} took over, but does not answer on {silent[0]}", is_outage=True
            )
        if self._order.to and peer != self._order.to.address:
            return Refusal(f"another member took over, at {peer}")
        return None

    def _leave_as_standby(self, port: HaPort, speaker: Speaker | None) -> Refusal | None:
        """The active member may be leaving at this very moment, so it must be heard before and after."""
        patience = self._settings.interval + _SLACK
        if speaker and not port.active_peer(patience):
            return Refusal(NO_LIVE_PEER)
        self._member.drain(self._name)
        port.forget_heard()
        if speaker and not port.active_peer(patience):
            self._rejoin()
            return Refusal("its peer left too, so it has rejoined its group")
        return None

    def _rejoin(self) -> None:
        self._drivers.daemons.ha.set_drained(self._name, False)
