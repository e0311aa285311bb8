"""The base of the tests in which `l3agent run` is a process."""

from types import SimpleNamespace

from lab import probes
from lab.waiting import wait_equal
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.neutron import Neutron
from tests.hosts.support import broker
from tests.hosts.support.node import Node, attach


class HostsTestCase(CloudTestCase):
    """Has `cloud`, `neutron` and the `server` that serves it. `rabbit` is [oslo_messaging_rabbit] for all."""

    rabbit = ()

    def setUp(self):
        super().setUp()
        self.server = broker.server(**dict(self.rabbit))
        self.server.script = self.neutron
        self.addCleanup(setattr, self.server, "script", Neutron())

    def attach(self, name, read):
        attach(self, name, read)

    def node(self, name="net1", mode="dvr_snat", **config):
        """A host with a cable to the broker. Options go by section, as for `Cloud.host`."""
        config["DEFAULT"] = {"transport_url": self.server.url, **config.get("DEFAULT", {})}
        host = self.cloud.host(name, mode, oslo_messaging_rabbit=dict(self.rabbit), **config)
        broker.connect(host.netns)
        return Node(self, host)

    def site(self, *nodes, **attributes):
        """A router on these hosts, with its `external` and `network`, a `vm` and the `outside`."""
        external, network = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.0.0.0/24")
        router = self.cloud.router(external, network, hosts=[node.host for node in nodes], **attributes)
        vm = self.cloud.vm(network, nodes[0].host if router.distributed else None)
        outside = self.cloud.outside(external)
        return SimpleNamespace(router=router, external=external, network=network, vm=vm, outside=outside)

    def notify(self, *routers):
        """Send the classic notification to the routers' hosts. It does not wait."""
        self.cloud.wire()
        for name in self.cloud.hosts:
            if ids := [router.id for router in routers if router in self.neutron.routers_on(name)]:
                self.server.cast(name, "routers_updated", "1.1", routers=ids)

    def assert_routes(self, site, seen_as=None):
        """Wait until the VM's connections reach the outside from this address, or else the gateway's."""
        wait_equal(
            seen_as or site.router.gateway.ipv4,
            lambda: probes.tcp_source(site.vm, site.outside, FAR[4], timeout=1),
            "a connection through the router",
        )
