"""A host with more routers than select() has descriptors for."""

from l3agent.dataplane.requirements import raise_file_limit
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.sites import seen_as
from tests.tiers import release

# Each holds three sockets.
HA_ROUTERS = 350


@release
class ManyRoutersTest(CloudTestCase):
    def test_nftables_is_still_programmed(self):
        raise_file_limit()
        host, neutron = self.cloud.host(), self.neutron
        for _ in range(HA_ROUTERS):
            router = neutron.router(None, hosts=[host], ha=True)
            # So no keepalived starts.
            port = router.ha_ports[host.name] = neutron.ha_network.port(
                "network:router_ha_interface", host.name
            )
            port.status = "DOWN"
        host.apply()
        self.assertEqual(HA_ROUTERS, len(host.news().ha_roles))

        external, network = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.1.1.0/24")
        outside, guest = self.cloud.outside(external), self.cloud.vm(network, host)
        router = self.cloud.router(external, network, hosts=[host])
        host.apply()
        self.assertEqual(router.gateway.ipv4, seen_as(guest, outside, FAR[4]))
