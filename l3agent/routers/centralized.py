"""The SNAT of a DVR router, in `snat-` on the hosts where the router is scheduled."""

from typing import ClassVar

from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.router import FloatingIP
from l3agent.routers import gateway, interfaces
from l3agent.routers.component import RouterComponent
from l3agent.state.namespace import Namespace


class CentralizedDvrComponent(RouterComponent, frozen=True):
    type: ClassVar[ComponentType] = ComponentType.CENTRALIZED

    def translated_floating_ips(self) -> list[FloatingIP]:
        """The floating IPs of ports that are unbound, or on a host without external access."""
        return [ip for ip in gateway.associated_floating_ips(self.info.router) if ip.dvr_snat_bound]

    def namespace(self) -> Namespace:
        router = self.info.router
        return gateway.namespace(
            self.info,
            self.host,
            name=NamespaceId.snat(router.id),
            component=self.type,
            inner=interfaces.devices("sg", router.snat_interfaces if router.gw_port else ()),
            floating_ips=self.translated_floating_ips(),
            extra_sysctls={
                "net/ipv4/ip_nonlocal_bind": 1,
                # The stock agent turns this off, and a floating IP's streams then end at a failover.
                "net/netfilter/nf_conntrack_tcp_loose": 1,
            },
        )
