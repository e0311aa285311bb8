"""A router that is not distributed: all of it is in one `qrouter-` namespace."""

from l3agent.dataplane.wanted.namespace import Namespace
from l3agent.model.facts import Facts, Host
from l3agent.model.router import FloatingIP
from l3agent.model.values import Value
from l3agent.routers import edge, pieces


class LegacyRouter(Value, frozen=True):
    facts: Facts
    host: Host

    def floating_ips(self) -> list[FloatingIP]:
        """Those whose status this component reports."""
        return edge.associated(self.facts.router) + edge.forwarding(self.facts, self.host)

    def namespace(self) -> Namespace:
        router = self.facts.router
        return edge.namespace(
            self.facts,
            self.host,
            name=f"qrouter-{router.id}",
            flavour="legacy",
            inner=pieces.devices("qr", router.interfaces),
            floating_ips=edge.associated(router),
            extra_sysctls={},
            proxies_here=lambda _: True,
        )
