"""`check` without `--cloud`: the walk along a path, as far as that is on this host."""

from typing import Any, TypeVar

from msgspec.structs import replace

from l3agent.admin import inventory
from l3agent.admin.check import walk
from l3agent.admin.check.commands import Checks
from l3agent.admin.check.legs import Unasked
from l3agent.admin.check.report import (
    ONE_SUBNET,
    Question,
    Stop,
    Verdict,
    judge,
    of_one_vm,
)
from l3agent.admin.inventory import Inventory, Place
from l3agent.errors import L3AgentError
from l3agent.model.router import Whereabouts
from l3agent.model.values import IP, PortNumber
from l3agent.state.diagnostics import Finding, Protocol

T = TypeVar("T")
_ELSEWHERE = "run it with --cloud"


def _first_stops(question: Question, match: Whereabouts | None, places: list[Place], here: str) -> list[Stop]:
    """The path's beginning, and this host's share of it even if another host comes first."""
    own = {place.is_distributed: place for place in places}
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


class LocalCheck:
    def __init__(self, checks: Checks, source: Inventory) -> None:
        self._checks, self._inventory = checks, source

    def check(
        self, target: str, router: str | None, peer: IP | None, protocol: Protocol, port: PortNumber | None
    ) -> Verdict:
        rows, here = self._checks.rows(None), self._inventory.view.settings.host.name
        router_id, found = inventory.resolve(self._inventory, rows, target, router)
        match = of_one_vm(filter(None, [found]))
        question = Question(router_id, IP(match.address) if match else None, peer, protocol, port)
        own = [row for row in rows if row.router_id == router_id]
        name, address = next((row.name for row in own if row.name), None), found.address if found else None
        places = [place for place in self._inventory.places(router_id) if place.info]
        central = next((place for place in places if not place.is_distributed), None)
        if match and peer and (same := _on_one_subnet(places, match, peer)):
            return judge([same], router_id, name, address, False)
        stops = _first_stops(question, match, places, here) if places else [Stop(here, question)]
        hosts = _ThisHost(self._checks, here, bool(central and central.is_serving))
        return judge(walk.walk(hosts, router_id, stops), router_id, name, address, match is None)
