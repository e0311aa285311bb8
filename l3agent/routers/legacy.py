"""A router that is not distributed: all of it is in one `qrouter-` namespace."""

from typing import ClassVar

from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.router import FloatingIP
from l3agent.routers import gateway, interfaces
from l3agent.routers.component import RouterComponent
from l3agent.state.namespace import Namespace


class LegacyRouter(RouterComponent, frozen=True):
    type: ClassVar[ComponentType] = ComponentType.LEGACY

    def translated_floating_ips(self) -> list[FloatingIP]:
        return gateway.associated_floating_ips(self.info.router)

    def namespace(self) -> Namespace:
        router = self.info.router
        return gateway.namespace(
            self.info,
            self.host,
            name=NamespaceId.qrouter(router.id),
            component=self.type,
            inner=interfaces.devices("qr", router.interfaces),
            floating_ips=self.translated_floating_ips(),
            extra_sysctls={},
        )
