"""What the extensions add to a firewall. Each gives None where the server's objects are unknown."""

import ipaddress
from collections.abc import Iterable, Sequence

from l3agent.model.objects import Direction, QosPolicy
from l3agent.model.router import FloatingIP, Port
from l3agent.model.router_info import HostSettings, RouterInfo
from l3agent.model.values import IP, Cidr
from l3agent.state.nat import MAX_BURST_BYTES, MAX_BYTES_PER_SECOND, Forwarding, Helper, Limit, NdpFilter

_BYTES_PER_KILOBIT = 125
_DIRECTIONS: tuple[Direction, ...] = ("ingress", "egress")


def forwardings(facts: RouterInfo, host: HostSettings) -> tuple[Forwarding, ...] | None:
    addresses = {ip.id: ip.floating_ip_address for ip in facts.router.forwarding_ips}
    if "port_forwarding" not in host.extensions or not addresses:
        return ()
    if facts.port_forwardings is None:
        return None
    found = []
    for rule in sorted(facts.port_forwardings, key=lambda rule: rule.id):
        if address := addresses.get(rule.floatingip_id):
            (first, last), (inner_first, inner_last) = rule.external_ports, rule.internal_ports
            target, protocol = rule.internal_ip_address, rule.protocol.lower()
            found.append(
                Forwarding(address, protocol, first, last, target, inner_first, inner_first != inner_last)
            )
    return tuple(found)


def _limit(address: IP, policy: QosPolicy, direction: Direction) -> Limit | None:
    rule = policy.bandwidth_limit(direction)
    if rule is None or not rule.max_kbps:
        return None
    rate = rule.max_kbps * _BYTES_PER_KILOBIT
    if rate > MAX_BYTES_PER_SECOND:
        # More than the kernel can count: people give such a rate to mean "no limit".
        return None
    extra_burst = (rule.max_burst_kbps or 0) * _BYTES_PER_KILOBIT - rate
    return Limit(address, direction, rate, min(max(extra_burst, 0), MAX_BURST_BYTES))


def limits(
    facts: RouterInfo, host: HostSettings, floating_ips: Sequence[FloatingIP], gateway: Port | None
) -> tuple[Limit, ...] | None:
    policy_ids: dict[IP, str] = {}
    if "fip_qos" in host.extensions:
        policy_ids = {ip.floating_ip_address: ip.qos_policy_id for ip in floating_ips if ip.qos_policy_id}
    info = facts.router.external_gateway_info
    if "gateway_ip_qos" in host.extensions and gateway and info and info.qos_policy_id:
        policy_ids |= {
            address.ip: info.qos_policy_id for address in gateway.addresses if address.version == 4
        }
    if not policy_ids:
        return ()
    if facts.qos_policies is None:
        return None
    policies = {policy.id: policy for policy in facts.qos_policies}
    return tuple(
        limit
        for address, policy_id in policy_ids.items()
        if policy_id in policies
        for direction in _DIRECTIONS
        if (limit := _limit(address, policies[policy_id], direction))
    )


def helpers(facts: RouterInfo, host: HostSettings) -> tuple[Helper, ...] | None:
    if "conntrack_helper" not in host.extensions:
        return ()
    if facts.conntrack_helpers is None:
        return None
    found = {Helper(item.helper, item.protocol.lower(), item.port) for item in facts.conntrack_helpers}
    return tuple(sorted(found, key=lambda helper: (helper.name, helper.protocol, helper.port)))


def ndp_filter(
    facts: RouterInfo, host: HostSettings, inner: Iterable[Port], gateway: Port
) -> NdpFilter | None:
    router = facts.router
    if "ndp_proxy" not in host.extensions or not router.enable_ndp_proxy:
        return None
    # An interval set refuses overlapping members.
    networks = ipaddress.collapse_addresses(
        ipaddress.IPv6Network(address.network)
        for port in inner
        if port.scope(6) == gateway.scope(6)
        for address in port.addresses
        if address.version == 6
    )
    subnets = tuple(Cidr(str(network)) for network in networks)
    if facts.ndp_proxies is None:
        return NdpFilter(subnets, None)
    here = (p.ip_address for p in facts.ndp_proxies if not (router.distributed and p.host_has_external))
    return NdpFilter(subnets, tuple(sorted(here)))
