"""The names and rules that the plugin shares with its clients. Imports nothing of Neutron."""

import enum
from collections.abc import Mapping

NAMESPACE = "l3_components"
VERSION = "1.0"
FEATURES = ("neighbours", "release_agent_gateway_ports", "typed_notifications")
EXTENSION_ALIAS = "l3-components"

# How many shared networks may lie between a port's own router and another that its host needs.
# A stock agent's full sync goes this far: the id query adds one step, and `sync_routers` another.
RELATED_STEPS = 2


class Component(enum.StrEnum):
    CENTRALIZED = "centralized"
    DISTRIBUTED = "distributed"


def speaks_components(configurations: Mapping[str, object]) -> bool:
    """Whether an agent that reports these `configurations` understands typed notifications."""
    return str(configurations.get("component_rpc_version")).split(".")[0] == VERSION.split(".")[0]


def agent_mode(configurations: Mapping[str, object]) -> str:
    return str(configurations.get("agent_mode", "legacy"))


def may_be_bound(mode: str, distributed: bool) -> bool:
    """Whether an agent in this mode can hold a legacy router, or a DVR router's centralized component."""
    return mode == "dvr_snat" or (mode == "legacy" and not distributed)


def takes_distributed(mode: str) -> bool:
    return mode in ("dvr", "dvr_snat", "dvr_no_external")
