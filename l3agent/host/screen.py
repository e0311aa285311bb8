"""Looks in the server's replies for what only an older stock agent can serve."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field
from neutron_lib import constants

from l3agent import ending
from l3agent.host import compatibility
from l3agent.model.values import Uuid
from l3agent.rpc.transport import Method, Transport

LOG = logging.getLogger(__name__)

_SYNCS = ("sync_routers", "sync_centralized_routers", "sync_distributed_routers")


class _Subnet(Struct):
    id: Uuid
    subnetpool_id: str | None = None


class _Port(Struct):
    id: Uuid
    subnets: tuple[_Subnet, ...] = ()
    host: str | None = field(default=None, name="binding:host_id")
    vif_type: str | None = field(default=None, name="binding:vif_type")


class _Router(Struct):
    id: Uuid
    gw_port: _Port | None = None
    ha_interface: _Port | None = field(default=None, name="_ha_interface")
    interfaces: tuple[_Port, ...] = field(default=(), name="_interfaces")


def _routers(reply: list[Any]) -> Iterator[_Router]:
    for raw in reply:
        # The parser names a malformed router.
        with contextlib.suppress(msgspec.ValidationError):
            yield msgspec.convert(raw, _Router)


def refuse_linux_bridge(reply: list[Any], host: str) -> None:
    """Raise ConfigError if a port of these routers is bound to the Linux bridge agent of this host."""
    for router in _routers(reply):
        for port in filter(None, (router.gw_port, router.ha_interface, *router.interfaces)):
            if port.vif_type == "bridge" and port.host == host:
                raise compatibility.linux_bridge_refusal(f"Neutron has bound port {port.id} to it here")


class Screen:
    """A transport. It finds what `compatibility.check` cannot: another container's L2 agent, a new subnet."""

    def __init__(self, transport: Transport, host: str) -> None:
        self._transport, self._host = transport, host
        self._named: set[tuple[str, str]] = set()

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        reply = self._transport.call(method, arguments, timeout)
        if method.name in _SYNCS and isinstance(reply, list):
            # That concerns the whole host, and no port of this reply has been plugged yet.
            with ending.on_failure():
                refuse_linux_bridge(reply, self._host)
            for router in _routers(reply):
                self._name_delegated_subnets(router)
        return reply

    def _name_delegated_subnets(self, router: _Router) -> None:
        """The router's other subnets work, so it is built."""
        for subnet in (subnet for port in router.interfaces for subnet in port.subnets):
            if (
                subnet.subnetpool_id == constants.IPV6_PD_POOL_ID
                and (router.id, subnet.id) not in self._named
            ):
                self._named.add((router.id, subnet.id))
                LOG.error(
                    "IPv6 prefix delegation is not supported: router %s will neither get nor renew a prefix "
                    "for subnet %s. Move it to a stock agent of Neutron 25 or older",
                    router.id,
                    subnet.id,
                )
