"""Whether a router works: the questions of `l3agent check`, from the switch up."""

from collections.abc import Callable, Iterator

from l3agent.admin.check import paths, wiring
from l3agent.admin.check.subject import Subject, Verdict
from l3agent.errors import L3AgentError, one_line
from l3agent.state.diagnostics import Finding

# A fault makes later ones likely, so the first is named as the cause.
_STEPS: tuple[Callable[[Subject], Iterator[Finding]], ...] = (
    wiring.state,
    wiring.bindings,
    wiring.vlans,
    wiring.daemons_and_drift,
    wiring.vrrp,
    paths.answers,
    wiring.features,
    paths.both_ways,
    paths.boundary_drops,
    paths.pings,
    wiring.connections,
)


def run(subject: Subject) -> Verdict:
    findings: list[Finding] = []
    for step in _STEPS:
        try:
            findings += step(subject)
        except (L3AgentError, OSError) as error:
            findings.append(Finding("check", "error", f"it could not be finished: {one_line(error)}"))
    cause = next((finding for finding in findings if finding.level == "error"), None)
    name = next((row.name for row in subject.rows if row.name), None)
    address = subject.match.address if subject.match else None
    return Verdict(subject.router_id, name, address, cause is None, cause, tuple(dict.fromkeys(findings)))
