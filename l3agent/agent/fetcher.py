"""One batch's calls to the server, ending in an answer for each component that was asked about."""

import dataclasses
import threading
from typing import Any

from l3agent.agent.details import AgentGateways, Details
from l3agent.agent.fetch_queue import Key, Ticket
from l3agent.agent.tracker import Tracker
from l3agent.errors import L3AgentError, MalformedInput
from l3agent.model.router import Router, parse_router, parse_router_id
from l3agent.model.router_info import ComponentType, RouterInfo, Side
from l3agent.routers.distributed import external_network
from l3agent.routers.placement import kind_here
from l3agent.rpc.plugin_api import PluginApi, SyncReply


@dataclasses.dataclass
class Answer:
    """This host has the component, of this kind."""

    kind: ComponentType
    facts: RouterInfo
    # For third-party extensions alone.
    raw: Any


@dataclasses.dataclass
class Fetched:
    # None: a complete, successful reply says that this host does not have the component.
    answers: dict[Key, Answer | None] = dataclasses.field(default_factory=dict)
    # A key may have an answer too, if only a detail is missing.
    failures: dict[Key, list[L3AgentError]] = dataclasses.field(default_factory=dict)
    batch_failed: bool = False
    # Distributed routers that the server added unasked, because they share a network with these.
    related: set[str] = dataclasses.field(default_factory=set)
    # To be asked about again, once the rest of the full sync has been.
    postponed: set[Key] = dataclasses.field(default_factory=set)
    # The plugin was expected, and a stock worker answered.
    fell_back: bool = False


@dataclasses.dataclass
class _Parsed:
    routers: dict[str, tuple[Router | MalformedInput, Any]]
    vouched: bool
    # A router without a usable id might be any of those that seem to be absent.
    anonymous: MalformedInput | None


def _parse(reply: SyncReply) -> _Parsed:
    parsed = _Parsed({}, reply.vouched, None)
    for raw in reply.routers:
        try:
            router_id = parse_router_id(raw)
        except MalformedInput as error:
            parsed.anonymous = error
            continue
        try:
            parsed.routers[router_id] = parse_router(raw), raw
        except MalformedInput as error:
            parsed.routers[router_id] = error, raw
    return parsed


class Fetcher:
    def __init__(
        self, server: PluginApi, tracker: Tracker, lock: threading.Condition, base_timeout: float
    ) -> None:
        self._server, self._tracker, self._host = server, tracker, tracker.host
        self._lock, self._base_timeout = lock, base_timeout
        self._gateways = AgentGateways(server)

    def fetch(self, ticket: Ticket) -> Fetched:
        fetched = Fetched()
        details = Details(self._server, self._host, self._gateways, ticket.router_ids())
        timeout = self._base_timeout * 2 ** min(max(r.timeouts for r in ticket.requests.values()), 10)
        # One stock reply speaks for both sides.
        groups: list[list[Side]] = [[side] for side in Side] if self._server.has_plugin else [list(Side)]
        for sides in groups:
            keys = [key for key in ticket.requests if key.side in sides]
            if not keys:
                continue
            try:
                parsed = self._sync(
                    sides, list(dict.fromkeys(key.router_id for key in keys)), details, timeout
                )
                if not parsed.vouched and self._host.mode == "dvr_snat":
                    keys = self._confirm_absences(ticket, keys, parsed, timeout, fetched)
            except L3AgentError as error:
                fetched.failures |= {key: [error] for key in keys}
                fetched.batch_failed = True
                continue
            fetched.fell_back |= len(sides) == 1 and not parsed.vouched
            for key in keys:
                self._answer(key, ticket.requests[key].deep, parsed, details, fetched)
            if not all(ticket.requests[key].related for key in keys):
                fetched.related |= {
                    router.id
                    for router, _ in parsed.routers.values()
                    if isinstance(router, Router) and kind_here(router, Side.DISTRIBUTED, self._host)
                }.difference(key.router_id for key in keys)
        return fetched

    def _sync(self, sides: list[Side], ids: list[str], details: Details, timeout: float) -> _Parsed:
        if len(sides) > 1:
            return _parse(self._server.sync_classic(ids, timeout))
        parsed = _parse(self._server.sync(sides[0], ids, timeout))
        if parsed.vouched and sides == [Side.DISTRIBUTED] and self._create_gateways(parsed, details):
            # The plugin's own description of the port leaves out other segments' subnets.
            parsed = _parse(self._server.sync(sides[0], ids, timeout))
        return parsed

    def _confirm_absences(
        self, ticket: Ticket, keys: list[Key], parsed: _Parsed, timeout: float, fetched: Fetched
    ) -> list[Key]:
        """Returns the keys that can be answered now.

        A router may be here only because it shares a network with one that is scheduled here. A stock
        server says so only when it is asked about both together.
        """
        absent = [key for key in keys if key.side is Side.DISTRIBUTED and key.router_id not in parsed.routers]
        # In a full sync, that other router may be in a batch that has yet to come.
        early = {key for key in absent if ticket.requests[key].awaited and not ticket.requests[key].related}
        fetched.postponed |= early
        doubted = [key for key in absent if key not in early]
        with self._lock:
            anchors = self._tracker.anchors(doubted)
        if anchors:
            ids = [key.router_id for key in doubted]
            second = _parse(self._server.sync_classic([*ids, *anchors], timeout))
            parsed.routers |= {
                router_id: second.routers[router_id] for router_id in second.routers.keys() & ids
            }
            parsed.anonymous = parsed.anonymous or second.anonymous
        return [key for key in keys if key not in early]

    def _create_gateways(self, parsed: _Parsed, details: Details) -> bool:
        created = False
        for router, _ in parsed.routers.values():
            if isinstance(router, Router) and not router.agent_gateway:
                network = external_network(router, self._host)
                try:
                    created |= bool(network and details.agent_gateway(network))
                except L3AgentError:
                    # `details` remembers it, and names it for each router that needs the port.
                    continue
        return created

    def _answer(self, key: Key, deep: bool, parsed: _Parsed, details: Details, fetched: Fetched) -> None:
        router, raw = parsed.routers.get(key.router_id, (parsed.anonymous, None))
        if isinstance(router, MalformedInput):
            fetched.failures[key] = [router]
            return
        kind = kind_here(router, key.side, self._host, vouched=parsed.vouched) if router else None
        if router is None or kind is None:
            fetched.answers[key] = None
            return
        facts, troubles = details.gather(router, kind, self._tracker.facts(key), deep)
        fetched.answers[key] = Answer(kind, facts, raw)
        if troubles:
            fetched.failures[key] = troubles
