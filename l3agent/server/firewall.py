"""Tells agents of every change to a firewall group. neutron-fwaas casts only some, before the commit."""

from typing import Any

import oslo_messaging
from neutron_lib import rpc
from neutron_lib.callbacks import events, registry

from l3agent.features.firewall.server import FIREWALL_TOPIC
from l3agent.server.after_commit import ClientAfterCommit


def subscribe() -> None:
    for event in (events.AFTER_CREATE, events.AFTER_UPDATE):
        registry.subscribe(_group_changed, "firewall_group", event)


def _group_changed(resource: str, event: str, trigger: object, payload: Any) -> None:
    """A change to a rule or a policy updates each group that has it, and so comes here too."""
    if ports := sorted({port for state in payload.states for port in state["ports"]}):
        client = ClientAfterCommit(rpc.get_client(oslo_messaging.Target(topic=FIREWALL_TOPIC, version="1.0")))
        ids = [payload.latest_state["id"], *ports]
        client.prepare(fanout=True).cast(payload.context, "firewall_group_changed", ids=ids)
