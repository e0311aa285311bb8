"""What the server knows of L3 agents."""

import json
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa
from neutron.agent.common import utils as agent_utils
from neutron.db import agentschedulers_db
from neutron_lib import constants
from neutron_lib.exceptions import agent as agent_exceptions

from l3agent.model import agent_modes, component_protocol
from l3agent.server import tables as t


@dataclass(frozen=True)
class L3AgentRecord:
    id: str
    host: str
    mode: str
    enabled: bool
    alive: bool
    speaks_components: bool

    @classmethod
    def from_row(cls, row: t.Row) -> "L3AgentRecord":
        configurations = json_object(row.configurations)
        return cls(
            id=row.id,
            host=row.host,
            mode=agent_modes.reported_in(configurations),
            enabled=agentschedulers_db.services_available(row.admin_state_up),
            alive=not agent_utils.is_agent_down(row.heartbeat_timestamp),
            speaks_components=component_protocol.speaks_components(configurations),
        )

    @property
    def reachable(self) -> bool:
        """A dead or disabled agent is sent no router-wide updates: it syncs fully when it is back."""
        return self.enabled and self.alive


def json_object(text: str | None) -> t.Reply:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def on_hosts(context: t.Context, hosts: Collection[str]) -> list[L3AgentRecord]:
    if not hosts:
        return []
    query = sa.select(t.agents).where(
        t.agents.c.agent_type == constants.AGENT_TYPE_L3, t.agents.c.host.in_(hosts)
    )
    return [L3AgentRecord.from_row(row) for row in t.rows(context, query)]


def on_host(context: t.Context, host: str) -> L3AgentRecord:
    for agent in on_hosts(context, [host]):
        return agent
    raise agent_exceptions.AgentNotFoundByTypeHost(agent_type=constants.AGENT_TYPE_L3, host=host)


def component_agent(context: t.Context, host: str | None) -> L3AgentRecord | None:
    """The host's agent, if it speaks the component protocol."""
    found = on_hosts(context, [host] if host else [])
    return next((agent for agent in found if agent.speaks_components), None)
