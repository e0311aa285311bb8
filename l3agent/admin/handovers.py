"""Draining and rebalancing: the service says which routers these are, and the dataplane hands them over."""

import logging
import threading
from collections.abc import Iterable

from neutron_lib import constants

from l3agent.admin import status
from l3agent.admin.status import AgentView
from l3agent.agent.tracker import Observer, Reconciled
from l3agent.errors import L3AgentError, one_line
from l3agent.features.ha.feature import (
    Drained,
    HandOver,
    Handover,
    Rehearse,
    Undrain,
    VrrpMember,
    WithLivePeer,
)
from l3agent.loop import Retries
from l3agent.model.components import NamespaceId
from l3agent.model.parsing import PortObject
from l3agent.model.values import Uuid
from l3agent.rpc.plugin_api import HaMemberInfo
from l3agent.state.diagnostics import Interface
from l3agent.state.handover import Fitness, Peer, Rejection
from l3agent.state.namespace import Namespace
from l3agent.state.network import Vrrp

LOG = logging.getLogger(__name__)

_GONE = Rejection("it is no longer an HA router here")
_SERVER_TIMEOUT = 10


class Handovers(Observer):
    """Drains and hands over HA routers. Only `load`, `_mark` and `reconciled` run on the loop."""

    def __init__(self, view: AgentView) -> None:
        self._view = view
        self._one_at_a_time = threading.Lock()
        self._retries = Retries(view.loop, "Reading what is drained", self.load)
        # A copy of the dataplane's marks, so that `status` never waits for it.
        self.drained: set[NamespaceId] = set()

    def load(self) -> None:
        self._retries.submit(
            lambda: Drained().put_to(self._view.dataplane), lambda names: self._mark(names, True)
        )

    def _mark(self, names: list[NamespaceId], drained: bool) -> None:
        (self.drained.update if drained else self.drained.difference_update)(names)
        if names and self._view.agent.heartbeat.registered:
            self._view.agent.heartbeat.beat()

    def reconciled(self, done: Reconciled) -> None:
        if not (isinstance(done.job, Namespace) and done.job.vrrp):
            self.drained.discard(done.job.name)

    def _groups(self, names: Iterable[NamespaceId]) -> dict[NamespaceId, Vrrp]:
        def read() -> dict[NamespaceId, Vrrp]:
            slots = filter(None, map(self._view.agent.tracker.routers.get, names))
            return {slot.name: slot.wanted.vrrp for slot in slots if slot.wanted and slot.wanted.vrrp}

        return self._view.loop.ask(read)

    def _carry_out(self, orders: list[Handover], done: str) -> dict[NamespaceId, Rejection]:
        with self._one_at_a_time:
            refusals = HandOver(orders).put_to(self._view.dataplane)
            drained = [order.name for order in orders if order.drain and order.name not in refusals]
            self._view.loop.ask(lambda: self._mark(drained, True))
        for name in (order.name for order in orders):
            LOG.info("%s is %s", name, f"not {done}: {refusals[name].reason}" if name in refusals else done)
        return refusals

    def drain_members(self, namespaces: list[NamespaceId]) -> dict[NamespaceId, Rejection]:
        groups = self._groups(namespaces)
        refusals = self._carry_out(
            [Handover(name, vrrp, drain=True) for name, vrrp in groups.items()], "drained"
        )
        return refusals | {name: _GONE for name in namespaces if name not in groups}

    def rehearse(self, namespaces: list[NamespaceId]) -> dict[NamespaceId, Fitness]:
        """For each of these members that is active: whether the one that a drain would choose is fit."""
        orders = [Handover(name, vrrp, drain=True) for name, vrrp in self._groups(namespaces).items()]
        return Rehearse(orders).put_to(self._view.dataplane)

    def hand_over(self, successors: dict[Uuid, Peer]) -> dict[str, Rejection]:
        """Move routers to their successors. Returns the rejections. Both are by router id."""
        groups = self._groups(
            [kind(id_) for id_ in successors for kind in (NamespaceId.qrouter, NamespaceId.snat)]
        )
        orders = [
            Handover(name, vrrp, False, successors[Uuid(name.owner_id)]) for name, vrrp in groups.items()
        ]
        refusals = {
            name.owner_id: refusal for name, refusal in self._carry_out(orders, "handed over").items()
        }
        here = {name.owner_id for name in groups}
        return refusals | {str(router_id): _GONE for router_id in successors if router_id not in here}

    def undrain(self, namespaces: list[NamespaceId]) -> dict[str, str]:
        """Returns why each one that is not in its group now is not."""
        failures: dict[str, str] = {}
        undrained = []
        with self._one_at_a_time:
            for name in namespaces:
                try:
                    if not Undrain(name).put_to(self._view.dataplane):
                        failures[name] = "it is no longer drained, and rejoins when its HA port is wired"
                except L3AgentError as error:
                    failures[name] = one_line(error)
                else:
                    undrained.append(name)
                    LOG.info("%s is no longer drained", name)
            self._view.loop.ask(lambda: self._mark(undrained, False))
        return failures

    def without_live_peer(self, namespaces: list[NamespaceId]) -> list[NamespaceId] | None:
        """The members that no peer could follow. None if the server does not name the peers."""
        groups = self._groups(namespaces)
        ids, owner = [name.owner_id for name in namespaces], constants.DEVICE_OWNER_ROUTER_HA_INTF
        try:
            ports = self._view.call(
                lambda api: api.pull_all(PortObject, device_id=ids, device_owner=[owner]), _SERVER_TIMEOUT
            )
        except L3AgentError:
            return None
        members = []
        for name, vrrp in groups.items():
            own = (port for port in ports if port.device_id == name.owner_id)
            addresses = {ip.ip_address for port in own for ip in port.fixed_ips or ()} - {vrrp.own_address}
            members.append(VrrpMember(Interface(name, vrrp.device), tuple(sorted(addresses))))
        return sorted(set(namespaces).difference(WithLivePeer(members).put_to(self._view.dataplane)))

    def members(self, host_is_drained: bool) -> list[HaMemberInfo]:
        def read() -> list[HaMemberInfo]:
            found = []
            for slot in self._view.agent.tracker.routers.values():
                router = slot.component.info.router if slot.component else None
                vrrp = slot.wanted.vrrp if slot.wanted else None
                if router and router.ha_interface and vrrp:
                    state = (
                        "failed" if slot.errors and not slot.primary else status.ha_state(slot, self.drained)
                    )
                    port = Peer(vrrp.own_address, router.ha_interface.mac_address)
                    fitness = status.fitness(self._view.agent, slot.name) if state == "standby" else Fitness()
                    found.append(HaMemberInfo(router.id, router.name, state, port, fitness, host_is_drained))
            return found

        return self._view.loop.ask(read)
