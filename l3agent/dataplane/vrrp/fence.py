"""Takes the router off a member whose keepalived cannot. It needs no wanted state."""

import contextlib

from l3agent.config.dataplane_settings import VrrpSettings
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import process
from l3agent.dataplane.daemons.keepalived import Keepalived
from l3agent.dataplane.linux import addresses, links, routes
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.vrrp.adverts import HaPort
from l3agent.errors import DataplaneError
from l3agent.model.values import IP
from l3agent.state.names import is_port


def holds(netlink: Netlink, primary_address: IP) -> bool:
    with netlink.entered():
        return addresses.holds(primary_address)


def strip(netlink: Netlink, primary_address: IP) -> None:
    """The primary address goes first, so that a pass which runs meanwhile sees the change of role."""
    devices, present = links.read_all(netlink), addresses.read(netlink)
    served = links.Links((n, link) for n, link in devices.items() if is_port(n) and not n.startswith("ha-"))
    primary = [address for address in present if address.cidr.startswith(f"{primary_address}/")]
    for change in (
        *addresses.plan(netlink, devices, primary, ()),
        *routes.plan(netlink, devices, routes.read(netlink), ())[1],
        *addresses.plan(netlink, served, present, ()),
    ):
        # One removal takes others along, and the pass that follows reports what is left.
        with contextlib.suppress(OSError, DataplaneError):
            change.run()
    if holds(netlink, primary_address):
        raise DataplaneError(f"the kernel keeps {primary_address}")


def step_down(netlink: Netlink, settings: VrrpSettings, primary_address: IP) -> None:
    strip(netlink, primary_address)
    # Without its HA port it can tell nobody.
    with (
        contextlib.suppress(DataplaneError),
        contextlib.closing(HaPort(netlink, settings, primary_address)) as port,
    ):
        port.resign()


def plan(
    netlink: Netlink, name: str, keepalived: Keepalived, settings: VrrpSettings, primary_address: IP
) -> list[Change]:
    speaker = keepalived.speaker(name)
    if (speaker and not process.is_stopped(speaker.pid)) or not holds(netlink, primary_address):
        return []
    what = (
        f"{primary_address} and the router's own (keepalived {'is stopped' if speaker else 'does not run'})"
    )
    return [Change("remove", "address", what, lambda: step_down(netlink, settings, primary_address))]
