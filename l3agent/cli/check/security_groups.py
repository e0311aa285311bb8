"""What a VM's security groups say of a connection. No probe can come from its far end, or from the VM."""

from collections.abc import Container, Iterator, Sequence
from typing import Any, Literal

from neutron_lib import constants

from l3agent.admin.check.report import Question
from l3agent.cli.schedule import Resource
from l3agent.model.values import IP, Cidr
from l3agent.state.diagnostics import Finding, Level

Direction = Literal["ingress", "egress"]
_ECHO_REQUEST = {4: 8, 6: 128}
_PROTOCOLS = {"icmp": ("icmp", "1", "icmpv6", "ipv6-icmp", "58"), "tcp": ("tcp", "6"), "udp": ("udp", "17")}


def _is_for(rule: Resource, asked: Question, version: int) -> bool:
    if rule.ether_type != {4: constants.IPv4, 6: constants.IPv6}[version]:
        return False
    if rule.protocol not in (None, "ip", "0", *_PROTOCOLS[asked.protocol]):
        return False
    if asked.port is None:
        return rule.port_range_min in (None, _ECHO_REQUEST[version])
    return bool(rule.port_range_min is None or rule.port_range_min <= asked.port <= rule.port_range_max)


def _admits(rule: Resource, far: IP | None, far_groups: Sequence[str]) -> bool:
    """Without a far end, only a rule for every address does. An address group is taken to have it."""
    if rule.remote_group_id:
        return rule.remote_group_id in far_groups
    if rule.remote_address_group_id:
        return far is not None
    prefix = Cidr(rule.remote_ip_prefix) if rule.remote_ip_prefix else None
    return prefix is None or not prefix.length or (far is not None and prefix.holds(far))


def examine(
    network: Any,
    asked: Question,
    silent: Container[str],
    port: Resource,
    direction: Direction,
    far: IP | None,
    far_port: Resource | None,
) -> Iterator[Finding]:
    """`silent` has the hosts where a VM answers ARP, and has ignored the router's ping or SYN."""
    is_silent = port.binding_host_id in silent
    if not (port.is_port_security_enabled and asked.address):
        return
    groups = port.security_group_ids or []
    rules = network.security_group_rules(security_group_id=groups, direction=direction) if groups else ()
    rules = [rule for rule in rules if _is_for(rule, asked, asked.address.version)]
    if any(_admits(rule, far, far_port.security_group_ids or () if far_port else ()) for rule in rules):
        return
    is_inbound, is_narrow = direction == "ingress", any(not rule.remote_group_id for rule in rules)
    if is_inbound and not is_silent and not is_narrow and asked.protocol != "udp":
        # The VM has answered what no rule admits, so its host enforces none.
        return
    what = f"{asked.protocol.upper()} port {asked.port}" if asked.port else "a ping"
    end = f"{'from' if is_inbound else 'to'} {far or 'every address'}"
    text = f"no security group of the port {port.id} admits {what} {end}"
    is_lost = is_inbound and is_silent and asked.protocol == "tcp" and bool(far or not is_narrow)
    level: Level = "error" if is_lost else "unproven"
    remedy = f"have its owner add an {direction} rule" + (
        "" if is_lost else ", or name the ticket's port and peer"
    )
    yield Finding("security group", level, text, remedy, hosts=tuple(filter(None, [port.binding_host_id])))
