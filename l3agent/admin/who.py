"""This host's part of `who --cloud`: its NAT log, and the connections that its routers have now."""

import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

import msgspec

from l3agent.admin.inventory import Inventory
from l3agent.errors import L3AgentError
from l3agent.features.nat_log import lines
from l3agent.features.nat_log.feature import NatLogFeature
from l3agent.features.nat_log.files import Answer, Request
from l3agent.features.nat_log.search import STILL_OPEN
from l3agent.features.network_log import NetworkLogSettings
from l3agent.model.values import IP

# The other commands keep most of their threads, and the routers most of the processors.
_SEARCHES = threading.BoundedSemaphore(2)


def _live(inventory: Inventory, address: IP, port: int | None, gaps: list[str]) -> Iterator[str]:
    """A line for each tracked connection. A standby has only copies of the active member's."""
    for place in inventory.all_places():
        nat, name = place.wanted.nat, place.wanted.name
        public = (each.address for each in (nat.gateway, *nat.floating, *(nat.forwardings or ())) if each)
        if place.info and place.is_serving and address in public:
            found = lines.Translations(name, address, port).put_to(inventory.view.dataplane)
            whose = lines.place(inventory.view.settings.host.name, name)
            whose += lines.quoted(router_project_id=place.info.router.project_id)
            for event in found.events:
                yield lines.connection(msgspec.structs.replace(event, time=STILL_OPEN.timestamp()), whose)
            gaps += [f"{name} has more open connections than were read"] * found.is_cut_short


def search(inventory: Inventory, address: IP, port: int | None, at: float, slack: float, wait: int) -> Answer:
    if not _SEARCHES.acquire(blocking=False):
        raise L3AgentError("it is busy with other searches")
    try:
        return _search(inventory, address, port, at, slack, wait)
    finally:
        _SEARCHES.release()


def _search(
    inventory: Inventory, address: IP, port: int | None, at: float, slack: float, wait: int
) -> Answer:
    feature = next((each for each in inventory.view.agent.features if isinstance(each, NatLogFeature)), None)
    path = NetworkLogSettings(inventory.view.settings.conf).path
    gaps = []
    if not feature:
        gaps.append("it keeps no NAT log: add snat_log to [agent] extensions")
    elif not path:
        gaps.append("its NAT log goes to the journal or syslog: search that with `l3agent who --log`")
    live = list(_live(inventory, address, port, gaps))
    request = Request(str(address), port, at, slack, [path] if feature and path else [], live)
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "l3agent.features.nat_log.files", str(wait)],
            input=msgspec.json.encode(request),
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise L3AgentError(f"the search did not start: {error.strerror}") from None
    if child.returncode == -signal.SIGALRM:
        raise L3AgentError(f"its log takes more than {wait} s to search: give a longer --wait")
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise L3AgentError(f"the search ended with status {child.returncode}: {cause}")
    answer = msgspec.json.decode(child.stdout, type=Answer)
    answer.gaps += gaps
    return answer
