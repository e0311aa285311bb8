"""The agent's side of `check`: its own part of any path, and the check of a path as far as it is here."""

from collections.abc import Callable, Container, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from l3agent.admin import inventory, status
from l3agent.admin.check import links, paths, walk, wiring
from l3agent.admin.check.legs import Unasked
from l3agent.admin.check.report import (
    ONE_SUBNET,
    End,
    Leg,
    Part,
    Question,
    Role,
    Stop,
    Verdict,
    judge,
    of_one_vm,
)
from l3agent.admin.check.subject import Subject
from l3agent.admin.inventory import Inventory, Place
from l3agent.admin.status import ComponentStatus
from l3agent.errors import L3AgentError, one_line
from l3agent.model.components import ComponentType
from l3agent.model.router import Whereabouts
from l3agent.model.values import IP, PortNumber, Uuid
from l3agent.state.diagnostics import Finding, Heard, ProbeMark, Protocol, SwitchQuery, SwitchView

T = TypeVar("T")
_ELSEWHERE = "run it with --cloud"
_NOT_HERE = "read the agent's log; `l3agent bindings` says where the router belongs"


def _attempt(step: Callable[[Subject], Iterable[Finding] | None], subject: Subject) -> list[Finding]:
    found: list[Finding] = []
    try:
        found.extend(step(subject) or ())
    except (L3AgentError, OSError) as error:
        found.append(Finding("check", "unproven", f"it could not be finished: {one_line(error)}"))
    return found


def _probes(subject: Subject, traced: list[Finding]) -> list[Finding]:
    """Probe the links, and put the traces between the guests and the other neighbours."""
    guests = {guest.address for guest in subject.guests if subject.match}
    tested = links.probe_all(subject)
    inward = [
        (link.target in guests or (link.check == "vm" and not subject.match), own) for link, own in tested
    ]
    return [
        *(finding for is_inward, own in inward if is_inward for finding in own),
        *traced,
        *(finding for is_inward, own in inward if not is_inward for finding in own),
    ]


def _examine(subject: Subject) -> Part:
    def each(*steps: Callable[[Subject], Iterable[Finding] | None]) -> list[Finding]:
        return [finding for step in steps for finding in _attempt(step, subject)]

    before = each(wiring.bindings, wiring.vlans, wiring.daemons_and_drift, wiring.vrrp)
    traced = each(wiring.features, paths.both_ways, paths.next_hops, paths.witnesses)
    findings = [
        *before,
        *each(lambda subject: _probes(subject, traced), paths.boundary_drops, wiring.connections),
    ]
    return Part(tuple(findings), tuple(dict.fromkeys(subject.legs)), tuple(subject.onward))


def _is_distributed(place: Place) -> bool:
    return place.wanted.component in (ComponentType.DISTRIBUTED, None)


class Checks:
    """These only read and probe, and send only from the router's own ports. For any thread but the loop."""

    def __init__(self, source: Inventory, drained: Container[str]) -> None:
        self._inventory, self._view, self._drained = source, source.view, drained
        self.for_other_hosts = (
            self.role,
            self.check_part,
            self.listen,
            self.send_marked,
            self.heard,
            self.ask_switch,
        )

    def _rows(self, router: str | None) -> list[ComponentStatus]:
        return self._view.loop.ask(lambda: status.components(self._view.agent, self._drained, router))

    def role(self, router: Uuid) -> Role:
        rows = self._rows(router)
        if row := next((row for row in rows if row.kind in ("legacy", "centralized")), None):
            return Role(row.ha_state or "active", row.fitness, row.fitness_reason)
        return Role("unknown" if any(row.state == "unconfirmed" for row in rows) else "absent")

    def check_part(self, question: Question) -> Part:
        places = [
            p for p in self._inventory.places(question.router) if _is_distributed(p) == question.distributed
        ]
        kinds = ("distributed", "floating") if question.distributed else ("legacy", "centralized")
        rows = [row for row in self._rows(question.router) if row.kind in (*kinds, None)]
        status.add_details(self._view, rows)
        state = tuple(wiring.state(rows))
        if not (places and places[0].info):
            # What is on the host may carry traffic all the same.
            if any(row.state == "unconfirmed" for row in rows):
                return Part(
                    (*state, Finding("path", "unproven", "the agent has yet to learn of this router"))
                )
            return Part((*state, Finding("path", "error", "this host has not built the router", _NOT_HERE)))
        matches = (
            inventory.find(self._inventory, question.address, question.router)[0] if question.address else []
        )
        if question.address and not matches:
            text = f"the agent does not know that the router has {question.address}"
            return Part((*state, Finding("path", "error", text, "see `l3agent status`, and read its log")))
        part = _examine(Subject(self._inventory, question, places, rows, of_one_vm(matches)))
        return replace(part, findings=(*state, *part.findings))

    def listen(self, router: Uuid, end: End, mark: ProbeMark) -> bool:
        """Begin to listen at a port of the router's, or at a VM's. Returns whether it has a device here."""
        for place in self._inventory.places(router):
            for port in (port for port in place.wanted.ports if port.id == end.port_id):
                self._view.dataplane.listen(place.wanted.name, port.device, port.mac, mark)
                return True
        if device := self.ask_switch(SwitchQuery(end.port_id, end.mac)).device:
            self._view.dataplane.listen(None, device, end.mac, mark)
        return bool(device)

    def send_marked(self, router: Uuid, leg: Leg, mark: ProbeMark) -> bool:
        for place in self._inventory.places(router):
            port, probe = place.port(leg.device), place.probe(leg.device, leg.target)
            if port and probe and place.is_serving and place.device_towards(leg.target) == leg.device:
                small = replace(probe, mac=leg.other.mac, mark=mark)
                full = replace(small, size=max(port.mtu or 0, small.size), mark=mark | 1)
                self._view.dataplane.probe([small, full, replace(small, kind="ping")])
                return True
        raise L3AgentError(f"the router does not serve {leg.target} on this host")

    def heard(self, mark: ProbeMark) -> Heard:
        return self._view.dataplane.heard(mark)

    def ask_switch(self, query: SwitchQuery) -> SwitchView:
        return self._view.dataplane.ask_switch(query)

    def check(
        self, target: str, router: str | None, peer: IP | None, protocol: Protocol, port: PortNumber | None
    ) -> Verdict:
        """Check what this host has of a path. The rest is unproven."""
        rows, here = self._rows(None), self._view.settings.host.name
        router_id, found = inventory.resolve(self._inventory, rows, target, router)
        match = of_one_vm(filter(None, [found]))
        question = Question(router_id, IP(match.address) if match else None, peer, protocol, port)
        own = [row for row in rows if row.router_id == router_id]
        name, address = next((row.name for row in own if row.name), None), found.address if found else None
        places = [place for place in self._inventory.places(router_id) if place.info]
        central = next((place for place in places if not _is_distributed(place)), None)
        if match and peer and (same := _on_one_subnet(places, match, peer)):
            return judge([same], router_id, name, address, False)
        stops = _first_stops(question, match, places, here) if places else [Stop(here, question)]
        hosts = _ThisHost(self, here, bool(central and central.is_serving))
        return judge(walk.walk(hosts, router_id, stops), router_id, name, address, match is None)


def _first_stops(question: Question, match: Whereabouts | None, places: list[Place], here: str) -> list[Stop]:
    """The path's beginning, and this host's share of it even if another host comes first."""
    own = {_is_distributed(place): place for place in places}
    if not (match and places[0].info and places[0].info.router.distributed):
        return [Stop(here, replace(question, distributed=distributed)) for distributed in own]
    # Without its port, the VM may be here.
    vms_host = (match.port and match.port.host) or (here if True in own else None)
    stops = walk.first_stops(question, match, vms_host)
    central = own.get(False)
    # A standby has something to say too, and a peer outside is reached by the gateway.
    if central and (
        stops[-1].host is None
        or (question.peer and not (match.floating_address or central.is_behind(question.peer)))
    ):
        stops.append(Stop(here, question))
    return stops


def _on_one_subnet(places: list[Place], match: Whereabouts, peer: IP) -> Finding | None:
    own = (cidr for place in places for _, cidr in place.own_addresses(inventory.INNER_DEVICES))
    if match.fixed_address and any(cidr.holds(peer) and cidr.holds(IP(match.fixed_address)) for cidr in own):
        return Finding("path", "unproven", ONE_SUBNET, _ELSEWHERE)
    return None


class _ThisHost:
    """The `Hosts` of a check without `--cloud`."""

    def __init__(self, checks: Checks, name: str, has_gateway: bool) -> None:
        self._checks, self._name, self._has_gateway = checks, name, has_gateway

    def ask(self, host: str, command: str, answer: type[T], **arguments: Any) -> T:
        if host != self._name:
            raise Unasked(f"that takes {host}", _ELSEWHERE)
        try:
            found: T = getattr(self._checks, command)(**arguments)
        except L3AgentError as error:
            raise Unasked(error.cause, error.remedy) from None
        return found

    def gateway(self) -> tuple[list[str], list[Finding]]:
        if self._has_gateway:
            return [self._name], []
        return [], [
            Finding(
                "agent", "unproven", "the router's gateway was not tested: it is on another host", _ELSEWHERE
            )
        ]

    def l2_agent(self, host: str) -> tuple[IP | None, list[Finding]]:
        return None, []
