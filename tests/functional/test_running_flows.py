"""A flow that never stops sending follows each change of translation, under the running agent."""

from tests.functional.support.cloud import FAR
from tests.functional.support.flows import Flow
from tests.functional.support.sites import BRIEF, SiteTestCase


class LegacyTest(SiteTestCase):
    def setUp(self):
        super().setUp()
        self.network = self.cloud.network("10.1.1.0/24")
        self.add_router(self.cloud.network("203.0.113.0/24"), self.network)
        self.vm = self.cloud.vm(self.network, self.compute)
        self.floating = self.router.add_floating_ip(self.vm)
        for host in dict.fromkeys([self.net, self.compute]):
            host.start_agent()

    def associate(self, associated):
        self.router.floating_ips = [self.floating] if associated else []
        self.cloud.notify(self.router)

    def test_an_incoming_flow_resumes_with_its_floating_ip(self):
        flow = Flow(self, self.outside, self.vm, self.floating.address).open()
        # Upstream goes on sending to the MAC that it knows.
        (entry,) = self.outside.show(f"neighbour show {self.floating.address}")
        self.outside.ip(f"neighbour replace {self.floating.address} dev eth0 lladdr {entry['lladdr']}")
        for _ in range(2):
            self.associate(False)
            self.assertIsNone(flow.ask(BRIEF))
            self.associate(True)
            self.assertTrue(flow.ask() and flow.answer())

    def test_an_outgoing_flow_has_the_source_that_a_new_one_would(self):
        flow = Flow(self, self.vm, self.outside, FAR[4]).open()
        gateway = self.router.gateway.ipv4
        for associated, source in ((False, gateway), (True, self.floating.address), (False, gateway)):
            self.associate(associated)
            self.assertEqual((source, True), (flow.ask(), flow.answer()))

        self.route_from_outside(self.network, self.router.gateway)
        for enabled, source in ((False, self.vm.ipv4), (True, gateway)):
            self.router.enable_snat = enabled
            self.cloud.notify(self.router)
            self.assertEqual((source, True), (flow.ask(), flow.answer()))

    def test_an_incoming_flow_follows_its_address_from_a_floating_ip_to_a_forwarding_and_back(self):
        other = self.cloud.vm(self.network, self.compute)
        flow, elsewhere = (
            Flow(self, self.outside, vm, self.floating.address, 5000) for vm in (self.vm, other)
        )
        flow.open()
        self.floating.port = None
        self.neutron.forward(self.floating, "udp", 5000, other.ipv4, 5000)
        self.cloud.notify(self.router)
        self.outside.ip("neighbour flush all")
        flow.send()
        self.assertEqual("203.0.113.1", elsewhere.receive())

        self.floating.port = self.vm.port
        self.neutron.objects["PortForwarding"].clear()
        self.cloud.notify(self.router)
        self.outside.ip("neighbour flush all")
        self.assertTrue(flow.ask() and flow.answer())


class DistributedTest(LegacyTest):
    distributed = True
