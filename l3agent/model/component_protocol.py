"""The names and rules that the server plugin shares with its clients."""

from collections.abc import Mapping

RPC_NAMESPACE = "l3_components"
RPC_VERSION = "1.0"
FEATURES = ("neighbours", "release_agent_gateway_ports", "typed_notifications")
EXTENSION_ALIAS = "l3-components"
# In an agent's `configurations`: the protocol that it has found the server to speak.
PROTOCOL_KEY = "protocol"

# How many shared networks may lie between a port's own router and another that its host needs.
# A stock agent's full sync goes this far: the id query adds one step, and `sync_routers` another.
RELATED_STEPS = 2


def speaks_components(configurations: Mapping[str, object]) -> bool:
    """Whether an agent that reports these `configurations` understands typed notifications."""
    return str(configurations.get("component_rpc_version")).split(".")[0] == RPC_VERSION.split(".")[0]


def protocol_name(has_plugin: bool | None) -> str | None:
    return {None: None, True: "per-component", False: "classic"}[has_plugin]


def has_yet_to_notice_plugin(configurations: Mapping[str, object]) -> bool:
    """Given that the server has it."""
    return speaks_components(configurations) and configurations.get(PROTOCOL_KEY) == protocol_name(False)
