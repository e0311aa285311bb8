"""Are the router's VPN tunnels up, and if not, why?"""

from collections.abc import Iterator

from l3agent.admin.check.subject import Finding, Subject
from l3agent.state.diagnostics import Level
from l3agent.state.service_text import condition

_REMEDY = "compare the connection with the peer's settings; docs/vpn.md tells how to watch a negotiation"


def tunnels(subject: Subject) -> Iterator[Finding]:
    """A tunnel that is down is the cause only if the operator has named an address behind its peer."""
    peer = subject.peer
    asked = {
        tunnel.id
        for place in subject.serving
        for tunnel in place.wanted.tunnels or ()
        if peer and any(prefix.holds(peer) for prefix in tunnel.peer_prefixes)
        if not place.is_behind(peer)
    }
    for row in subject.rows:
        for item in (item for item in row.services if item["kind"] == "VPN connection"):
            text = f"connection {item['id']} is {item['status']}: {condition(item)}"
            level: Level = "error" if item["id"] in asked else "warning"
            if item["cause"]:
                yield Finding("VPN", level, text, _REMEDY, row.namespace)
            elif item["status"] == "ACTIVE":
                yield Finding("VPN", "ok", text, None, row.namespace)
