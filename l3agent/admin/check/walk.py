"""Follows a path from component to component, on whichever hosts can be asked."""

import concurrent.futures
from collections.abc import Iterable

from msgspec.structs import replace

from l3agent.admin.check import legs
from l3agent.admin.check.legs import Hosts, Unasked
from l3agent.admin.check.report import Leg, Part, Question, Stop
from l3agent.model.router import Whereabouts
from l3agent.model.values import IP
from l3agent.state.diagnostics import Finding

_AT_ONCE, _MOST_LEGS = 8, 32


def first_stops(question: Question, match: Whereabouts | None, distributed_on: str | None) -> list[Stop]:
    """The components that are surely on the path. `distributed_on` is the VM's host, with DVR."""
    gateway = Stop(None, question)
    if not (match and distributed_on and match.fixed_address):
        return [gateway]
    is_translated_there = match.floating_address and match.host == distributed_on
    if match.kind == "floating" and not is_translated_there:
        return [gateway]
    # Only the VM's host knows whether a packet for a peer passes the gateway.
    first = Stop(distributed_on, replace(question, distributed=True))
    return [first] if is_translated_there or question.peer else [first, gateway]


def _visit(hosts: Hosts, host: str, question: Question) -> Part:
    try:
        part = hosts.ask(host, "check_part", Part, question=question)
    except Unasked as error:
        what = "the router's distributed part" if question.distributed else "the router"
        return Part((legs.unasked(host, error, what),))
    return replace(part, findings=tuple(replace(f, hosts=f.hosts or (host,)) for f in part.findings))


def walk(hosts: Hosts, router: str, stops: Iterable[Stop]) -> list[Finding]:
    """The findings from the VM outward. Each host is asked as soon as another has led there."""
    parts: dict[tuple[str, bool, IP | None, bool], Part] = {}
    tested: dict[Leg, concurrent.futures.Future[list[Finding]]] = {}
    notes: list[Finding] = []
    with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        while stops := list(stops):
            visits = {}
            for stop in stops:
                serving, said = ([stop.host], []) if stop.host else hosts.gateway()
                notes += said
                for host in serving:
                    key = host, stop.question.distributed, stop.question.address, stop.question.is_reply
                    if key not in parts and key not in visits:
                        visits[key] = pool.submit(_visit, hosts, host, stop.question)
            new = {key: visit.result() for key, visit in visits.items()}
            parts |= new
            stops = [stop for part in new.values() for stop in part.onward]
            for leg in (leg for part in new.values() for leg in part.legs if leg not in tested):
                if len(tested) < _MOST_LEGS:
                    tested[leg] = pool.submit(legs.test, hosts, router, leg)
                else:
                    text = f"only {_MOST_LEGS} of the ways between its hosts were tested"
                    notes.append(Finding("tunnel", "unproven", text, "name one VM's address, or two"))

    findings: list[Finding] = []
    for key in sorted(parts, key=lambda key: (key[3], not key[1])):
        own = [leg for leg in parts[key].legs if leg in tested]
        # A leg that explains a loss comes before it.
        findings += (each for leg in own if leg.symptom for each in tested[leg].result())
        findings += parts[key].findings
        findings += (each for leg in own if not leg.symptom for each in tested[leg].result())
    return [*findings, *notes]
