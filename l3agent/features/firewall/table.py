"""The firewall's nftables table.

Rules match a connection's tracked addresses, not the packet's. So they can judge it by any of its packets, in
either direction. One that passes is marked with the table's revision, and is judged again when that changes.

Linux 6.1 follows every path through the jumps of a table as it loads it. So no rule of a group leads to
another group's rules: one that allows returns.
"""

import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from l3agent.features.firewall.groups import NAME, Group, PortRange, Rule, Verdicts
from l3agent.model.router import Router
from l3agent.model.values import IP
from l3agent.state.feature_table import (
    BEFORE_OTHER_MARKS,
    IP_HEADERS,
    REVISION,
    FeatureTable,
    FilterChain,
    NamedSet,
    TablePart,
    counted,
)
from l3agent.state.namespace import Namespace
from l3agent.state.network import TO_SNAT_MARK

# The chains in which packets can be logged.
LOG_ACCEPTED, LOG_DROPPED = "accepted_log", {"ingress": "ingress_log", "egress": "egress_log"}
ENTRANCE = "filter_forwarded"
# A counted rule's label is `ACTION_ID`, `default` or `closed_DIRECTION`.
NO_RULE, CLOSED = "default", "closed"
# A chain must have a rule to be there.
_NOTHING = ("continue",)
# For the filter: what is on its way to `snat-` is judged there.
LEFT_TO_SNAT = tuple(
    f'iifname "qr-*" rt {ip} nexthop @snat_ipv{version} accept' for version, ip in IP_HEADERS.items()
)


class Place(NamedTuple):
    """The namespace that is filtered."""

    # How its inner devices' names begin.
    prefix: str
    # By the id of each of the router's interfaces.
    devices: Mapping[str, tuple[str, ...]]
    all_devices: tuple[str, ...]

    def devices_of(self, group: Group) -> list[str]:
        return [device for port in group.ports for device in self.devices.get(port, ())]


def _devices(name: str, devices: Iterable[str]) -> NamedSet:
    return NamedSet.of(name, "ifname", (f'"{device}"' for device in sorted(devices)))


def _towards(devices: str, verdict: str) -> tuple[str, str]:
    return (
        f"ct direction original oifname @{devices} {verdict}",
        f"ct direction reply iifname @{devices} {verdict}",
    )


def _from(devices: str, verdict: str) -> tuple[str, str]:
    return (
        f"ct direction original iifname @{devices} {verdict}",
        f"ct direction reply oifname @{devices} {verdict}",
    )


def port_range(ports: PortRange) -> str:
    return str(ports[0]) if ports[0] == ports[1] else f"{ports[0]}-{ports[1]}"


def _match(rule: Rule) -> str:
    """The rule's conditions. The reply's source is the destination after NAT, so a rule sees fixed IPs."""
    ip = IP_HEADERS[rule.version]
    words = [f"meta nfproto ipv{rule.version}"]
    if rule.protocol is not None:
        words.append(f"meta l4proto {rule.protocol}")
    for end, prefix in (("original", rule.source), ("reply", rule.destination)):
        words += [f"ct {end} {ip} saddr {prefix}"] if prefix else []
    for end, ports in (("original", rule.source_ports), ("reply", rule.destination_ports)):
        words += [f"ct {end} proto-src {port_range(ports)}"] if ports else []
    return " ".join(words)


def label(rule: Rule) -> str:
    return f"{rule.action}_{rule.id or ''}"


def _unless_usable(place: Place, outgoing: str, incoming: str) -> list[str]:
    inner = f'"{place.prefix}-*"'
    return [
        counted(f"iifname {inner} iifname != @usable_ports", incoming, f"{CLOSED}_egress"),
        counted(f"oifname {inner} oifname != @usable_ports", outgoing, f"{CLOSED}_ingress"),
    ]


def _gate(place: Place, open_ports: Iterable[str]) -> TablePart:
    """A port is closed unless some part lists it as usable. So what is unknown or refused opens nothing."""
    chain = FilterChain("close_unusable", tuple(_unless_usable(place, "drop", "drop")), "forward", 1)
    return TablePart("firewall", (chain,), (_devices("usable_ports", open_ports),))


def _entrance(place: Place, left_to_snat: Iterable[str]) -> FilterChain:
    rules = (
        f"ct state established ct mark & 0xffff == {REVISION} accept",
        *_unless_usable(place, "goto ingress_denied", "goto egress_denied"),
        *left_to_snat,
        "oifname @filtered_ports goto judge_connection",
        "iifname @filtered_ports goto judge_connection",
    )
    return FilterChain(ENTRANCE, rules, "forward")


def _judging(verdicts: Verdicts) -> Iterator[FilterChain]:
    """The chains that all groups share. The destination's ingress rules are asked first."""
    if verdicts == "full":
        # A group's chain returns only if it allows.
        steps, ending = ["to_ingress", "to_egress"], ["goto connection_allowed"]
    else:
        # A group's chain returns unless it refuses, and a second one has the rules that allow.
        steps = ["to_ingress", "within_group", "to_egress", "to_ingress_allows", "to_egress_allows"]
        ending = [*_towards("filtered_ports", "goto ingress_denied"), "goto egress_denied"]
    yield FilterChain(
        "judge_connection",
        (
            "ct state invalid oifname @filtered_ports goto ingress_denied",
            "ct state invalid goto egress_denied",
            "ct state related accept",
            "ct status expected accept",
            *(f"jump {step}" for step in steps),
            *ending,
        ),
    )
    remember = f"ct mark set ct mark & 0xffff0000 | {REVISION}"
    yield FilterChain("connection_allowed", (remember, f"ct state new jump {LOG_ACCEPTED}", "accept"))
    for direction, log in LOG_DROPPED.items():
        yield FilterChain(f"{direction}_denied", (f"jump {log}", "drop"))
        yield FilterChain(f"{direction}_rejected", (f"jump {log}", "reject"))
    for name in (*steps, LOG_ACCEPTED, *LOG_DROPPED.values()):
        yield FilterChain(name, _NOTHING)


def _group_chains(group: Group, ports: str, verdicts: Verdicts) -> Iterator[FilterChain]:
    for direction, rules, select in (("ingress", group.ingress, _towards), ("egress", group.egress, _from)):
        name = f"{direction}_{group.id}"
        ends = {"allow": "return", "deny": f"goto {direction}_denied", "reject": f"goto {direction}_rejected"}
        texts = [counted(_match(rule), ends[rule.action], label(rule)) for rule in rules]
        yield FilterChain(
            name, (*texts, counted("", ends["deny" if verdicts == "full" else "allow"], NO_RULE))
        )
        yield FilterChain(f"to_{direction}", select(ports, f"jump {name}"))
        allows = tuple(f"{_match(rule)} goto connection_allowed" for rule in rules if rule.action == "allow")
        if verdicts == "stock" and allows:
            yield FilterChain(f"{name}_allows", allows)
            yield FilterChain(f"to_{direction}_allows", select(ports, f"jump {name}_allows"))
            if direction == "ingress":
                yield FilterChain("within_group", (f"iifname @{ports} oifname @{ports} jump {name}_allows",))


def _group_part(group: Group, devices: list[str], verdicts: Verdicts, common: TablePart) -> TablePart:
    """A group's chains. It repeats the common part, so that the kernel can be asked about it alone."""
    ports = f"ports_{group.id}"
    chains = (*common.chains, *_group_chains(group, ports, verdicts))
    sets = (
        _devices(ports, devices),
        _devices("usable_ports", devices),
        *(replace(s, elements=()) for s in common.sets),
    )
    return TablePart(f"firewall group {group.id}", chains, sets, resource=group.resource)


def closed(place: Place) -> FeatureTable:
    """For a router whose groups are unknown."""
    return FeatureTable(NAME, (_gate(place, ()),), provisional=True, holds_takeover=True)


def render(
    place: Place,
    known_ports: Container[str],
    groups: Iterable[Group],
    verdicts: Verdicts,
    logs: Iterable[TablePart],
    redirect: TablePart | None = None,
) -> FeatureTable:
    """The table for these groups. An interface that is not among `known_ports` may be in another.

    `redirect` is a distributed component's `east_west_part`.
    """
    present = [(group, devices) for group in groups if (devices := place.devices_of(group))]
    filtered = {device for _, devices in present for device in devices}
    unknown = (devices for port, devices in place.devices.items() if port not in known_ports)
    gate = _gate(place, set(place.all_devices).difference(filtered, *unknown))
    if not present:
        # The table is there all the same: without it, a restart could not tell open from unknown.
        return FeatureTable(NAME, (gate,))
    sets: tuple[NamedSet, ...] = (_devices("usable_ports", ()), _devices("filtered_ports", filtered))
    chains = (_entrance(place, LEFT_TO_SNAT if redirect else ()), *_judging(verdicts))
    if redirect:
        chains, sets = (*chains, *redirect.chains), (*sets, *redirect.sets)
    common = TablePart("firewall's rules", chains, sets)
    parts = (
        gate,
        common,
        *(_group_part(group, devices, verdicts, common) for group, devices in present if not group.is_closed),
    )
    return FeatureTable(NAME, (*parts, *logs), digest=zlib.crc32(msgspec.msgpack.encode(parts)))


def east_west_part(wanted: Namespace, router: Router, filtered: Collection[str]) -> TablePart:
    """The chain that marks a DVR router's traffic between two interfaces, if either is among the `filtered`.

    A distributed component routes only what its own host's VMs send, so it sees one direction of a connection
    between hosts. The mark leads it through `snat-`, which sees both, and can filter with state.
    """
    behind = [cidr for cidr, device in wanted.destinations if device in filtered]
    next_hops: set[IP] = {address.ip for port in router.snat_interfaces for address in port.addresses}
    mark = f'fib daddr oifname "qr-*" meta mark set {TO_SNAT_MARK:#x}'
    rules, sets = [f"iifname @filtered_ports {mark}"], []
    for version, ip in IP_HEADERS.items():
        family = f"ipv{version}"
        rules.append(f'iifname "qr-*" {ip} daddr @filtered_{family} {mark}')
        sets.append(NamedSet.of_prefixes(f"filtered_{family}", version, behind))
        sets.append(
            NamedSet.of(
                f"snat_{family}", f"{family}_addr", (a for a in sorted(next_hops) if a.version == version)
            )
        )
    chain = FilterChain("mark_east_west", tuple(rules), "prerouting", BEFORE_OTHER_MARKS)
    return TablePart("east-west traffic", (chain,), tuple(sets))
