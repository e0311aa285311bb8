"""Draining: the server says who a router's other members are, and the dataplane hands it to them."""

import threading

from l3agent.admin.status import locked
from l3agent.agent.core import Agent
from l3agent.agent.events import Observer, Work
from l3agent.agent.pacing import Priority
from l3agent.errors import L3AgentError, one_line
from l3agent.model.values import IP, Text, Value
from l3agent.state.dataplane import Outcome
from l3agent.state.diagnostics import Interface, VrrpMember
from l3agent.state.names import owner_id
from l3agent.state.namespace import Namespace


class _Allocation(Value, frozen=True):
    ip_address: IP


class _HaPort(Value, frozen=True):
    device_id: Text
    fixed_ips: tuple[_Allocation, ...] | None = None


class Drain(Observer):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._one_at_a_time = threading.Lock()
        # A copy of the dataplane's marks, so that `status` never waits for it.
        self.drained: set[str] = set()

    def load(self) -> None:
        with self._one_at_a_time:
            self.drained = set(self._agent.dataplane.drained())

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        if not (isinstance(work.job, Namespace) and work.job.vrrp):
            self.drained.discard(work.job.name)

    def _members(self, names: list[str]) -> list[VrrpMember]:
        agent = self._agent
        with locked(agent):
            slots = filter(None, map(agent.tracker.routers.get, names))
            groups = {slot.name: slot.wanted.vrrp for slot in slots if slot.wanted and slot.wanted.vrrp}
        if not groups:
            return []
        try:
            ports = agent.server.pull_all(
                "Port",
                _HaPort,
                device_id=[owner_id(name) for name in groups],
                device_owner=["network:router_ha_interface"],
            )
        except L3AgentError as error:
            raise L3AgentError(f"cannot learn the routers' other members: {one_line(error)}") from None
        members = []
        for name, vrrp in groups.items():
            own = (port for port in ports if port.device_id == owner_id(name))
            addresses = {ip.ip_address for port in own for ip in port.fixed_ips or ()} - {vrrp.own_address}
            members.append(VrrpMember(Interface(name, vrrp.device), vrrp.vr_id, tuple(sorted(addresses))))
        return members

    def drain(self, namespaces: list[str]) -> dict[str, str]:
        """Returns why each one that had to stay did."""
        with self._one_at_a_time:
            wanted = [name for name in namespaces if name not in self.drained]
            members = self._members(wanted)
            names = {member.place.namespace for member in members}
            staying = self._agent.dataplane.drain(members)
            self.drained |= names - staying.keys()
        return staying | {name: "it is no longer an HA router here" for name in wanted if name not in names}

    def undrain(self, namespaces: list[str]) -> dict[str, str]:
        """Returns why each one that could not rejoin its group did not."""
        agent, failures = self._agent, {}
        with self._one_at_a_time:
            for name in namespaces:
                try:
                    agent.dataplane.undrain(name)
                except L3AgentError as error:
                    failures[name] = one_line(error)
                else:
                    self.drained.discard(name)
        with locked(agent):
            for slot in filter(None, map(agent.tracker.routers.get, namespaces)):
                slot.wake(Priority.SYNC)
            agent.changed.notify_all()
        return failures
