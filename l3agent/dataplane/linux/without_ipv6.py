"""Leaves IPv6 out of the wanted state, on devices where the host's operator or kernel has turned it off."""

import functools
import logging
from collections.abc import Iterable, Set

from msgspec.structs import replace

from l3agent.dataplane.linux import netns, sysctls
from l3agent.dataplane.linux.netlink import Netlink, NoNamespace
from l3agent.state.namespace import Namespace
from l3agent.state.network import Address, Layout, Route

LOG = logging.getLogger(__name__)


def devices(netlink: Netlink, names: Iterable[str]) -> set[str]:
    """The devices among these that have no IPv6. One that is yet to be made gets the default."""
    if not sysctls.has_ipv6():
        return set(names)
    if isinstance(netlink, NoNamespace):
        # Only a new namespace shows what it inherits from the host.
        with netns.scratch() as inside, Netlink(inside) as new:
            return _disabled(new.sysctls, names)
    with netlink.entered():
        return _disabled(netlink.sysctls, names)


def _disabled(settings: sysctls.Sysctls, names: Iterable[str]) -> set[str]:
    found = {name: settings.read(f"net/ipv6/conf/{name}/disable_ipv6") for name in names}
    default = None in found.values() and settings.read("net/ipv6/conf/default/disable_ipv6")
    return {name for name, off in found.items() if (default if off is None else off)}


def _addresses(addresses: Iterable[Address], off: Set[str]) -> tuple[Address, ...]:
    return tuple(item for item in addresses if item.cidr.version == 4 or item.device not in off)


def _routes(routes: Iterable[Route], off: Set[str]) -> tuple[Route, ...]:
    kept = []
    for route in routes:
        if hops := tuple(h for h in route.hops if route.destination.version == 4 or h.device not in off):
            kept.append(replace(route, hops=hops))
    return tuple(kept)


def layout(whole: Layout, off: Set[str]) -> Layout:
    if not off:
        return whole
    routes = _routes(whole.routes, off)
    tables = {route.table for route in routes if route.destination.version == 6}
    return replace(
        whole,
        addresses=_addresses(whole.addresses, off),
        routes=routes,
        rules=tuple(rule for rule in whole.rules if rule.version == 4 or rule.table in tables),
        neighbours=tuple(item for item in whole.neighbours if item.ip.version == 4 or item.device not in off),
        ndp_proxies=whole.ndp_proxies and tuple(item for item in whole.ndp_proxies if item.device not in off),
    )


def namespace(whole: Namespace, off: Set[str]) -> Namespace:
    if not off:
        return whole
    vrrp = whole.vrrp and replace(
        whole.vrrp,
        addresses=_addresses(whole.vrrp.addresses, off),
        routes=_routes(whole.vrrp.routes, off),
        gateways=_addresses(whole.vrrp.gateways, off),
    )
    if identity := netns.identity(whole.name):
        _say_once(whole.name, identity)
    return replace(whole, layout=layout(whole.layout, off), vrrp=vrrp)


@functools.lru_cache(maxsize=65536)
def _say_once(name: str, identity: int) -> None:
    cause = "disable_ipv6 is set there" if sysctls.has_ipv6() else "the kernel has none"
    LOG.warning("IPv6 is left out of %s: %s", name, cause)
