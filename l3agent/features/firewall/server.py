"""The RPC methods and casts of neutron-fwaas."""

from typing import Any

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.features.firewall import table
from l3agent.features.firewall.groups import Group, parse_group
from l3agent.model.parsing import MAX_NEIGHBOURS, parse_list
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.topics import Announcement, Topic
from l3agent.rpc.transport import Method

PENDING = (constants.PENDING_CREATE, constants.PENDING_UPDATE, constants.CREATED)


def _call(api: PluginApi, name: str, **arguments: object) -> Any:
    return api.call(Method(name, topic="q-firewall-plugin"), host=api.host, **arguments)


def group_of_port(api: PluginApi, port_id: str) -> Group | None:
    reply = _call(api, "get_firewall_group_for_port", port_id=port_id)
    return None if reply is None else parse_group(reply)


def all_groups(api: PluginApi) -> list[Group]:
    """Those of the whole cloud, without their rules. It is a costly call."""
    reply = parse_list(_call(api, "get_firewall_groups_for_project"), "firewall groups", MAX_NEIGHBOURS)
    return [parse_group(raw, with_rules=False) for raw in reply]


def set_status(api: PluginApi, group_id: str, status: str) -> None:
    _call(api, "set_firewall_group_status", fwg_id=group_id, status=status)


def confirm_deletion(api: PluginApi, group_id: str) -> None:
    """Only for a group in PENDING_DELETE: any other is put in ERROR, or deleted if it is in that."""
    _call(api, "firewall_group_deleted", fwg_id=group_id)


def _announce(group: Group) -> Announcement:
    return Announcement(table.NAME, group.id, (group.id, *group.ports), group)


def _changed(arguments: dict[str, Any]) -> Announcement:
    return _announce(parse_group(arguments.get("firewall_group")))


def _deleted(arguments: dict[str, Any]) -> Announcement:
    group = parse_group(arguments.get("firewall_group"), with_rules=False)
    return _announce(replace(group, ports=(), has_ports=False))


CASTS = Topic(
    "firewall_agent",
    "1.0",
    {"create_firewall_group": _changed, "update_firewall_group": _changed, "delete_firewall_group": _deleted},
)
