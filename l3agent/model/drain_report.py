"""How an agent's heartbeat tells of a drain. The agent writes it, and the commands read it."""

from collections.abc import Mapping

# Neutron schedules only this router to an agent that names one. Unlike disabling the agent, that leaves its
# other routers and their services alone.
_ONLY_ROUTER, _NONE = "router_id", "none: the host is drained"
_HOST, _EXCEPTIONS = "drained", "drain_exceptions"
# The server has 4,095 characters for all configurations.
_ID_START, _MOST_EXCEPTIONS = 8, 250


def write(host_is_drained: bool, admitted: str | None, members: Mapping[str, bool]) -> dict[str, object]:
    """A drained host still takes the router `admitted`. `members` says, by router, which are drained."""
    report: dict[str, object] = {_HOST: True, _ONLY_ROUTER: admitted or _NONE} if host_is_drained else {}
    if unlike_the_host := sorted(id_[:_ID_START] for id_, each in members.items() if each != host_is_drained):
        report[_EXCEPTIONS] = " ".join(unlike_the_host[:_MOST_EXCEPTIONS])
    return report


def host_is_drained(configurations: Mapping[str, object]) -> bool:
    return bool(configurations.get(_HOST))


def admits(configurations: Mapping[str, object], router_id: str) -> bool:
    return configurations.get(_ONLY_ROUTER) in (None, "", router_id)


def member_is_drained(configurations: Mapping[str, object], router_id: str) -> bool:
    is_exception = router_id[:_ID_START] in str(configurations.get(_EXCEPTIONS, "")).split()
    return host_is_drained(configurations) != is_exception
