"""The SNAT of a DVR router, in `snat-` on the hosts where the router is scheduled."""

from l3agent.model.router import FloatingIP
from l3agent.model.router_info import HostSettings, RouterInfo
from l3agent.model.values import Value
from l3agent.routers import gateway, interfaces
from l3agent.state.namespace import Namespace


class CentralizedDvrComponent(Value, frozen=True):
    facts: RouterInfo
    host: HostSettings

    def _translated(self) -> list[FloatingIP]:
        """The floating IPs of ports that are unbound, or on a host without external access."""
        return [ip for ip in gateway.associated(self.facts.router) if ip.dvr_snat_bound]

    def floating_ips(self) -> list[FloatingIP]:
        """Those whose status this component reports."""
        return self._translated() + gateway.forwarding(self.facts, self.host)

    def namespace(self) -> Namespace:
        router = self.facts.router
        return gateway.namespace(
            self.facts,
            self.host,
            name=f"snat-{router.id}",
            flavour="centralized",
            inner=interfaces.devices("sg", router.snat_interfaces if router.gw_port else ()),
            floating_ips=self._translated(),
            extra_sysctls={
                "net/ipv4/ip_nonlocal_bind": 1,
                # A flooded packet from the middle of another host's connection must not start one here.
                "net/netfilter/nf_conntrack_tcp_loose": 0,
            },
            proxies_here=lambda proxy: not proxy.host_has_external,
        )
