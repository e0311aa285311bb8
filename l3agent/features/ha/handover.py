"""Gives a router to another member before this one lets go, so that a router never loses its last."""

import contextlib
from collections.abc import Callable

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.packets import arp_asker, ask, mac_bytes
from l3agent.errors import failure_means_no
from l3agent.features.ha import fencing
from l3agent.features.ha.adverts import HaPort
from l3agent.features.ha.feature import Handover, VrrpSettings
from l3agent.features.ha.keepalived import VrrpChild
from l3agent.features.ha.member import HaMember
from l3agent.model.values import IP
from l3agent.state.handover import NO_LIVE_PEER, Rejection
from l3agent.state.network import Vrrp

_TIMEOUT, _ASKING_INTERVAL = 3.0, 0.1
# For a peer whose host is busy.
_SLACK = 1.5


def silent_ports(name: str, vrrp: Vrrp, own_mac: str) -> list[str]:
    """It asks with the HA port's MAC, since the ports' own would draw the traffic back here.

    Silence may be this host's fault, so a port is named only if the upstream router does answer on it.
    """
    first = {a.device: a.cidr.ip.packed for a in reversed(vrrp.addresses) if a.cidr.version == 4}
    wanted = set(first.items())
    upstream = {(a.device, a.cidr.ip.packed) for a in vrrp.gateways if a.cidr.version == 4}
    with contextlib.ExitStack() as opened:
        askers = {}
        for device, address in wanted | upstream:
            with failure_means_no(), netns.entered(name):
                askers[device, address] = arp_asker(opened, device, bytes(4), address, mac_bytes(own_mac))
        found = ask(askers, _ASKING_INTERVAL, _TIMEOUT, wanted).keys()
    return sorted(
        {device for device, _ in wanted - set(found)} & {device for device, _ in upstream & set(found)}
    )


class MemberHandover:
    """One order. The caller has the namespace's turn, and has stopped watching its keepalived."""

    def __init__(
        self, member: HaMember, settings: VrrpSettings, order: Handover, rejoin: Callable[[], None]
    ) -> None:
        self._member, self._settings, self._order, self._rejoin = member, settings, order, rejoin
        self._name, self._address = order.name, order.vrrp.primary_address.ip

    def run(self) -> Rejection | None:
        with (
            Netlink.open(self._name) as netlink,
            contextlib.closing(HaPort(netlink, self._settings, self._address)) as port,
        ):
            vrrp_child = self._member.keepalived.vrrp_child(self._name)
            if not fencing.holds(netlink, self._address):
                return self._leave_as_standby(port, vrrp_child) if self._order.drain else None
            if vrrp_child is None:
                return Rejection("its keepalived does not run")
            return self._hand_over(netlink, port, vrrp_child)

    def _hand_over(self, netlink: Netlink, port: HaPort, vrrp_child: VrrpChild) -> Rejection | None:
        """While keepalived is paused, this member still forwards, and can go on if nobody takes over."""
        keepalived, to, peer = self._member.keepalived, self._order.to, None
        try:
            keepalived.pause(vrrp_child)
            port.forget_heard()
            peer = port.active_peer(port.resign(to.mac if to else None) + _SLACK)
        finally:
            if peer is None:
                keepalived.resume(vrrp_child)
        if peer is None:
            return Rejection("that member did not take over" if to else NO_LIVE_PEER)
        fencing.strip(netlink, self._address)
        port.prompt_announcements()
        if self._order.drain:
            self._member.drain(self._name)
        else:
            keepalived.kill()
        refusal = self._judge(port, peer)
        if refusal or not self._order.drain:
            self._rejoin()
        return refusal

    def _judge(self, port: HaPort, peer: IP) -> Rejection | None:
        if silent := silent_ports(self._name, self._order.vrrp, port.link.mac):
            return Rejection(
                f"the member at {peer} took over, but does not answer on {silent[0]}", is_outage=True
            )
        if self._order.to and peer != self._order.to.address:
            return Rejection(f"another member took over, at {peer}")
        return None

    def _leave_as_standby(self, port: HaPort, vrrp_child: VrrpChild | None) -> Rejection | None:
        """The active member may be leaving at this very moment, so it must be heard before and after."""
        timeout = self._settings.interval + _SLACK
        if vrrp_child and not port.active_peer(timeout):
            return Rejection(NO_LIVE_PEER)
        self._member.drain(self._name)
        port.forget_heard()
        if vrrp_child and not port.active_peer(timeout):
            self._rejoin()
            return Rejection("its peer left too, so it has rejoined its group")
        return None
