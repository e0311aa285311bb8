"""High availability: hands a namespace's addresses and routes to VRRP."""

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.errors import MalformedInput
from l3agent.model.router import Port, Router
from l3agent.model.values import Cidr, merged
from l3agent.routers import interfaces
from l3agent.state.namespace import Namespace
from l3agent.state.network import Address, Vrrp

_RESERVED = (Cidr("169.254.169.0/24"), Cidr(constants.DVR_FIP_LL_CIDR))


def primary_address(port: Port, vr_id: int) -> Cidr:
    """The address that VRRP advertises. A stock member of the same group must arrive at the same one."""
    taken = [*_RESERVED, *(subnet.cidr for subnet in port.subnets)]
    for third in range(256):
        block = Cidr(f"169.254.{third}.0/24")
        if not any(cidr.holds(block.ip) or block.holds(cidr.ip) for cidr in taken):
            return Cidr(f"169.254.{third}.{vr_id}/24")
    raise MalformedInput("the HA subnet leaves no /24 of 169.254.0.0/16 for the primary address")


def with_vrrp(plain: Namespace, router: Router, gateways: list[Address]) -> Namespace:
    """Nothing but the addresses and routes depends on the role, so promotion needs no agent."""
    port = router.ha_interface
    own = [cidr.ip for cidr in port.addresses if cidr.version == 4] if port else []
    if port is None or not own:
        raise MalformedInput(f"router {router.id}: `_ha_interface` has no IPv4 address")
    if not router.ha_vr_id:
        raise MalformedInput(f"router {router.id}: an HA router needs `ha_vr_id` from 1 to 255")
    ha_ports = interfaces.devices("ha", [port])
    sysctls = dict(plain.sysctls) | {
        "net/ipv4/ip_nonlocal_bind": 1,
        # All members have the same MACs, so only the primary may have the link-local addresses.
        "net/ipv6/conf/all/addr_gen_mode": 1,
        "net/ipv6/conf/default/addr_gen_mode": 1,
    }
    primary = primary_address(port, router.ha_vr_id)
    boundary = replace(
        plain.nat.boundary,
        ha_networks=merged(cidr for cidr in (*port.addresses, primary) if cidr.version == 4),
    )
    return replace(
        plain,
        nat=replace(plain.nat, boundary=boundary),
        ports=plain.ports + interfaces.plugs(ha_ports),
        sysctls=tuple(sysctls.items()),
        layout=replace(plain.layout, addresses=tuple(interfaces.addresses(ha_ports)), routes=()),
        vrrp=Vrrp(
            device=next(iter(ha_ports)),
            own_address=own[0],
            vr_id=router.ha_vr_id,
            priority=router.priority,
            primary_address=primary,
            may_start=port.status == constants.PORT_STATUS_ACTIVE,
            addresses=plain.layout.addresses,
            routes=plain.layout.routes,
            gateways=tuple(gateways),
        ),
    )
