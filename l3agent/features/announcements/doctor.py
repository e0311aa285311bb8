"""Checks the host's settings for its announced networks. They are the operator's, and none is changed."""

import shutil
from collections.abc import Iterator, Sequence

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.links import Link
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.errors import DataplaneError
from l3agent.features.announcements import underlay
from l3agent.features.announcements.underlay import Wiring
from l3agent.model.values import IP, Cidr, Version
from l3agent.state.diagnostics import Finding, Level

# The kernel's, `ip route`'s, static ones, router advertisements' and DHCP's.
_NOT_FROM_BGP = (2, 3, 4, 9, 16)


def _finding(level: Level, text: str, remedy: str | None = None) -> Finding:
    return Finding("announcements", level, text, remedy)


def _sysctls(device: str, uplinks: Sequence[str], version: Version) -> dict[str, int]:
    if version == 4:
        wanted = {f"conf/{name}/forwarding": 1 for name in (device, *uplinks)}
        # On a device without an address, even a loose rp_filter drops a router's first ARP request.
        wanted |= {
            f"conf/{name}/{key}": 0 for name in ("all", device) for key in ("send_redirects", "rp_filter")
        }
    else:
        wanted = {"conf/all/forwarding": 1, f"conf/{device}/disable_ipv6": 0}
        wanted |= {f"conf/{device}/{name}": 1 for name in ("forwarding", "proxy_ndp")}
    return {
        f"net/ipv{version}/{name}": value
        for name, value in (wanted | {f"neigh/{device}/proxy_delay": 0}).items()
    }


def _device(netlink: Netlink, link: Link, wiring: Wiring) -> Iterator[Finding]:
    name, read = link.name, netlink.sysctls.read
    # Those in which the host answers for others.
    versions = {IP(address).version for index, address in wiring.proxies if index == link.ifindex}
    if read(f"net/ipv4/conf/{name}/proxy_arp"):
        versions.add(4)
    if name in wiring.segments:
        subnets = ", ".join(wiring.segments[name])
        if versions:
            yield _finding(
                "error",
                f"{name} has an address in {subnets}, as on a rack's segment, "
                "and answers by proxy, as on a routed host",
                "remove the address on a routed host, and the proxy entries and proxy_arp on a segment",
            )
        else:
            yield _finding("ok", f"{name} is on a rack's segment, {subnets}")
        return
    if not versions:
        yield _finding(
            "error",
            f"the host has no address on {name}, and answers there for no gateway",
            f"run `ip neighbour add proxy GATEWAY dev {name}` for each subnet of the network",
        )
    for version in sorted(versions):
        for key, value in _sysctls(name, [uplink.name for uplink in wiring.uplinks], version).items():
            if (found := read(key)) != value:
                yield _finding("error", f"{key} is {found}", f"set it to {value}")
        defaults = [route for route in wiring.default_routes if Cidr(route.destination).version == version]
        if not defaults:
            yield _finding("error", f"the host has no IPv{version} default route", "see that BGP is up")
        elif any(route.protocol in _NOT_FROM_BGP for route in defaults):
            yield _finding(
                "warning",
                f"an IPv{version} default route is not from BGP, so the host answers even when cut off",
                "give the management network routes to its own prefixes only",
            )


def examine(names: Sequence[str], closed: Sequence[Cidr]) -> Iterator[Finding]:
    wiring = underlay.read_wiring(names, ())
    for name in names:
        link = wiring.devices.get(name)
        if link is None or not link.up:
            yield _finding(
                "error", f"{name} is {'down' if link else 'missing'}", f"make {name}, and set it up"
            )
        else:
            with Netlink(netns.HOST) as netlink:
                yield from [*_device(netlink, link, wiring)] or [
                    _finding("ok", f"the host routes for {name}")
                ]
    for program in (program for program in ("nsenter", "ping", "stat") if not shutil.which(program)):
        yield _finding("error", f"{program} is missing, which a failover needs", f"install {program}")
    if wiring.routed:
        for own in (own for own in wiring.own if not any(prefix.holds(own.ip) for prefix in closed)):
            text = (
                f"the host's address {own.ip} is outside the underlay, so tenants on other hosts may reach it"
            )
            yield _finding("error", text, "add its range to [l3agent] underlay_prefixes")
        try:
            underlay.as_listed(underlay.script(wiring, closed))
        except DataplaneError as error:
            yield Finding.of_error("announcements", error, "load nft_fib_inet and nft_ct")
