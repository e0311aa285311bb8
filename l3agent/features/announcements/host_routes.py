"""The announced routes in the host's main table, and the script that writes them when no agent runs.

A route's metric names the namespace that it belongs to: it is made of that namespace's inode, which no other
on the host has. So a prefix can pass from one namespace to another, and no record has to be kept.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable
from typing import Any

from l3agent.dataplane.daemons.daemon import SHELL
from l3agent.dataplane.linux import netns, routes
from l3agent.dataplane.linux.netlink import Netlink, attribute
from l3agent.dataplane.linux.routes import KernelRoute
from l3agent.features.announcements.state import Holder
from l3agent.features.ha import keepalived_config
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Cidr
from l3agent.state.namespace import Change, FeatureObject
from l3agent.state.network import MAIN_TABLE, Vrrp

# FRR takes 11, 42 and 186 to 199 for its own routes, and BIRD 12.
PROTOCOL = 203
# The name by which scripts enter the host's namespace. While it exists, the host may have such routes.
HANDLE = "l3agent-host"
HOOK = "l3agent-announce.sh"
ROUTE = FeatureObject("announced route")
# FRR reads a metric's first byte as the route's distance.
_METRICS = 1 << 23
_PRIORITY, _ON_LINK, _SCOPE_ANY = 6, 4, 255


def metric_of(name: str) -> int | None:
    inode = netns.identity(name)
    return None if inode is None else inode % _METRICS + 1


def owned_by(name: str, netlink: Netlink) -> list[KernelRoute]:
    """A namespace's routes, as `netlink` first read them. The passes of a batch share that read."""
    if (metric := metric_of(name)) is None:
        return []
    mark = attribute(_PRIORITY, metric)
    requests = routes.requests(table=MAIN_TABLE, protocol=PROTOCOL)
    messages = (message for request in requests for message in netlink.recall(*request) if mark in message)
    return [route for route in map(routes.parse, messages) if route and route.metric == metric]


def read_all() -> list[KernelRoute]:
    with Netlink(netns.HOST) as netlink:
        return routes.read(netlink, table=MAIN_TABLE, protocol=PROTOCOL)


def orphans() -> list[KernelRoute]:
    """The routes whose namespace is gone. They are read first, so none is a new namespace's."""
    found = read_all()
    living = set(map(metric_of, NamespaceId.among(netns.names())))
    return [route for route in found if route.metric not in living]


class RouteWriter:
    """Plans writes that any thread in the host's namespace may carry out."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._netlink: Netlink | None = None

    def _write(self, command: str, prefix: str, metric: int, **values: Any) -> None:
        # keepalived's script may have been quicker.
        with self._lock, contextlib.suppress(ProcessLookupError):
            self._netlink = self._netlink or Netlink(netns.HOST)
            self._netlink.write.route(command, dst=prefix, proto=PROTOCOL, priority=metric, **values)

    def addition(self, name: str, prefix: Cidr, holder: IP, device: str, ifindex: int) -> Change:
        def run() -> None:
            self._write("replace", prefix, metric_of(name) or 0, gateway=holder, oif=ifindex, flags=_ON_LINK)

        return Change("add", ROUTE, f"{prefix} via {holder} dev {device}", run, prefix=prefix)

    def removals(self, found: Iterable[KernelRoute]) -> list[Change]:
        return [
            Change(
                "remove",
                ROUTE,
                route.destination,
                functools.partial(
                    self._write, "del", route.destination, route.metric, type=route.type, scope=_SCOPE_ANY
                ),
            )
            for route in found
        ]

    def close(self) -> None:
        with self._lock:
            if self._netlink:
                self._netlink.close()
            self._netlink = None


def hook(vrrp: Vrrp, port: str, device: str, holders: Iterable[Holder]) -> str:
    """What keepalived's notify script runs. Each family follows the member's role in a process of its own."""
    on_host = f"nsenter --net={netns.path(HANDLE)} ip"
    cases = "".join(
        f"{holder.address.version})\n    answers {holder.gateway} {port} || return 1\n"
        f"    {on_host} -force -batch - <<END\n"
        + "".join(
            f"route replace {item.prefix} via {holder.address} dev {device} onlink $ours\n"
            for item in holder.announcements
        )
        + "END\n    ;;\n"
        for holder in holders
    )
    return f"""#!/bin/sh
{keepalived_config.HEADER}
case $1 in 4 | 6) ;; *)
    {SHELL} "$0" 4 &
    {SHELL} "$0" 6 &
    exit 0
esac
{keepalived_config.role_function(vrrp)}
{keepalived_config.ANSWERS_FUNCTION}
announce() {{
case $1 in
{cases}esac
return 0
}}
inode=$(stat -Lc %i /proc/self/ns/net) || exit 1
ours="protocol {PROTOCOL} metric $((inode % {_METRICS} + 1))"
read_role
followed=$role
if [ $role = backup ]; then
    {on_host} -$1 route flush $ours
elif ! announce $1; then
    followed=
    sleep 0.5
fi
# The role may have changed meanwhile. The next try reads this file anew.
read_role
[ $role = "$followed" ] || exec {SHELL} "$0" $1
"""
