"""The RPC methods and casts of neutron-fwaas."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.errors import ServerError
from l3agent.features.firewall.groups import NAME, Group, parse_group
from l3agent.model.parsing import MAX_NEIGHBOURS, parse, parse_list
from l3agent.model.values import Text
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.saved import SavedReplies, SnapshotPart
from l3agent.rpc.transport import Cast, Method, Topic

# The plugin fans out on this topic when a firewall group has changed.
FIREWALL_TOPIC = "l3agent_firewall"
_OF_PORT, _OF_CLOUD, _LISTED = (
    "get_firewall_group_for_port",
    "get_firewall_groups_for_project",
    "_groups_by_port",
)
PENDING = (constants.PENDING_CREATE, constants.PENDING_UPDATE, constants.CREATED)


def _call(api: PluginApi, name: str, **arguments: object) -> Any:
    return api.call(Method(name, topic="q-firewall-plugin"), host=api.host, **arguments)


def group_of_port(calls: BatchCalls, port_id: str) -> Group | None:
    try:
        reply = _call(calls.api, _OF_PORT, port_id=port_id)
    except ServerError:
        # Up to neutron-fwaas 24 that call fails for a group that lacks a policy.
        return calls.once("firewall groups", lambda: groups_by_port(all_groups(calls.api))).get(port_id)
    return None if reply is None else parse_group(reply)


def groups_by_port(groups: Iterable[Group]) -> dict[str, Group]:
    return {port: group for group in groups for port in group.ports}


def all_groups(api: PluginApi) -> list[Group]:
    """The groups of the whole cloud. The call takes the server some milliseconds for each."""
    reply = parse_list(_call(api, _OF_CLOUD), "firewall groups", MAX_NEIGHBOURS)
    return list(map(parse_group, reply))


def set_status(api: PluginApi, group_id: str, status: str) -> None:
    _call(api, "set_firewall_group_status", fwg_id=group_id, status=status)


def confirm_deletion(api: PluginApi, group_id: str) -> None:
    """Delete a group in PENDING_DELETE. Any other would be put in ERROR, or deleted if it is."""
    _call(api, "firewall_group_deleted", fwg_id=group_id)


def _as_cast(group: Group) -> Cast:
    return Cast(NAME, group.id, (group.id, *group.ports), group)


def _changed(arguments: dict[str, Any]) -> Cast:
    return _as_cast(parse_group(arguments.get("firewall_group")))


def _deleted(arguments: dict[str, Any]) -> Cast:
    group = parse_group(arguments.get("firewall_group"), with_rules=False)
    return _as_cast(replace(group, ports=(), has_ports=False))


CASTS = Topic(
    "firewall_agent",
    "1.0",
    {"create_firewall_group": _changed, "update_firewall_group": _changed, "delete_firewall_group": _deleted},
)
# Our plugin names a group and its ports after every change, also one for which neutron-fwaas casts nothing.
PLUGIN_CASTS = Topic(
    FIREWALL_TOPIC, "1.0", {"firewall_group_changed": lambda m: parse(m.get("ids"), list[Text], "ids")}
)


class SavedGroups(SnapshotPart):
    """A snapshot has the group of each of the host's ports, and no other."""

    by_key = (_OF_PORT,)

    def record(
        self, method: str, arguments: dict[str, Any], ask: Callable[[], Any], files: dict[str, Any]
    ) -> Any:
        if method == _OF_PORT:
            saved = files.setdefault(method, {})
            # If the call fails, the list of all groups stands in for it. That is fetched once for a batch.
            saved[arguments["port_id"]] = files.get(_LISTED, {}).get(arguments["port_id"])
            saved[arguments["port_id"]] = ask()
            return saved[arguments["port_id"]]
        if method == _OF_CLOUD:
            reply = ask()
            listed = files[_LISTED] = {port: group for group in reply for port in group["ports"]}
            files[_OF_PORT] = {port: listed.get(port) for port in files.get(_OF_PORT, ())}
            return reply
        return NotImplemented

    def replay(self, method: str, arguments: dict[str, Any], saved: SavedReplies) -> Any:
        return saved.by_key(method, arguments["port_id"]) if method == _OF_PORT else NotImplemented
