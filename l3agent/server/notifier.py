"""Notifications: typed ones to agents that speak the component protocol, and classic ones to the rest."""

import contextlib
import contextvars
import functools
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal

import sqlalchemy as sa
from neutron.api.rpc.agentnotifiers import l3_rpc_agent_api
from neutron.api.rpc.agentnotifiers import utils as notifier_utils
from neutron.common import utils
from neutron_lib.db import api as db_api
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory
from oslo_log import log

from l3agent.model import agent_modes, component_protocol
from l3agent.model.components import QUERIED_TYPES, ComponentType
from l3agent.server import agents, placement, port_binding
from l3agent.server import tables as t
from l3agent.server.agents import L3AgentRecord

LOG = log.getLogger(__name__)
_WAITING = "l3agent messages"
_classic_only = contextvars.ContextVar("classic_only", default=False)


def _send_waiting(session: Any) -> None:
    if not session.in_nested_transaction():
        waiting, session.info[_WAITING] = session.info[_WAITING], []
        for send in waiting:
            try:
                send()
            except Exception:
                # The change is made, and its request must not fail now.
                LOG.exception("An L3 agent was not notified")


def _drop_waiting(session: Any, transaction: Any) -> None:
    if transaction.parent is None:
        session.info[_WAITING].clear()


def after_commit(context: t.Context, send: Callable[[], object]) -> None:
    """`send` must not use the database. It is not called if the transaction is rolled back."""
    if not db_api.is_session_active(context.session):
        send()
        return
    session = context.session
    if _WAITING not in session.info:
        session.info[_WAITING] = []
        sa.event.listen(session, "after_commit", _send_waiting)
        sa.event.listen(session, "after_transaction_end", _drop_waiting)
    session.info[_WAITING].append(send)


class ClientAfterCommit:
    """An RPC client whose casts wait for the commit. An agent would fetch before that."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def prepare(self, **target: object) -> "ClientAfterCommit":
        return ClientAfterCommit(self._client.prepare(**target))

    def cast(self, context: t.Context, method: str, **arguments: object) -> None:
        after_commit(context, functools.partial(self._client.cast, context, method, **arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


@contextlib.contextmanager
def classic_agents_only() -> Iterator[None]:
    """Keep Neutron's per-host notifications from component agents, because the caller informs those."""
    token = _classic_only.set(True)
    try:
        yield
    finally:
        _classic_only.reset(token)


class AgentNotifier(l3_rpc_agent_api.L3AgentNotifyAPI):
    """Notifies of changes to routers, floating IPs and ports.

    A typed notification names a component and routers, as updated or removed. It is a hint either way:
    the agent fetches them, and the reply decides.
    """

    def __init__(self) -> None:
        super().__init__()
        self.client: ClientAfterCommit = ClientAfterCommit(self.client)

    @utils.disable_notifications
    def send(
        self,
        context: t.Context,
        component: ComponentType,
        agent: L3AgentRecord,
        router_ids: Collection[str],
        event: Literal["updated", "removed"] = "updated",
        confirmed: bool = False,
    ) -> None:
        if not router_ids or not agent.speaks_components:
            return
        client = self.client.prepare(
            server=agent.host,
            namespace=component_protocol.RPC_NAMESPACE,
            version=component_protocol.RPC_VERSION,
        )
        deliver = client.cast
        if confirmed:
            deliver = notifier_utils.retry(client.call, l3_rpc_agent_api.AGENT_NOTIFY_MAX_ATTEMPTS)
        deliver(context, f"{component}_routers_{event}", router_ids=sorted(router_ids))

    def announce(
        self, context: t.Context, component: ComponentType, agent: L3AgentRecord, router_ids: Collection[str]
    ) -> None:
        """Send each router as updated or as removed, by whether the host has that component now."""
        if router_ids and agent.speaks_components:
            hosted = placement.hosted(context, component, agent, router_ids)
            self.send(context, component, agent, hosted)
            self.send(context, component, agent, set(router_ids) - hosted, "removed")

    def gateway_ports_deleted(
        self, context: t.Context, agent: L3AgentRecord, networks: Collection[str]
    ) -> None:
        """A component may have been given a port that is now gone."""
        needs = port_binding.routers_needing_gateway_ports(context, agent)
        self.send(context, ComponentType.DISTRIBUTED, agent, [id_ for id_ in needs if needs[id_] in networks])

    def forwarding_deleted(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        """Notify again for a forwarding that goes with its port, as Neutron's own push is early."""
        if db_api.is_session_active(payload.context.session):
            context, router_id = payload.context.elevated(), payload.latest_state.router_id
            for agent in placement.bound_agents(context, [router_id]):
                self.send(context, ComponentType.CENTRALIZED, agent, [router_id])

    def send_related(self, context: t.Context, agent: L3AgentRecord, router_ids: Collection[str]) -> None:
        """Notify a host of the DVR routers that come or go with routers that were bound or unbound."""
        if agent.speaks_components and agent_modes.takes_distributed(agent.mode):
            self.announce(
                context, ComponentType.DISTRIBUTED, agent, placement.led_to_by_another(context, router_ids)
            )

    @utils.disable_notifications
    def _agent_notification(
        self,
        context: t.Context,
        method: str,
        router_ids: Collection[str],
        operation: str | None,
        shuffle_agents: bool,
    ) -> None:
        plugin = directory.get_plugin(plugin_types.L3)
        for router_id in router_ids:
            stock_audience = agents.on_hosts(context, plugin.get_hosts_to_notify(context, router_id))
            audience = [
                *((None, agent) for agent in stock_audience if not agent.speaks_components),
                *(
                    (ComponentType.CENTRALIZED, agent)
                    for agent in placement.bound_agents(context, [router_id])
                ),
                *(
                    (ComponentType.DISTRIBUTED, each)
                    for each in placement.distributed_agents(context, router_id)
                ),
            ]
            if shuffle_agents:
                # The first member of a new HA router to hear of it tends to become the active one.
                random.shuffle(audience)
            for component, agent in audience:
                if component is None:
                    client = self.client.prepare(server=agent.host, version="1.1")
                    client.cast(context, method, routers=[router_id])
                elif agent.reachable:
                    self.send(context, component, agent, [router_id])

    def routers_updated_on_host(self, context: t.Context, router_ids: Collection[str], host: str) -> None:
        agent = agents.component_agent(context, host)
        if not agent:
            super().routers_updated_on_host(context, router_ids, host)
        elif not _classic_only.get():
            for component in QUERIED_TYPES:
                self.send(context, component, agent, placement.hosted(context, component, agent, router_ids))

    def router_removed_from_agent(self, context: t.Context, router_id: str, host: str) -> None:
        """Outside scheduling, only distributed components are ever taken from a host."""
        agent = agents.component_agent(context, host)
        if not agent:
            super().router_removed_from_agent(context, router_id, host)
        elif not _classic_only.get():
            self.announce(context, ComponentType.DISTRIBUTED, agent, [router_id])


class SchedulingNotifier(AgentNotifier):
    """Notifies for the scheduler, whose every message is about the centralized component."""

    def _binding_changed(
        self, context: t.Context, router_ids: Collection[str], host: str, added: bool = False
    ) -> bool:
        agent = agents.component_agent(context, host)
        if agent:
            # The related routers go first: traffic must find them when the gateway comes up.
            self.send_related(context, agent, router_ids)
            if added:
                # A call, as in stock: rescheduling undoes a binding that the agent does not confirm.
                self.send(context, ComponentType.CENTRALIZED, agent, router_ids, confirmed=True)
            else:
                self.announce(context, ComponentType.CENTRALIZED, agent, router_ids)
        return agent is not None

    def router_added_to_agent(self, context: t.Context, router_ids: Collection[str], host: str) -> None:
        if not self._binding_changed(context, router_ids, host, added=True):
            super().router_added_to_agent(context, router_ids, host)

    def router_removed_from_agent(self, context: t.Context, router_id: str, host: str) -> None:
        if not self._binding_changed(context, [router_id], host):
            super().router_removed_from_agent(context, router_id, host)

    def routers_updated_on_host(self, context: t.Context, router_ids: Collection[str], host: str) -> None:
        if not self._binding_changed(context, router_ids, host):
            super().routers_updated_on_host(context, router_ids, host)
