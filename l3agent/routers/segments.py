"""What an external port reaches on a routed network, where each subnet is on one segment or on none.

The server describes subnets without their segments. But a router's gateway port lists only the subnets of
its own segment, and that mostly tells enough. For the rest, the network's subnets are pulled.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from l3agent.model.router import FloatingIP, Port, SubnetObject
from l3agent.routers.component import RouterComponent


def _listed(port: Port) -> set[str]:
    return {subnet.id for subnet in (*port.subnets, *port.extra_subnets)}


def _is_beside(agent_gateway: Port, gateway: Port) -> bool:
    return _listed(gateway).issuperset(subnet.id for subnet in agent_gateway.subnets)


def _segments_of(port: Port, subnets: Iterable[SubnetObject]) -> set[str | None]:
    """Empty if unknown. An address on no segment counts only if the port has no other."""
    own = {fixed.subnet_id for fixed in port.fixed_ips}
    found = {subnet.segment_id for subnet in subnets if subnet.id in own}
    return found - {None} or found


def has_doubtful_subnets(agent_gateway: Port, gateway: Port) -> bool:
    """Whether `fg-` lists subnets of which the router's gateway port cannot tell if they are on-link."""
    others = {subnet.id for subnet in agent_gateway.extra_subnets} - _listed(gateway)
    return bool(others) and not _is_beside(agent_gateway, gateway)


def within_its_segment(agent_gateway: Port, gateway: Port, subnets: Sequence[SubnetObject]) -> Port:
    """A stock server lists all of the network's subnets for `fg-`. Keep those that are on-link.

    One in doubt is dropped, as the upstream router reaches it too.
    """
    if own := _segments_of(agent_gateway, subnets):
        near = {subnet.id for subnet in subnets if subnet.segment_id in own}
    elif gateway.subnets:
        near = _listed(gateway) if _is_beside(agent_gateway, gateway) else set()
    else:
        return agent_gateway
    return replace(agent_gateway, extra_subnets=tuple(s for s in agent_gateway.extra_subnets if s.id in near))


def off_link(component: RouterComponent) -> list[FloatingIP]:
    """The floating IPs that are on no subnet of their holder's link, and that this host does not announce."""
    holder = component.holder
    if holder is None or component.host.announced_device(holder.network_id):
        return []
    link = [subnet.cidr for subnet in (*holder.subnets, *holder.extra_subnets)]
    held = component.held_floating_ips() if link else []
    return [ip for ip in held if not any(cidr.holds(ip.floating_ip_address) for cidr in link)]


def unreachable(component: RouterComponent) -> Iterator[tuple[FloatingIP, str]]:
    """The floating IPs whose packets go to another segment, each with the reason.

    One from a subnet on no segment is not among them: neutron-dynamic-routing may announce it.
    """
    subnets, holder = component.info.external_subnets, component.holder
    own = _segments_of(holder, subnets) if holder else set()
    if not any(own):
        return
    foreign = [subnet for subnet in subnets if subnet.segment_id and subnet.segment_id not in own]
    for ip in off_link(component):
        if subnet := next((each for each in foreign if each.cidr.holds(ip.floating_ip_address)), None):
            where = (
                f"{ip.floating_ip_address} is in {subnet.cidr}, which is on another segment of the network"
            )
            yield ip, f"{where}, and this host does not announce it"
