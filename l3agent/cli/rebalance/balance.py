"""Where each HA router should be active. Pure."""

import collections
from collections.abc import Collection, Mapping

# A router, and the host that it is to go to.
_Step = tuple[str, str]


def even_out(active: Mapping[str, str], members: Mapping[str, Collection[str]]) -> dict[str, str]:
    """By router: its new host, for those that move. Afterwards no moves could lighten a fuller host.

    `members` has each router's hosts that could be active, its present one among them.
    """
    routers: dict[str, dict[str, None]] = {host: {} for hosts in members.values() for host in hosts}
    for router in sorted(active):
        routers[active[router]][router] = None
    place, stuck = dict(active), set[str]()
    while sources := routers.keys() - stuck:
        fullest = max(sorted(sources), key=lambda host: len(routers[host]))
        if not (chain := _relief(fullest, routers, members)):
            stuck.add(fullest)
        for router, host in chain:
            del routers[place[router]][router]
            routers[host][router], place[router] = None, host
    return {router: host for router, host in sorted(place.items()) if host != active[router]}


def _relief(
    source: str, routers: Mapping[str, Collection[str]], members: Mapping[str, Collection[str]]
) -> list[_Step]:
    """The shortest chain of moves to the emptiest host in reach, if that has at least two routers fewer."""
    chains: dict[str, list[_Step]] = {source: []}
    waiting = collections.deque([source])
    while waiting and len(chains) < len(routers):
        host = waiting.popleft()
        for router in routers[host]:
            for other in sorted(set(members[router]) - chains.keys()):
                chains[other] = [*chains[host], (router, other)]
                waiting.append(other)
            if len(chains) == len(routers):
                break
    emptiest = min(chains, key=lambda host: len(routers[host]))
    return chains[emptiest] if len(routers[emptiest]) + 2 <= len(routers[source]) else []
