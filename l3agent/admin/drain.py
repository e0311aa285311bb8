"""Draining: the server says who a router's other members are, and the dataplane hands it to them."""

import threading

from neutron_lib import constants

from l3agent.admin.view import AgentView
from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.core.pacing import Priority, Retries
from l3agent.errors import L3AgentError, one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.objects import PortObject
from l3agent.state.daemons import Vrrp
from l3agent.state.diagnostics import Interface, VrrpMember
from l3agent.state.namespace import Namespace


class Drain(Observer):
    """`drain` and `undrain` run on a command's thread, and the rest on the loop."""

    def __init__(self, view: AgentView) -> None:
        self._view = view
        self._one_at_a_time = threading.Lock()
        self._retries = Retries(view.loop, "Reading what is drained", self.load)
        # A copy of the dataplane's marks, so that `status` never waits for it.
        self.drained: set[NamespaceId] = set()

    def load(self) -> None:
        self._view.loop.submit(self._view.dataplane.drained, self.drained.update, self._retries.failed)

    def reconciled(self, done: Reconciled) -> None:
        if not (isinstance(done.job, Namespace) and done.job.vrrp):
            self.drained.discard(done.job.name)

    def _groups(self, names: list[NamespaceId]) -> dict[NamespaceId, Vrrp | None]:
        """Of those that are not drained yet."""
        slots = {
            name: self._view.agent.tracker.routers.get(name) for name in names if name not in self.drained
        }
        return {name: slot.wanted.vrrp if slot and slot.wanted else None for name, slot in slots.items()}

    def _members(self, groups: dict[NamespaceId, Vrrp]) -> list[VrrpMember]:
        if not groups:
            return []
        try:
            ports = self._view.agent.api.pull_all(
                PortObject,
                device_id=[name.owner_id for name in groups],
                device_owner=[constants.DEVICE_OWNER_ROUTER_HA_INTF],
            )
        except L3AgentError as error:
            raise L3AgentError(f"cannot learn the routers' other members: {one_line(error)}") from None
        members = []
        for name, vrrp in groups.items():
            own = (port for port in ports if port.device_id == name.owner_id)
            addresses = {ip.ip_address for port in own for ip in port.fixed_ips or ()} - {vrrp.own_address}
            members.append(VrrpMember(Interface(name, vrrp.device), vrrp.vr_id, tuple(sorted(addresses))))
        return members

    def drain(self, namespaces: list[NamespaceId]) -> dict[str, str]:
        """Returns why each one that had to stay did."""
        with self._one_at_a_time:
            asked = self._view.loop.ask(lambda: self._groups(namespaces))
            groups = {name: vrrp for name, vrrp in asked.items() if vrrp}
            staying = self._view.dataplane.drain(self._members(groups))
            self._view.loop.ask(lambda: self.drained.update(groups.keys() - staying.keys()))
        return staying | {
            str(name): "it is no longer an HA router here" for name in asked if name not in groups
        }

    def undrain(self, namespaces: list[NamespaceId]) -> dict[str, str]:
        """Returns why each one that could not rejoin its group did not."""
        failures = {}
        with self._one_at_a_time:
            for name in namespaces:
                try:
                    self._view.dataplane.undrain(name)
                except L3AgentError as error:
                    failures[str(name)] = one_line(error)
            self._view.loop.ask(lambda: self._rejoined([name for name in namespaces if name not in failures]))
        return failures

    def _rejoined(self, names: list[NamespaceId]) -> None:
        self.drained.difference_update(names)
        for slot in filter(None, map(self._view.agent.tracker.routers.get, names)):
            self._view.agent.due.wake(slot, Priority.SYNC)
