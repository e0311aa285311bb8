"""What the three types of component have in common."""

from typing import ClassVar

from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP
from l3agent.model.router_info import RouterInfo
from l3agent.model.values import Value
from l3agent.state.namespace import Namespace


class RouterComponent(Value, frozen=True):
    """Decides the wanted state of one namespace, without any feature. Equal components decide alike."""

    type: ClassVar[ComponentType]

    info: RouterInfo
    host: HostSettings

    def translated_floating_ips(self) -> list[FloatingIP]:
        """Those whose one-to-one NAT is in this namespace."""
        raise NotImplementedError

    def reported_floating_ips(self) -> list[FloatingIP]:
        """Those whose status this component reports."""
        return self.translated_floating_ips()

    def namespace(self) -> Namespace:
        raise NotImplementedError
