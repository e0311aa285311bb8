"""Whether a member could carry its router's traffic: does it reach the gateway, and the VMs?

A VM that is silent may be off. So the active member's agent first probes some neighbours, and names those
that answer, the *witnesses*, in a note on the HA network. Each standby's agent probes the same, and reports.
Beside a stock agent's active member, a standby can test only its uplink.
"""

import dataclasses
import json
import logging
from collections.abc import Callable, Generator, Iterator
from typing import Annotated, Protocol

from msgspec import Meta

from l3agent.errors import L3AgentError
from l3agent.features.ha.adverts import HaPort, Note
from l3agent.features.ha.probes import Probe, Target, Uplink
from l3agent.model.parsing import parse, plain
from l3agent.model.values import IP, Mac, Text, Value
from l3agent.state.handover import Fitness, Peer
from l3agent.state.network import Vrrp

LOG = logging.getLogger(__name__)
# A note with so many still fits in a frame of 1,280 bytes.
MOST_WITNESSES = 12
# The turns of a probe in which the silent ones are asked. An answer has two turns to come.
_TRIES, _TURNS = (0, 2, 4), 6
# How many turns a standby has to acknowledge an urgent survey, and to report on it.
_ACKNOWLEDGING_TURNS, _REPORT_TURNS = 8, 12 * _TURNS
# A problem, and its end, must show in two checks in a row, which are so many seconds apart.
_SECOND_LOOK = 1.0
# In periods: how long a survey counts, and when an active member looks for other neighbours.
_LIFE, _NEW_WITNESSES = 3, 12
_NOT_TESTED = Fitness("unknown", "it has not been tested yet")


class Witness(Value, frozen=True):
    target: Target
    mac: Mac


class Survey(Value, frozen=True, tag=True):
    """From the active member: these answer me."""

    serial: int
    # Seconds until the next.
    period: Annotated[float, Meta(gt=0, le=3600)]
    witnesses: Annotated[tuple[Witness, ...], Meta(max_length=MOST_WITNESSES + 1)]
    # A handover waits for the reports, so each standby first says that one will come.
    is_urgent: bool = False


class Report(Value, frozen=True, tag=True):
    """From a standby: the result of one check."""

    serial: int
    host: Text
    address: IP
    # None while the check is under way.
    fitness: Fitness | None = None
    # The witnesses that it does not reach.
    silent: tuple[IP, ...] = ()


class Member(Protocol):
    """What a check needs of the member that it is for."""

    vrrp: Vrrp
    port: HaPort
    primary: bool
    is_in_group: bool
    host: str

    def now(self) -> float: ...

    def hears_active(self) -> bool: ...

    def probe(self) -> Probe: ...

    def neighbours(self) -> dict[Target, Mac]: ...


@dataclasses.dataclass
class Successor:
    peer: Peer
    host: str
    fitness: Fitness | None


def _answering(probe: Probe, targets: dict[Target, Mac | None]) -> Generator[None, None, dict[Target, Mac]]:
    """Probe until all have answered, or the time is up."""
    found: dict[Target, Mac] = {}
    for turn in range(_TURNS):
        if len(found) == len(targets):
            break
        if turn in _TRIES:
            probe.ask((target, mac) for target, mac in targets.items() if target not in found)
        yield
        found |= {target: mac for target, mac in probe.answers().items() if target in targets}
    return found


class FitnessCheck:
    """The checks of one member. A check is a generator, which goes on once in each turn of the watch."""

    def __init__(self, member: Member, on_verdict: Callable[[], None]) -> None:
        self._member, self._on_verdict = member, on_verdict
        self.verdict, self._last_result = _NOT_TESTED, _NOT_TESTED
        self.due = member.now()
        # How the gateway and the active member have answered on the uplink: at a MAC, or to a broadcast.
        self.ways: dict[Target, Mac | None] = {}
        self.witnesses: dict[Target, Mac] = {}
        self._witnesses_until = self._look_around_at = 0.0
        # The witnesses that this standby, or one of this active member's, has not reached.
        self._silent: set[IP] = set()
        self._serial = 0
        self._survey: tuple[Mac, Survey] | None = None
        # The standbys that have answered the last survey.
        self.successors: dict[IP, Successor] = {}

    @property
    def is_asked(self) -> bool:
        return self._survey is not None

    def look_soon(self) -> None:
        self.due = min(self.due, self._member.now())

    def heard(self, note: Note) -> None:
        try:
            message: Survey | Report = parse(json.loads(note.text), Survey | Report, "a note")  # type: ignore[arg-type]
        except (ValueError, RecursionError, L3AgentError) as error:
            return LOG.debug("A note from %s is ignored: %s", note.sender, error)
        if isinstance(message, Survey):
            member = self._member
            self._survey = (note.sender, message) if member.is_in_group and not member.primary else None
            if self._survey and message.is_urgent:
                self._send(Report(message.serial, member.host, member.port.address), note.sender)
        elif message.serial == self._serial and self._member.primary:
            peer = Peer(message.address, note.sender)
            self.successors[peer.address] = Successor(peer, message.host, message.fitness)
            if not self._silent.issuperset(message.silent):
                self._silent.update(message.silent)
                self.due = min(self.due, self._member.now() + _SECOND_LOOK)

    def _send(self, message: Survey | Report, to: Mac | None = None) -> None:
        self._member.port.send_note(json.dumps(plain(message), separators=(",", ":")).encode(), to)

    def check(self, period: float, is_urgent: bool = False) -> Iterator[None]:
        survey, self._survey = self._survey, None
        # A standby leaves the active member time to ask first.
        self.due = self._member.now() + (period if self._member.primary else 1.5 * period)
        with self._member.probe() as probe:
            if self._member.primary:
                yield from self._as_active(probe, period, is_urgent)
            else:
                yield from self._as_standby(probe, survey)

    def ask_standbys(self, period: float, wanted: IP | None) -> Iterator[None]:
        """Make a new survey. Wait until a standby, or the `wanted` one, is fit, or all have reported."""
        self._look_around_at = 0
        yield from self.check(period, is_urgent=True)
        for turn in range(_REPORT_TURNS):
            results = [one.fitness for address, one in self.successors.items() if wanted in (None, address)]
            if Fitness("fit") in results or (turn >= _ACKNOWLEDGING_TURNS and None not in results):
                return
            yield

    def _find_way(self, probe: Probe, target: Target, mac: Mac | None) -> Generator[None, None, Mac | None]:
        """The MAC that answers. A broadcast comes last, as it reaches every router on the network."""
        for way in dict.fromkeys([mac, None]):
            if found := (yield from _answering(probe, {target: way})):
                is_gateway = target == Uplink.of(self._member.vrrp).gateway
                self.ways[target] = found[target] if is_gateway else way
                return found[target]
        return None

    def _as_active(self, probe: Probe, period: float, is_urgent: bool) -> Iterator[None]:
        member, gateway = self._member, Uplink.of(self._member.vrrp).gateway
        vms = {target: mac for target, mac in self.witnesses.items() if not target.is_outside}
        if member.now() >= self._look_around_at or not vms:
            self._look_around_at = member.now() + _NEW_WITNESSES * period
            doubted = {target: mac for target, mac in vms.items() if target.address in self._silent}
            vms = dict(list((doubted | member.neighbours() | vms).items())[:MOST_WITNESSES])
        witnesses = yield from _answering(probe, dict(vms))
        result = _NOT_TESTED
        if gateway and (mac := (yield from self._find_way(probe, gateway, self.ways.get(gateway)))):
            witnesses[gateway] = mac
        elif gateway in self.ways:
            result = _unfit(gateway, "the gateway")
        self._conclude(result)
        self.witnesses, self._witnesses_until, self.successors = witnesses, 0, {}
        self._silent &= {target.address for target in witnesses}
        self._serial += 1
        if member.primary:
            named = tuple(Witness(*item) for item in witnesses.items())
            self._send(Survey(self._serial, period, named, is_urgent))

    def _as_standby(self, probe: Probe, asked: tuple[Mac, Survey] | None) -> Iterator[None]:
        member = self._member
        if asked:
            self.witnesses = {witness.target: witness.mac for witness in asked[1].witnesses}
            self._witnesses_until = member.now() + _LIFE * asked[1].period
            self.due = max(self.due, member.now() + 1.5 * asked[1].period)
        is_told = member.now() < self._witnesses_until
        vms = {target: mac for target, mac in self.witnesses.items() if is_told and not target.is_outside}
        reached = yield from _answering(probe, dict(vms))
        # Without a new survey, one that has fallen silent may have been shut off.
        silent = [one for one in vms if one not in reached and (asked or one.address in self._silent)]
        self._silent = {target.address for target in silent}
        result = yield from self._uplink(probe, is_told)
        has_inside = any(not address.device.startswith("qg-") for address in member.vrrp.addresses)
        if silent and result.state != "unfit":
            result = _unfit(silent[0], "the VM")
        elif has_inside and not reached and result.state == "fit":
            why = (
                "the VMs are idle, or none answers the active member"
                if is_told
                else "no active l3agent names a VM to ask"
            )
            result = Fitness("unknown", f"its way to the VMs is not tested: {why}")
        if asked:
            report = Report(asked[1].serial, member.host, member.port.address, result, tuple(self._silent))
            self._send(report, asked[0])
        # Only a second survey shows that the VM was not shut off just after the first.
        if asked or not silent:
            self._conclude(result)

    def _uplink(self, probe: Probe, is_told: bool) -> Generator[None, None, Fitness]:
        vrrp = self._member.vrrp
        gateway, router = Uplink.of(vrrp)
        if not router:
            has_uplink = any(address.device.startswith("qg-") for address in vrrp.addresses)
            return (
                Fitness("unknown", "an uplink without IPv4 is not tested") if has_uplink else Fitness("fit")
            )
        way = self.ways.get(gateway, self.witnesses.get(gateway)) if gateway else None
        has_gateway = gateway and (yield from self._find_way(probe, gateway, way))
        if gateway and not has_gateway and is_told and gateway in self.witnesses:
            return _unfit(gateway, "the gateway")
        # On a fabric, the active member may be in another rack.
        if has_gateway and (router in self.ways or vrrp.checks_by_arp):
            return Fitness("fit")
        has_router = yield from self._find_way(probe, router, probe.port_mac(router.device))
        if has_gateway or (has_router and not gateway):
            return Fitness("fit")
        # A gateway may ignore probes, and the active member may be gone.
        should_answer = gateway in self.ways or (self._member.hears_active() and not vrrp.checks_by_arp)
        if has_router or not should_answer:
            return Fitness("unknown", "the gateway does not answer its probes")
        return Fitness("unfit", f"neither the gateway nor the active member answers on {router.device}")

    def _conclude(self, result: Fitness) -> None:
        is_unfit = result.state == "unfit"
        has_turned, self._last_result = is_unfit != (self._last_result.state == "unfit"), result
        if has_turned:
            # An active member that was cut off keeps its low priority until it has met its rival.
            if is_unfit or not self._member.primary:
                self.due = min(self.due, self._member.now() + _SECOND_LOOK)
        elif result != self.verdict:
            self.verdict = result
            self._on_verdict()


def _unfit(target: Target | None, what: str) -> Fitness:
    assert target
    return Fitness("unfit", f"{what} {target.address} does not answer on {target.device}")
