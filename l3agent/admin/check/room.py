"""Is there room for one more connection?"""

from collections.abc import Iterator

from l3agent.admin.check.subject import Subject
from l3agent.features.connection_limits import ConnectionLimitSettings
from l3agent.state.diagnostics import Finding, Level
from l3agent.state.usage import Connections

_SNAT_PORTS = 65536 - 1024
# The kernel tries ports at random, and gives up before all are taken.
_NEARLY_FULL, _FULL = 0.8, 0.95
_LIMITS = "set [l3agent] max_connections_per_address"


def _level(used: int, room: int) -> Level:
    return "error" if used >= _FULL * room else "warning" if used > _NEARLY_FULL * room else "ok"


def _largest_user(use: Connections) -> str:
    first = max(use.opened_by.items(), key=lambda item: item[1], default=None)
    return f", {first[1]} of them from {first[0]}" if first else ""


def connections(subject: Subject) -> Iterator[Finding]:
    most = ConnectionLimitSettings(subject.inventory.view.settings.conf).most
    fixed = subject.match and subject.match.fixed_address
    for name in (place.wanted.name for place in subject.serving):
        use = subject.dataplane.connections(name, False)
        # Listing them takes time, so it is done only if something can be short.
        if use.count > _NEARLY_FULL * min(use.limit, _SNAT_PORTS) or (fixed and 0 < most <= use.count):
            use = subject.dataplane.connections(name, True)
        level = _level(use.count, use.limit) if use.limit else "ok"
        text = f"conntrack holds {use.count} of {use.limit} connections{_largest_user(use)}"
        yield Finding(
            "conntrack", level, text, None if level == "ok" else f"raise nf_conntrack_max, or {_LIMITS}", name
        )
        if (crowd := use.largest_crowd) and (level := _level(crowd.connections, _SNAT_PORTS)) != "ok":
            text = (
                f"{crowd.address} uses {crowd.connections} of its {_SNAT_PORTS} ports for {crowd.destination}"
            )
            yield Finding("snat ports", level, text, f"give the busy VMs floating IPs, or {_LIMITS}", name)
        if fixed and 0 < most <= use.opened_by.get(fixed, 0):
            text = f"{fixed} has reached its limit of {most} connections"
            yield Finding(
                "limit", "error", text, "tell its owner, or raise [l3agent] max_connections_per_address", name
            )
