"""Takes HA members out of their groups, but never a group's last."""

import contextlib
from collections.abc import Callable, Sequence

from l3agent.dataplane import vrrp_peers
from l3agent.errors import one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.diagnostics import VrrpMember

_ANSWER_SECONDS = 2.0
# A peer takes over within a second of a resignation.
_TAKEOVER_SECONDS = 2.0


def drain(
    members: Sequence[VrrpMember], set_drained: Callable[[NamespaceId, bool], None], advert_interval: float
) -> dict[str, str]:
    """Returns why each namespace that is still in its group had to stay."""
    staying: dict[str, str] = {member.place.namespace: "no live peer" for member in members}
    left = []
    for member in vrrp_peers.with_live_peer(members, _ANSWER_SECONDS):
        name = member.place.namespace
        try:
            set_drained(name, True)
        except Exception as error:
            staying[name] = one_line(error)
            with contextlib.suppress(Exception):
                set_drained(name, False)
        else:
            left.append(member)
    # The peer may be in a fault state, or be drained at this very moment.
    relieved = vrrp_peers.with_active_peer(left, advert_interval + _TAKEOVER_SECONDS)
    for member in left:
        name = member.place.namespace
        if member in relieved:
            del staying[name]
            continue
        staying[name] = "no peer took over, so it has rejoined its group"
        try:
            set_drained(name, False)
        except Exception as error:
            staying[name] = f"no peer took over, and it could not rejoin its group: {one_line(error)}"
    return staying
