"""What each `agent_mode` lets a host have. The agent, the plugin and the commands all go by these rules."""

from collections.abc import Mapping
from typing import Literal

from neutron_lib import constants

AgentMode = Literal["legacy", "dvr", "dvr_snat", "dvr_no_external"]


def reported_in(configurations: Mapping[str, object]) -> str:
    """The mode of an agent that reports these `configurations`."""
    return str(configurations.get(constants.L3_AGENT_MODE, constants.L3_AGENT_MODE_LEGACY))


def takes_scheduled(mode: str) -> bool:
    """Whether any router can be scheduled to the host."""
    return mode in (constants.L3_AGENT_MODE_LEGACY, constants.L3_AGENT_MODE_DVR_SNAT)


def may_be_bound(mode: str, distributed: bool) -> bool:
    """Whether the host can hold a legacy router, or a DVR router's centralized component."""
    return mode == constants.L3_AGENT_MODE_DVR_SNAT if distributed else takes_scheduled(mode)


def has_fip_namespaces(mode: str) -> bool:
    """Whether its distributed components reach the external network by themselves."""
    return mode in (constants.L3_AGENT_MODE_DVR, constants.L3_AGENT_MODE_DVR_SNAT)


def takes_distributed(mode: str) -> bool:
    return has_fip_namespaces(mode) or mode == constants.L3_AGENT_MODE_DVR_NO_EXTERNAL
