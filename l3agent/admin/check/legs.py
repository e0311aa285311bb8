"""Tests the way through two hosts' switches with marked frames, and finds which of the two loses them."""

import concurrent.futures
import contextlib
import secrets
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from l3agent.admin.check.report import GUEST, End, Leg, Symptom
from l3agent.errors import L3AgentError
from l3agent.model.values import IP
from l3agent.state.diagnostics import Finding, Heard, Level, SwitchQuery, SwitchView

T = TypeVar("T")
_TRIES = 3
# The switches' findings that can explain each symptom, the most basic first.
_EXPLAINING: dict[Symptom, tuple[str, ...]] = {
    "lost": ("port", "vlan", "flows", "uplink", "tunnel"),
    "size": ("mtu",),
    "ping": ("flows",),
}
SWITCH_CHECKS = (*_EXPLAINING["lost"], "mtu")
_REMEDIES = {
    "lost": "look for a filter or a dead link between the two, such as one that drops VXLAN's UDP port",
    "size": "raise the MTU of the bridges, uplinks and tunnels between, or lower the network's",
    "ping": "look at the security groups, and for another program's flows",
}


class Unasked(L3AgentError):
    """A host cannot be asked. The text names it, and says why."""


class Hosts(Protocol):
    """The agents that a check can reach. Any thread may call."""

    def ask(self, host: str, command: str, answer: type[T], **arguments: Any) -> T:
        """Call a method of that host's `Checks`. Raises `Unasked`."""

    def gateway(self) -> tuple[list[str], list[Finding]]:
        """The hosts that serve the router's gateway, and what there is to say of them and of the standbys."""

    def l2_agent(self, host: str) -> tuple[IP | None, list[Finding]]:
        """The host's tunnel endpoint, if it is known, and what there is to say of its L2 agent."""


def unasked(host: str, error: Unasked, what: str) -> Finding:
    return Finding("agent", "unproven", f"{what} was not tested: {error.cause}", error.remedy, hosts=(host,))


def _switch(hosts: Hosts, host: str, query: SwitchQuery) -> SwitchView:
    with contextlib.suppress(Unasked):
        return hosts.ask(host, "ask_switch", SwitchView, query=query)
    return SwitchView()


def ask_both_switches(
    hosts: Hosts,
    one: End,
    other: End,
    mtu: int | None,
    checks: tuple[str, ...],
    *,
    is_round_trip: bool = True,
) -> Iterator[Finding]:
    """What the switches at both ends know against frames between two ports, and what they cannot see."""
    assert one.host and other.host
    is_apart = one.host != other.host
    (one_at, own_notes), (other_at, notes) = hosts.l2_agent(one.host), hosts.l2_agent(other.host)
    source = one.mac
    if is_apart and not is_round_trip:
        source = _switch(hosts, one.host, SwitchQuery(one.port_id, one.mac, other.mac)).leaves_as or one.mac
    back = is_round_trip and is_apart
    queries = (
        SwitchQuery(
            one.port_id, one.mac, other.mac, other.mac if back else None, other_at if is_apart else None, mtu
        ),
        SwitchQuery(
            other.port_id,
            other.mac,
            one.mac if is_round_trip else None,
            source if is_apart else None,
            one_at if is_apart else None,
            mtu,
        ),
    )
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        views = list(
            pool.map(lambda host, query: _switch(hosts, host, query), (one.host, other.host), queries)
        )
    found = [
        (host, f) for host, view in zip((one.host, other.host), views, strict=True) for f in view.findings
    ]
    # Of two hosts that do not reach each other, one that reaches others is not to blame.
    suspects = tuple(
        h for h, view in zip((one.host, other.host), views, strict=True) if not view.reaches_others
    )
    between = tuple(dict.fromkeys(suspects or (one.host, other.host)))
    for check in checks:
        for host, finding in found:
            if finding.check == check:
                blamed = between if check in ("tunnel", "mtu") else (host,)
                yield replace(finding, text=f"on {host}, {finding.text}", hosts=blamed)
    yield from (*own_notes, *notes)


def _send_marked(hosts: Hosts, router: str, leg: Leg, there: str) -> Heard | None:
    """None if the port cannot be listened at."""
    assert leg.own.host
    heard = Heard()
    for attempt in range(_TRIES):
        mark = secrets.randbits(30) << 1 | 1 << 31
        if not hosts.ask(there, "listen", bool, router=router, end=leg.other, mark=mark):
            return None
        hosts.ask(leg.own.host, "send_marked", bool, router=router, leg=leg, mark=mark)
        now = hosts.ask(there, "heard", Heard, mark=mark)
        heard = Heard(*(getattr(heard, name) or getattr(now, name) for name in Heard.__struct_fields__))
        # A security group may keep the pings from a VM for good.
        if heard.small and heard.full and heard.answered and (heard.ping or attempt):
            break
    return heard


def _outcome(leg: Leg, heard: Heard, here: str, there: str) -> tuple[Symptom | None, Finding]:
    """What the marked frames show."""
    both = tuple(dict.fromkeys((here, there)))
    way, check = (
        f"from {leg.device} on {here} to {leg.name} on {there}",
        "tunnel" if here != there else "flows",
    )

    def found(symptom: Symptom, check: str, level: Level, text: str) -> tuple[Symptom, Finding]:
        return symptom, Finding(check, level, text, _REMEDIES[symptom], hosts=both)

    if not heard.small:
        return found("lost", check, leg.level, f"frames {way} are lost")
    if not heard.answered and leg.check != "link":
        text = f"{leg.name} gets the router's requests at its port, and does not answer"
        return None, Finding(
            leg.check, leg.level, text, "see that it runs, and has this address", hosts=(there,)
        )
    if leg.symptom == "lost":
        return found("lost", check, leg.level, f"frames {way} arrive, and the answers are lost")
    if not heard.full:
        return found("size", "mtu", leg.level, f"small frames {way} arrive, and none of {leg.mtu} bytes")
    if leg.symptom == "size":
        return found("size", "mtu", leg.level, f"frames of {leg.mtu} bytes {way} arrive, and no such answer")
    if not heard.ping:
        is_ours = leg.check == "link"
        text = f"frames {way} arrive, and no IP packet"
        return found("ping", check if is_ours else leg.check, leg.level if is_ours else "unproven", text)
    if leg.symptom == "ping":
        text = f"{leg.name} gets the router's pings at its port, and no answer comes back"
        return "ping", Finding(leg.check, "unproven", text, GUEST, hosts=(there,))
    return None, Finding("tunnel", "ok", f"packets {way} arrive, at {leg.mtu} bytes too", hosts=both)


def test(hosts: Hosts, router: str, leg: Leg) -> list[Finding]:
    """The findings of one leg, the cause first."""
    here, theres = leg.own.host, [leg.other.host] if leg.other.host else hosts.gateway()[0]
    if not here or len(theres) != 1:
        return []
    there, symptom, own = theres[0], leg.symptom, []
    what = f"the way to {leg.name}"
    try:
        heard = _send_marked(hosts, router, leg, there)
    except Unasked as error:
        own, heard = [unasked(there, error, what)], None
    if heard:
        symptom, finding = _outcome(leg, heard, here, there)
        own = [finding]
    elif not own:
        own = [
            Finding(leg.check, "unproven", f"{what} was not tested: its port has no device", hosts=(there,))
        ]
    if heard and not symptom:
        return own
    if symptom and not heard:
        own = [replace(each, level="warning") for each in own]
    # What no lost frame confirms is only a suspicion.
    level = leg.level if symptom else "unproven"
    ends = leg.own, replace(leg.other, host=there)
    checks = _EXPLAINING[symptom or "lost"]
    found = ask_both_switches(hosts, *ends, leg.mtu, checks, is_round_trip=leg.symptom is not None)
    explained = [replace(each, level=level if each.level == "error" else "warning") for each in found]
    return [replace(each, device=leg.device) for each in (*explained, *own)]
