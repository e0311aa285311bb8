"""A router that is not distributed: all of it is in one `qrouter-` namespace."""

from l3agent.model.router import FloatingIP
from l3agent.model.router_info import HostSettings, RouterInfo
from l3agent.model.values import Value
from l3agent.routers import gateway, interfaces
from l3agent.state.namespace import Namespace


class LegacyRouter(Value, frozen=True):
    facts: RouterInfo
    host: HostSettings

    def floating_ips(self) -> list[FloatingIP]:
        """Those whose status this component reports."""
        return gateway.associated(self.facts.router) + gateway.forwarding(self.facts, self.host)

    def namespace(self) -> Namespace:
        router = self.facts.router
        return gateway.namespace(
            self.facts,
            self.host,
            name=f"qrouter-{router.id}",
            flavour="legacy",
            inner=interfaces.devices("qr", router.interfaces),
            floating_ips=gateway.associated(router),
            extra_sysctls={},
            proxies_here=lambda _: True,
        )
