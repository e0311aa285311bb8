"""Moves routers that are not HA: tests the target, reschedules, proves the result, or moves them back."""

import collections
import contextlib
import dataclasses
import itertools
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from neutron_lib import constants

from l3agent.cli import output
from l3agent.cli.drain_results import Moved
from l3agent.cli.schedule import SCHEDULED_PORTS, Resource, Schedule, mode
from l3agent.errors import L3AgentError, one_line
from l3agent.model import agent_modes, drain_report
from l3agent.model.parsing import parse
from l3agent.rpc.plugin_api import Reached
from l3agent.state.handover import Fitness

_POLL = 0.5
# Once its ports are up, the time that other hosts get to learn where a router is.
_SETTLING = 10
_GUESTS_ON_A_HOST, _MOST_GUESTS = 2, 16
_HOSTS_NAMED, _ADMISSIONS = 3, 3


@dataclasses.dataclass
class _Journey:
    router: Resource
    source: Resource
    # Some addresses behind the router, each with its host.
    guests: dict[str, str]
    # What worked before the move, and so must work after it.
    ports: set[str]
    reached: Reached | None = None
    # The host where it is to work now, and since when its ports are up there.
    host: str = ""
    wired_at: float | None = None
    # Why it does not work there.
    fault: str | None = None
    # What is not known to work there, though nothing is worse than before.
    doubt: str | None = None


def _external(router: Resource) -> str | None:
    network: str | None = (router.external_gateway_info or {}).get("network_id")
    return network


def _silence(journey: _Journey, now: Reached) -> Iterator[str]:
    """Who answered the router before its move, and does not now."""
    if not (before := journey.reached):
        return
    for gateway in sorted(set(before.gateways) - set(now.gateways)):
        yield f"the gateway {gateway} does not answer"
    # The switch may answer ARP in a guest's place, so pings count apart. One guest may have just left.
    for earlier, later in ((before.guests, now.guests), (before.pinged_guests, now.pinged_guests)):
        for host in sorted({journey.guests[ip] for ip in earlier} - {journey.guests[ip] for ip in later}):
            yield f"no guest on {host} answers"


class Mover:
    """Moves routers through the scheduler API. `agent_on` gives the way to ask a host's l3agent."""

    def __init__(self, network: Any, agent_on: Callable[[str], Any], wait: float) -> None:
        self._network, self._agent_on, self._wait = network, agent_on, wait
        self.schedule = Schedule(network)
        # A lost terminal or a `kill` then moves the routers back, as Ctrl-C does.
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
        self._by_host = {agent.host: agent for agent in self.schedule.agents.values()}
        # By host, and then by external network. None for a host whose agent does not say.
        self._uplinks: dict[str, dict[str, Fitness] | None] = {}
        # Each host and external network to which a move has worked.
        self._proven: set[tuple[str, str | None]] = set()

    def agent(self, host: str) -> Resource:
        if host not in self._by_host:
            raise L3AgentError(f"this cloud has no L3 agent on {host}", "check the name and --os-cloud")
        return self._by_host[host]

    def _uplinks_of(self, host: str) -> dict[str, Fitness] | None:
        if host not in self._uplinks:
            self._uplinks[host] = None
            with contextlib.suppress(L3AgentError):
                self._uplinks[host] = parse(self._agent_on(host).ask("uplinks"), dict[str, Fitness], host)
        return self._uplinks[host]

    def _uplink(self, router: Resource, host: str) -> Fitness:
        """What a host's other routers know of the way to this one's external network."""
        if (uplinks := self._uplinks_of(host)) is None:
            return Fitness("unknown", "no l3agent of this version answers there")
        if not (network := _external(router)):
            return Fitness("fit")
        untested = Fitness("unknown", "no router there has tested the external network")
        found = uplinks.get(network, untested)
        return untested if found.state == "unknown" else found

    def _objections(self, router: Resource, source: Resource, target: Resource) -> Iterator[str]:
        """Why the router would not work on the target as it does now."""
        yield from self.schedule.objections(router, target)
        here, there = source.configuration, target.configuration
        for name in sorted(set(here.get("extensions", ())) if "extensions" in there else ()):
            if name not in there["extensions"]:
                yield f"it lacks the extension {name}"
        network = _external(router)
        if network in here.get("announced_networks", ()) and network not in there.get(
            "announced_networks", ()
        ):
            yield "it does not announce the external network"
        uplink = self._uplink(router, target.host)
        # A gateway that answers nobody is no fault of the target's.
        if uplink.state == "unfit" and self._uplink(router, source.host).state != "unfit":
            yield f"its routers on the same external network find that {uplink.reason}"

    def move(self, host: str, targets: Mapping[str, str | None], dry_run: bool) -> dict[str, Moved]:
        """Move routers off a host, each to its target or else the least loaded. Both are by router id.

        Those that follow a failed move are not tried, and are left out of the answer.
        """
        source, results, under_way = self.agent(host), {}, list[_Journey]()
        try:
            for router_id, to in targets.items():
                results[router_id] = foreseen = self.foresee(router_id, host, to)
                if not foreseen.to:
                    continue
                router, target = self.schedule.routers[router_id], self.agent(foreseen.to)
                if dry_run:
                    self.schedule.forget(router, source)
                    self.schedule.record(router, target)
                    continue
                under_way.append(journey := self._survey(router, source))
                if refusal := self.schedule.unbind(router, source):
                    results[under_way.pop().router.id] = Moved("stays", refusal)
                    continue
                self._bind(journey, target)
                # The first router goes to a host alone, so that a bad host harms only one.
                if journey.fault or (target.host, _external(router)) not in self._proven:
                    results |= self._finish(under_way)
                    if any(each.stops_the_rest for each in results.values()):
                        break
            return results | self._finish(under_way)
        except BaseException:
            # Ctrl-C or a failing API must leave no router unscheduled, or on a host that is not proven.
            for line in [self._rescue(journey) for journey in under_way]:
                output.say(line)
            raise

    def _rescue(self, journey: _Journey) -> str:
        try:
            self._send_back(journey)
        except Exception as error:
            journey.fault = one_line(error)
        outcome = f"cannot be moved back: {journey.fault}" if journey.fault else "is scheduled back"
        return f"router {journey.router.id} of {journey.source.host} was moving, and {outcome}"

    def foresee(self, router_id: str, host: str, to: str | None) -> Moved:
        """Make the tests that a move begins with. The answer has a `to` unless the router would stay."""
        source = self.agent(host)
        if source.id not in self.schedule.bound[router_id]:
            return Moved("stays", "the server has not scheduled it to this host")
        router, refusals = self.schedule.routers[router_id], []
        for target in [self.agent(to)] if to else self.schedule.by_load():
            if not to and (target.id == source.id or not agent_modes.takes_scheduled(mode(target))):
                continue
            if objection := next(self._objections(router, source, target), None):
                refusals.append(f"{target.host} cannot take it: {objection}")
            elif (uplink := self._uplink(router, target.host)).state == "fit":
                return Moved("would move", None, target.host)
            else:
                return Moved("would try", f"{target.host} is untested: {uplink.reason}", target.host)
        if more := refusals[_HOSTS_NAMED:]:
            refusals[_HOSTS_NAMED:] = [f"nor can {len(more)} more"]
        return Moved("stays", "; ".join(refusals) or "there is no other network host")

    def _own_ports(self, router: Resource) -> list[Resource]:
        ports = self._network.ports(device_id=router.id, device_owner=SCHEDULED_PORTS)
        return [port for port in ports if port.is_admin_state_up]

    def _guests(self, router: Resource) -> dict[str, str]:
        """A few addresses on the router's subnets, from as many hosts and networks as may be."""
        inner = [
            nic
            for nic in self.schedule.ports[router.id]
            if nic.device_owner != constants.DEVICE_OWNER_ROUTER_GW
        ]
        subnets = {fixed.subnet_id for nic in inner for fixed in nic.fixed_ips}
        groups = collections.defaultdict(list)
        for network_id in sorted({nic.network_id for nic in inner}):
            for port in self._network.ports(network_id=network_id, status="ACTIVE"):
                own = [fixed["ip_address"] for fixed in port.fixed_ips if fixed["subnet_id"] in subnets]
                if (
                    own
                    and port.binding_host_id
                    and not port.device_owner.startswith(("network:router", "network:ha_"))
                ):
                    groups[network_id, port.binding_host_id].append(
                        (min(own, key=lambda ip: ":" in ip), port.binding_host_id)
                    )
        rounds = itertools.islice(itertools.zip_longest(*groups.values()), _GUESTS_ON_A_HOST)
        return dict(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), _MOST_GUESTS))

    def _survey(self, router: Resource, source: Resource) -> _Journey:
        ports = self._own_ports(router)
        up = {port.id for port in ports if port.status == "ACTIVE"}
        journey = _Journey(router, source, self._guests(router), up or {port.id for port in ports})
        journey.reached = self._reached(source.host, [journey]).get(router.id)
        return journey

    def _reached(self, host: str, journeys: list[_Journey]) -> dict[str, Reached]:
        guests = {each.router.id: list(each.guests) for each in journeys}
        with contextlib.suppress(L3AgentError):
            if guests and self._uplinks_of(host) is not None:
                return parse(self._agent_on(host).ask("reached", guests=guests), dict[str, Reached], host)
        return {}

    def _hosting(self, router: Resource) -> list[Resource]:
        """Read anew where the router is. An agent's sync has the server schedule any that is nowhere."""
        for agent in self.schedule.agents_of(router):
            self.schedule.forget(router, agent)
        found = list(self._network.routers_hosting_l3_agents(router))
        for agent in found:
            self.schedule.record(router, self.schedule.agents.setdefault(agent.id, agent))
        return found

    def _bind(self, journey: _Journey, agent: Resource) -> None:
        """Schedule the router to this agent and no other."""
        journey.host, journey.wired_at, refusal = agent.host, None, ""
        for other in self._hosting(journey.router):
            if other.id != agent.id:
                self.schedule.unbind(journey.router, other)
        if agent.id not in self.schedule.bound[journey.router.id]:
            refusal = self.schedule.bind_first(journey.router, [agent])[1]
        # The server accepts a request that has lost a race, and ignores it.
        is_there = [each.id for each in self._hosting(journey.router)] == [agent.id]
        journey.fault = None if is_there else f"the server did not schedule it there{refusal}"

    def _send_back(self, journey: _Journey) -> None:
        """A drained host is opened meanwhile, to this router alone."""
        source, agent = journey.source, self._agent_on(journey.source.host)

        def is_open() -> bool:
            return drain_report.admits(self._network.get_agent(source.id).configuration, journey.router.id)

        if is_open():
            return self._bind(journey, source)
        try:
            for _ in range(_ADMISSIONS):
                with contextlib.suppress(L3AgentError):
                    agent.ask("set_host_drained", drained=True, admitted=journey.router.id)
                if is_open():
                    return self._bind(journey, source)
            journey.host, journey.fault = source.host, "its agent did not open the drained host to it"
        finally:
            with contextlib.suppress(L3AgentError):
                agent.ask("set_host_drained", drained=True, admitted=None)

    def _look(self, journey: _Journey, reached: Reached | None) -> bool:
        """Note why the router does not work, if so. Returns whether there is no more to wait for."""
        ports = [port for port in self._own_ports(journey.router) if port.id in journey.ports]
        for port in ports:
            if (port.binding_host_id, port.binding_vif_type) == (journey.host, "binding_failed"):
                journey.fault = f"its port {port.id} cannot be bound"
                # On the way back, the first look may find what the old host's last fetch has left.
                return bool(journey.host != journey.source.host)
        if any((port.binding_host_id, port.status) != (journey.host, "ACTIVE") for port in ports):
            journey.fault, journey.wired_at = f"its ports are not up after {self._wait:g} s", None
            return False
        journey.wired_at = journey.wired_at or time.monotonic()
        journey.fault, journey.doubt = None, "no agent could test it"
        if reached:
            journey.fault = next(_silence(journey, reached), None)
            if journey.reached:
                is_cut_off = _external(journey.router) and not reached.gateways
                journey.doubt = "no gateway has answered it on either host" if is_cut_off else None
        elif self._uplinks_of(journey.host) is not None:
            journey.fault = "its agent has not built it"
        is_hopeless = journey.host != journey.source.host and time.monotonic() > journey.wired_at + _SETTLING
        return not journey.fault or is_hopeless

    def _await(self, journeys: list[_Journey]) -> None:
        waiting, deadline = [each for each in journeys if not each.fault], time.monotonic() + self._wait
        while waiting:
            is_last, reached = time.monotonic() > deadline, dict[str, Reached]()
            time.sleep(_POLL)
            for host in {each.host for each in waiting}:
                reached |= self._reached(host, [each for each in waiting if each.host == host])
            waiting = [e for e in waiting if not self._look(e, reached.get(e.router.id)) and not is_last]

    def _finish(self, journeys: list[_Journey]) -> dict[str, Moved]:
        """Wait until each router works, and move back those that do not. It empties the list."""
        self._await(journeys)
        results = {}
        for journey in [each for each in journeys if not each.fault]:
            self._proven.add((journey.host, _external(journey.router)))
            doubt = journey.doubt and f"its ports are up on {journey.host}, but {journey.doubt}"
            results[journey.router.id] = Moved("moved", doubt, journey.host)
            journeys.remove(journey)
        failures = [f"it did not work on {each.host}: {each.fault}" for each in journeys]
        for journey in journeys:
            self._send_back(journey)
        self._await(journeys)
        for journey, failure in zip(journeys, failures, strict=True):
            if journey.fault:
                results[journey.router.id] = Moved(
                    "failed", f"{failure}; nor back on {journey.host}: {journey.fault}"
                )
            else:
                results[journey.router.id] = Moved("undone", f"{failure}; it works again on {journey.host}")
        journeys.clear()
        return results
