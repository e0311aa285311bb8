"""Follows a path from component to component, on whichever hosts can be asked."""

import concurrent.futures
from collections.abc import Iterable

from msgspec.structs import replace

from l3agent.admin.check import legs
from l3agent.admin.check.legs import Hosts, Unasked
from l3agent.admin.check.report import Leg, Part, Question, Stop
from l3agent.model.router import Whereabouts
from l3agent.state.diagnostics import Finding

_AT_ONCE, _MOST_LEGS = 4, 32


def first_stop(question: Question, match: Whereabouts, distributed_on: str | None) -> Stop:
    """Where a VM's path begins. `distributed_on` is its host, if the router is distributed."""
    if distributed_on and (
        match.kind == "fixed" or (match.kind == "floating" and match.host == distributed_on)
    ):
        return Stop(distributed_on, replace(question, distributed=True))
    return Stop(None, question)


def _visit(hosts: Hosts, host: str, question: Question) -> Part:
    try:
        part = hosts.ask(host, "check_part", Part, question=question)
    except Unasked as error:
        return Part(
            (
                legs.unasked(
                    host, error, "the router's distributed part" if question.distributed else "the router"
                ),
            )
        )
    return replace(part, findings=tuple(replace(f, hosts=f.hosts or (host,)) for f in part.findings))


def walk(hosts: Hosts, router: str, stops: Iterable[Stop]) -> list[Finding]:
    """The findings from the VM outward. Each host is asked as soon as another has led there."""
    parts: dict[tuple[str, bool, str | None, bool], Part] = {}
    tested: dict[Leg, concurrent.futures.Future[list[Finding]]] = {}
    notes: list[Finding] = []
    with concurrent.futures.ThreadPoolExecutor(2 * _AT_ONCE) as pool:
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
