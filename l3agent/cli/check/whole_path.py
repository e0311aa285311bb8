"""`check --cloud`: finds an address in Neutron, and has the agents on its path test it."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace
from neutron_lib import constants

from l3agent.admin.check import legs, walk
from l3agent.admin.check.report import ONE_SUBNET, End, Question, Verdict, judge, of_one_vm
from l3agent.cli import cloud as clouds
from l3agent.cli import where
from l3agent.cli.arguments import protocol
from l3agent.cli.check import security_groups
from l3agent.cli.check.agents import CloudHosts
from l3agent.cli.cloud import Cloud
from l3agent.cli.schedule import Resource
from l3agent.errors import L3AgentError
from l3agent.model.parsing import plain
from l3agent.model.router import Whereabouts
from l3agent.model.values import IP, Mac
from l3agent.state.diagnostics import Finding

# Each port with the address costs several requests, and thousands of tenants may have one.
_MOST_PORTS = 8
_WHICH = "name its router with --router"


def _router(network: Any, text: str) -> Resource:
    if (router := network.find_router(text)) is None:
        raise L3AgentError(f"no router has the name or id {text!r}")
    return router


def _matches(network: Any, address: str, router: Resource | None) -> list[Whereabouts]:
    filters = (
        {"network_id": sorted({p.network_id for p in network.ports(device_id=router.id)})} if router else {}
    )
    ports = network.ports(fixed_ips=f"ip_address={address}", limit=_MOST_PORTS + 1, **filters)
    if len(list(itertools.islice(ports, _MOST_PORTS + 1))) > _MOST_PORTS:
        raise L3AgentError(f"more than {_MOST_PORTS} ports have the address {address}", _WHICH)
    found = msgspec.convert(
        where.find_in_cloud(network, str(address), **filters)["matches"], list[Whereabouts]
    )
    return [match for match in found if not router or match.router_id == router.id]


def _the_match(network: Any, address: str, router: Resource | None) -> Whereabouts:
    found = {match.router_id: match for match in reversed(_matches(network, address, router))}
    if not found:
        raise L3AgentError(f"no port or floating IP{' of that router' if router else ''} has {address}")
    if len(found) > 1:
        ids = ", ".join(sorted(filter(None, found)))
        raise L3AgentError(f"{address} is in use in {len(found)} places, behind {ids}", _WHICH)
    return next(iter(found.values()))


def _without_router(match: Whereabouts) -> Finding:
    if match.kind == "floating":
        return Finding(
            "association", "error", "it is associated with no port", "openstack floating ip set --port"
        )
    if match.kind == "agent gateway":
        return Finding(
            "path", "unproven", f"it is the `fg-` port of {match.host}", "name a floating IP there"
        )
    return Finding(
        "path", "unproven", "no router has an interface on its subnet", "openstack router add subnet"
    )


def _peers_port(network: Any, router: Resource | None, own: Resource, peer: IP) -> Resource | None:
    """The port that has the peer's address, on the VM's network or another of the router's."""
    inner = (
        network.ports(device_id=router.id, device_owner=list(constants.ROUTER_INTERFACE_OWNERS))
        if router
        else ()
    )
    networks = sorted({own.network_id, *(port.network_id for port in inner)})
    return next(iter(network.ports(network_id=networks, fixed_ips=f"ip_address={peer}")), None)


def _subnet_of(port: Resource, address: str | None) -> str | None:
    return next((fixed["subnet_id"] for fixed in port.fixed_ips if fixed["ip_address"] == address), None)


def _on_one_subnet(hosts: CloudHosts, network: Any, own: Resource, other: Resource) -> Iterator[Finding]:
    """What the two switches say. No probe confirms it, as only the VMs can send this way."""
    if own.binding_host_id and other.binding_host_id:
        one, two = (End(port.id, Mac(port.mac_address), port.binding_host_id) for port in (own, other))
        mtu = network.get_network(own.network_id).mtu
        for finding in legs.ask_both_switches(hosts, one, two, mtu, legs.SWITCH_CHECKS):
            yield replace(finding, level="unproven") if finding.level == "error" else finding
    yield Finding("path", "unproven", ONE_SUBNET, "look at the VMs themselves")


def _along_the_router(
    hosts: CloudHosts, router: Resource, asked: Question, match: Whereabouts | None
) -> Iterator[Finding]:
    if not router.is_admin_state_up:
        yield Finding(
            "state", "error", "the router is disabled", f"openstack router set --enable {router.id}"
        )
    vms_host = match.port.host if match and match.port and router.is_distributed else None
    yield from walk.walk(hosts, router.id, walk.first_stops(asked, match, vms_host))


def _check(cloud: Cloud, router: Resource | None, found: Whereabouts | None, **given: Any) -> Verdict:
    network, hosts, match = cloud.network, CloudHosts(cloud, router), of_one_vm(filter(None, [found]))
    # Without a router, nobody is asked by its id.
    asked = Question(router.id if router else "", IP(match.address) if match else None, **given)
    own = network.get_port(match.port.id) if match and match.port else None
    other = _peers_port(network, router, own, asked.peer) if own and asked.peer else None
    if match and own and other and _subnet_of(own, match.fixed_address) == _subnet_of(other, asked.peer):
        findings = list(_on_one_subnet(hosts, network, own, other))
    elif router:
        findings = list(_along_the_router(hosts, router, asked, match))
    else:
        findings = [_without_router(each) for each in filter(None, [found])]
    if match and own and not any(finding.level == "error" for finding in findings):
        silent = {host for f in findings if (f.check, f.level) == ("vm", "unproven") for host in f.hosts}
        examine = functools.partial(security_groups.examine, network, asked, silent)
        findings[:0] = (
            *examine(own, "ingress" if match.kind == "floating" else "egress", asked.peer, other),
            *(examine(other, "ingress", IP(match.fixed_address or ""), own) if other else ()),
        )
    name, address = (router.name or None) if router else None, found.address if found else None
    return judge(findings, router.id if router else None, name, address, match is None)


def check(arguments: argparse.Namespace) -> list[Any]:
    """The verdict on the target. If the peer is a floating IP of the cloud, the verdict on that follows."""
    peer = IP(arguments.peer) if arguments.peer else None
    try:
        address = IP(arguments.target.strip())
    except ValueError:
        address = None
    with clouds.connect(arguments) as cloud:
        network = cloud.network

        def check_match(match: Whereabouts, peer: IP | None) -> Verdict:
            router = _router(network, match.router_id) if match.router_id else None
            return _check(cloud, router, match, peer=peer, **protocol(arguments))

        if address is None:
            whole = _check(cloud, _router(network, arguments.target), None, peer=peer, **protocol(arguments))
            return [plain(whole)]
        match = _the_match(network, address, _router(network, arguments.router) if arguments.router else None)
        verdicts = [check_match(match, peer)]
        if peer and peer.version == 4 and any(network.ips(floating_ip_address=peer)):
            verdicts += (
                check_match(other, None) for other in _matches(network, peer, None) if other.kind != "fixed"
            )
    return list(plain(verdicts))
