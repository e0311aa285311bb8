"""The calls that say which protocol the server speaks, and which routers to ask it about."""

import logging

from l3agent.errors import MalformedInput
from l3agent.model.components import ComponentKey, both_components
from l3agent.model.router import parse_router_id
from l3agent.rpc.plugin_api import PluginApi

LOG = logging.getLogger(__name__)


def list_components(api: PluginApi, *, has_plugin: bool, schedule: bool) -> list[ComponentKey] | None:
    """None if the server is stock, and nothing may be scheduled."""
    if has_plugin and (ids := api.component_ids(schedule=schedule)):
        return [ComponentKey(router_id, queried) for queried in ids for router_id in ids[queried]]
    return both_components(api.schedule_and_list()) if schedule else None


def list_by_describing(api: PluginApi, timeout: float) -> list[ComponentKey]:
    """A stock server can list routers without scheduling only by describing them all in one reply."""
    ids = []
    for raw in api.sync_classic(None, timeout).routers:
        try:
            ids.append(parse_router_id(raw))
        except MalformedInput as error:
            LOG.error("Ignored a router of the server's list: %s", error)
    return both_components(ids)
