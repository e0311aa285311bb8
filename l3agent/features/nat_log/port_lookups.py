"""Asks the server which ports have the fixed addresses of logged connections.

The question always follows the connection, so the answer is never that of an address's earlier owner.
"""

import functools
import itertools
from collections.abc import Callable, Iterable

import msgspec

from l3agent.features.nat_log.lines import quoted
from l3agent.loop import Loop, Retries, Timer
from l3agent.model.cloud_port import CloudPort, VmPort
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import Router
from l3agent.model.values import IP
from l3agent.rpc.plugin_api import PluginApi

# Seconds between two calls, and between two questions about one address.
_CALL_SPACING, _ADDRESS_SPACING = 1.0, 30.0
_MOST_PER_CALL = 200

# A namespace, and a fixed address behind it.
Key = tuple[NamespaceId, str]


class PortLookups:
    def __init__(
        self, loop: Loop, api: PluginApi, write: Callable[[list[tuple[NamespaceId, str]]], None]
    ) -> None:
        """`write` gets a namespace and the fields of a line for each answer."""
        self._loop, self._api, self._write = loop, api, write
        self._timer = Timer(loop, self._call)
        self._failures = Retries(loop, "Looking up the ports for the NAT log")
        self._is_calling = False
        # Each with the id of its subnet.
        self._waiting: dict[Key, str] = {}
        self._asked_at: dict[Key, float] = {}

    def ask(self, name: NamespaceId, router: Router, addresses: Iterable[str]) -> None:
        if new := [IP(address) for address in addresses if (name, address) not in self._waiting]:
            subnets = [pair for port in router.all_interfaces for pair in port.addresses_by_subnet()]
            self._waiting.update(((name, ip), id_) for ip in new for id_, own in subnets if own.holds(ip))
            self._call_soon()

    def _call_soon(self) -> None:
        if self._waiting and not self._is_calling:
            self._timer.no_later_than(_CALL_SPACING)

    def _call(self) -> None:
        now = self._loop.now()
        self._asked_at = {key: time for key, time in self._asked_at.items() if time > now - _ADDRESS_SPACING}
        keys = list(
            itertools.islice((key for key in self._waiting if key not in self._asked_at), _MOST_PER_CALL)
        )
        if not keys:
            return self._call_soon()
        due = {key: self._waiting.pop(key) for key in keys}
        self._asked_at.update(dict.fromkeys(due, now))
        self._is_calling = True
        fixed_ips = {
            "ip_address": sorted({address for _, address in due}),
            "subnet_id": sorted(set(due.values())),
        }
        self._loop.submit(
            functools.partial(self._api.ports, fixed_ips=fixed_ips),
            functools.partial(self._answered, due),
            self._failed,
        )

    def _answered(self, due: dict[Key, str], ports: list[CloudPort]) -> None:
        self._failures.succeeded()
        found = {(fixed.subnet_id, str(fixed.ip_address)): port for port in ports for fixed in port.fixed_ips}
        lines = []
        for (name, address), subnet in due.items():
            port = found.get((subnet, address))
            fields = msgspec.structs.asdict(VmPort.of(port)) if port else {}
            lines.append(
                (name, quoted(address=address, **{f"port_{key}": value for key, value in fields.items()}))
            )
        self._write(lines)
        self._is_calling = False
        self._call_soon()

    def _failed(self, error: Exception) -> None:
        """The log stays without these ports, as a much later answer would prove nothing."""
        self._failures.failed(error)
        self._is_calling = False
        self._call_soon()
