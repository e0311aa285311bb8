"""The agent's side of `check`: its own part of any path, and its end of a leg."""

from collections.abc import Callable, Container, Iterable

from msgspec.structs import replace

from l3agent.admin import inventory, status
from l3agent.admin.check import links, neighbours, paths, wiring
from l3agent.admin.check.report import (
    End,
    Leg,
    Part,
    Question,
    Role,
    of_one_vm,
)
from l3agent.admin.check.subject import Subject
from l3agent.admin.inventory import Inventory
from l3agent.admin.status import ComponentStatus
from l3agent.errors import L3AgentError, one_line
from l3agent.model.values import Uuid
from l3agent.state.diagnostics import Finding, Heard, ProbeMark, SwitchQuery, SwitchView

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
    traced = each(wiring.features, paths.both_ways, neighbours.next_hops, neighbours.witnesses)
    findings = [
        *before,
        *each(lambda subject: _probes(subject, traced), paths.boundary_drops, wiring.connections),
    ]
    return Part(tuple(findings), tuple(dict.fromkeys(subject.legs)), tuple(subject.onward))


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

    def rows(self, router: str | None) -> list[ComponentStatus]:
        return self._view.loop.ask(lambda: status.components(self._view.agent, self._drained, router))

    def role(self, router: Uuid) -> Role:
        rows = self.rows(router)
        if row := next((row for row in rows if row.kind in ("legacy", "centralized")), None):
            return Role(row.ha_state or "active", row.fitness, row.fitness_reason)
        return Role("unknown" if any(row.state == "unconfirmed" for row in rows) else "absent")

    def check_part(self, question: Question) -> Part:
        places = [
            p for p in self._inventory.places(question.router) if p.is_distributed == question.distributed
        ]
        kinds = ("distributed", "floating") if question.distributed else ("legacy", "centralized")
        rows = [row for row in self.rows(question.router) if row.kind in (*kinds, None)]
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
