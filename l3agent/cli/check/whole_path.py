"""`check --cloud`: finds an address in Neutron, and has the agents on its path test it."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from l3agent.admin.check import legs, walk
from l3agent.admin.check.report import End, Question, Verdict, judge, of_one_vm
from l3agent.cli import cloud as clouds
from l3agent.cli import where
from l3agent.cli.arguments import protocol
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


def _on_one_network(hosts: CloudHosts, network: Any, match: Whereabouts, peer: str) -> Iterator[Finding]:
    """If the peer is on the VM's own subnet: what the two switches say, as no router is between them."""
    own = network.get_port(match.port.id) if match.port else None
    for other in network.ports(network_id=own.network_id, fixed_ips=f"ip_address={peer}") if own else ():
        assert own
        subnets = [
            {f["subnet_id"] for f in port.fixed_ips if f["ip_address"] in (peer, match.fixed_address)}
            for port in (own, other)
        ]
        if subnets[0] != subnets[1]:
            return
        if own.binding_host_id and other.binding_host_id:
            ends = (End(port.id, Mac(port.mac_address), port.binding_host_id) for port in (own, other))
            mtu = network.get_network(own.network_id).mtu
            for finding in legs.ask_both_switches(hosts, next(ends), next(ends), mtu, legs.SWITCH_CHECKS):
                yield (
                    msgspec.structs.replace(finding, level="unproven")
                    if finding.level == "error"
                    else finding
                )
        text = "the two are on one subnet, so no router is between them, and only they can send this way"
        yield Finding("path", "unproven", text, "look at their security groups")


def _of_the_server(router: Resource) -> Iterator[Finding]:
    if not router.is_admin_state_up:
        yield Finding(
            "state", "error", "the router is disabled", f"openstack router set --enable {router.id}"
        )


def _check(cloud: Cloud, router: Resource | None, found: Whereabouts | None, **asked: Any) -> Verdict:
    address, match = found.address if found else None, of_one_vm(filter(None, [found]))
    hosts, peer = CloudHosts(cloud, router), asked["peer"]
    findings = list(_on_one_network(hosts, cloud.network, match, peer)) if match and peer else []
    if router is None:
        assert found
        return judge(findings or [_without_router(found)], None, None, address, False)
    if not findings:
        question = Question(router.id, IP(match.address) if match else None, **asked)
        vms_host = match.port.host if match and match.port and router.is_distributed else None
        stops = walk.first_stops(question, match, vms_host)
        findings = [*_of_the_server(router), *walk.walk(hosts, router.id, stops)]
    return judge(findings, router.id, router.name or None, address, match is None)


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
            return [
                plain(
                    _check(cloud, _router(network, arguments.target), None, peer=peer, **protocol(arguments))
                )
            ]
        match = _the_match(network, address, _router(network, arguments.router) if arguments.router else None)
        verdicts = [check_match(match, peer)]
        if peer and peer.version == 4 and any(network.ips(floating_ip_address=peer)):
            verdicts += (
                check_match(other, None) for other in _matches(network, peer, None) if other.kind != "fixed"
            )
    return list(plain(verdicts))
