"""`fg-` ports that a stock server has failed to delete."""

from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.sites import PATIENT, seen_as


class StockServerTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(l3agent={"agent_gateway_port_grace": 0})
        self.external, self.red = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.1.1.0/24")
        self.router = self.cloud.router(self.external, self.red, hosts=[self.host], distributed=True)
        self.key = (self.host.name, self.external.id)

    def delete_router(self):
        self.neutron.routers.remove(self.router)
        self.cloud.notify(self.router)

    def test_the_port_stays_while_its_router_has_a_gateway_and_goes_afterwards(self):
        self.host.start_agent()
        port, pulls = self.neutron.agent_gateways[self.key], []
        self.neutron.after_call = lambda name, _: name == "bulk_pull" and pulls.append(name)
        self.router.admin_state_up = False
        self.cloud.notify(self.router)
        self.assertEqual(set(), self.host.namespaces())
        wait_for(lambda: len(pulls) > 1, "the agent to ask twice", PATIENT)
        self.assertEqual({self.key: port}, self.neutron.agent_gateways)
        self.delete_router()
        wait_equal({}, lambda: dict(self.neutron.agent_gateways), "the port to go", PATIENT)

    def test_a_router_that_arrives_during_the_deletion_gets_a_new_port(self):
        outside, guest = self.cloud.outside(self.external), self.cloud.vm(self.red, self.host)
        self.host.start_agent()
        old, arrived = self.neutron.agent_gateways[self.key], []

        def arrive(name, _):
            if name == "delete_agent_gateway_port" and not arrived:
                router = self.cloud.router(self.external, self.red, hosts=[self.host], distributed=True)
                arrived.append(router)
                self.cloud.notify(router)

        self.neutron.before_call = arrive
        self.delete_router()
        wait_for(lambda: self.neutron.agent_gateways.get(self.key, old) is not old, "a new port", PATIENT)
        self.host.settle()
        devices = {link["ifname"] for link in self.host.namespace(f"fip-{self.external.id}").show("link")}
        new = self.neutron.agent_gateways[self.key]
        self.assertEqual({new.device("fg")}, {name for name in devices if name.startswith("fg-")})
        guest.ip("neighbour flush all")
        self.assertEqual(arrived[0].gateway.ipv4, seen_as(guest, outside, FAR[4]))
