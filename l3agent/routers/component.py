"""What the three types of component have in common, and which of them a host has."""

from typing import ClassVar

from l3agent.model import agent_modes
from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP, Port, Router, RouterInfo
from l3agent.model.values import Value
from l3agent.state.namespace import Namespace


class RouterComponent(Value, frozen=True):
    """Decides one namespace's wanted state, without any feature. Equal components decide alike."""

    type: ClassVar[ComponentType]

    info: RouterInfo
    host: HostSettings

    @property
    def holder(self) -> Port | None:
        """The external port at which its floating IPs' packets arrive."""
        return self.info.router.gw_port

    def held_floating_ips(self) -> list[FloatingIP]:
        """The floating IPs that `holder` answers for, with those of port forwardings."""
        return [*self.translated_floating_ips(), *self.info.router.forwarding_ips]

    def translated_floating_ips(self) -> list[FloatingIP]:
        """The floating IPs whose one-to-one NAT is in this namespace."""
        raise NotImplementedError

    def reported_floating_ips(self) -> list[FloatingIP]:
        """The floating IPs whose status this component reports."""
        return self.translated_floating_ips()

    def namespace(self) -> Namespace:
        raise NotImplementedError


def component_here(
    router: Router, queried: ComponentType, host: HostSettings, *, from_plugin: bool = False
) -> ComponentType | None:
    """The component that a router in the server's reply stands for, in answer to one query.

    The plugin lists a router only if the host has the queried component. A stock reply proves less.
    """
    if not router.admin_state_up or not (router.gw_port or host.internal_only_routers):
        return None
    if queried is ComponentType.DISTRIBUTED:
        return queried if router.distributed and agent_modes.takes_distributed(host.mode) else None
    if (router.ha and router.ha_interface is None) or not agent_modes.may_be_bound(
        host.mode, router.distributed
    ):
        return None
    if not router.distributed:
        return ComponentType.LEGACY
    scheduled_here = from_plugin or router.gw_port_host == host.name
    return ComponentType.CENTRALIZED if router.ha or (router.gw_port and scheduled_here) else None


def why_not_here(router: Router, host: HostSettings) -> str:
    """For a router of which this host has no component, though the server has listed it."""
    if not router.admin_state_up:
        return "it is disabled"
    if not (router.gw_port or host.internal_only_routers):
        return "it has no gateway, and handle_internal_only_routers is off"
    if router.distributed or not agent_modes.may_be_bound(host.mode, router.distributed):
        return (
            f"an agent in {host.mode} mode cannot serve a {'DVR' if router.distributed else 'legacy'} router"
        )
    return "it has no HA port on this host"
