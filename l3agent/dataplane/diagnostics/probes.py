"""Probes a router's neighbours, and reads the signs of faults that need no packet."""

import contextlib
import functools
import os
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence

from l3agent import files
from l3agent.dataplane.daemons.programs import is_stopped
from l3agent.dataplane.linux import links, neighbours, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.linux.packets import Asker, arp_asker, ask, internet_checksum, payload
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.ports.driver import InterfaceDriver
from l3agent.errors import failure_means_no
from l3agent.model.values import IP
from l3agent.state.diagnostics import Finding, Probe, Watchpoint

_SOLICITATION, _ADVERTISEMENT = 135, 136
_SOLICITED_NODE = IP("ff02::1:ff00:0").packed[:13]
_ECHO = {4: (8, 0), 6: (128, 129)}
_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE = 10, 23, 3
_SPACING, _TIMEOUT = 0.25, 1.5
_NEARLY_FULL = 0.8


def _icmp(probe: Probe, opened: contextlib.ExitStack) -> socket.socket:
    is_v4, index = probe.target.version == 4, socket.if_nametoindex(probe.place.device)
    kind = (socket.AF_INET, socket.IPPROTO_ICMP) if is_v4 else (socket.AF_INET6, socket.IPPROTO_ICMPV6)
    channel = opened.enter_context(high_socket(kind[0], socket.SOCK_RAW, kind[1]))
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, probe.place.device.encode())
    channel.bind((str(probe.source), 0) if is_v4 else (str(probe.source), 0, 0, index))
    return channel


def _ndp(probe: Probe, opened: contextlib.ExitStack) -> Asker:
    channel, target = _icmp(probe, opened), probe.target.packed
    channel.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
    with high_socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.bind((probe.place.device, 0))
        mac = link.getsockname()[4]

    def hear(packet: bytes) -> str | None:
        is_answer = packet[0] == _ADVERTISEMENT and packet[8:24] == target
        return (packet[26:32].hex(":") or probe.target) if is_answer else None

    group = IP.from_bytes(_SOLICITED_NODE + target[13:])
    message = bytes([_SOLICITATION]).ljust(8, b"\0") + target + b"\1\1" + mac
    return Asker(channel, lambda: channel.sendto(message, socket.MSG_DONTWAIT, (str(group), 0)), hear)


def _ping(probe: Probe, opened: contextlib.ExitStack) -> Asker:
    channel, version, token = _icmp(probe, opened), probe.target.version, os.urandom(4)
    level, option = (
        (socket.IPPROTO_IP, _IP_MTU_DISCOVER) if version == 4 else (socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER)
    )
    channel.setsockopt(level, option, _PMTUDISC_PROBE)
    request, reply = _ECHO[version]
    body = token.ljust(probe.size - (24 if version == 4 else 44), b"\0")
    # For IPv6 the kernel replaces it.
    checksum = internet_checksum(bytes([request, 0]) + token)

    def hear(packet: bytes) -> str | None:
        icmp = payload(packet) if version == 4 else packet
        return probe.target if icmp[:1] == bytes([reply]) and icmp[4:8] == token else None

    message = struct.pack("!BBH", request, 0, checksum) + body
    return Asker(channel, lambda: channel.sendto(message, socket.MSG_DONTWAIT, (str(probe.target), 0)), hear)


def _arp(probe: Probe, opened: contextlib.ExitStack) -> Asker:
    sender = bytes(4) if probe.kind == "rival" else probe.source.packed
    return arp_asker(opened, probe.place.device, sender, probe.target.packed)


def send(probes: Sequence[Probe]) -> list[str | None]:
    """Who answered each probe. One that cannot be sent has no answer."""
    with contextlib.ExitStack() as opened:
        askers = {}
        for number, probe in enumerate(probes):
            make = _ping if probe.kind == "ping" else _arp if probe.target.version == 4 else _ndp
            with failure_means_no(), netns.entered(probe.place.namespace):
                askers[number] = make(probe, opened)
        # Silence is the right answer from rivals, so nothing waits for those.
        answers = ask(askers, _SPACING, _TIMEOUT, (n for n in askers if probes[n].kind != "rival"))
    return [answers.get(number) for number in range(len(probes))]


def _inside(point: Watchpoint) -> Iterator[Finding]:
    found = functools.partial(Finding, level="error", namespace=point.name)
    with netns.entered(point.name) as inside, Netlink(inside) as netlink:
        count, limit = conntrack.count_and_limit()
        silent = [
            hop
            for hop in point.next_hops
            if hop.via
            and (link := links.read(netlink, hop.device))
            and neighbours.is_unanswered(netlink, link.ifindex, hop.via)
        ]
    if count > _NEARLY_FULL * limit:
        yield found("conntrack", text=f"conntrack holds {count} of {limit} connections")
    for hop in silent:
        yield found("gateway", text=f"the gateway {hop.via} has not answered on {hop.device}")


def find_symptoms(switch: InterfaceDriver, watchpoints: Iterable[Watchpoint]) -> list[Finding]:
    found = []
    for point in watchpoints:
        faults = ((device, switch.vlan_fault(device)) for device in point.ports)
        found += [
            Finding("vlan", "error", f"{device} {fault}", None, point.name)
            for device, fault in faults
            if fault
        ]
        # It may have gone, or be yet to come.
        with failure_means_no():
            found += _inside(point)
    return found


def stopped_among(pids: Iterable[int]) -> list[str]:
    return [
        f"{(files.read(f'/proc/{pid}/comm') or '').strip()} (process {pid})"
        for pid in pids
        if is_stopped(pid)
    ]
