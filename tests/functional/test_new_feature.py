"""A feature is one object: this one needs no change outside this file."""

from l3agent.features.feature import Feature
from l3agent.model.parsing import parse
from l3agent.model.values import PortNumber, Text, Value
from l3agent.rpc.topics import Topic
from l3agent.rpc.transport import Method
from l3agent.state.feature_table import FilterChain, TablePart
from lab import probes
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.sites import PATIENT, arrives


class Block(Value, frozen=True):
    id: Text
    port: PortNumber


class PortBlocking(Feature):
    name = "port_blocking"
    extensions = ("port_blocking",)
    topics = (Topic("port-blocks", "1.0", {"blocks_changed": lambda message: [message["router_id"]]}),)
    saved_as = tuple[Block, ...]

    def fetch(self, calls, router, component, current):
        return parse(calls.api.call(Method("get_blocks"), router_id=router.id), self.saved_as, "blocks")

    def extend(self, wanted, component, data):
        parts = (
            TablePart(
                f"block {block.id}",
                (FilterChain("drop_blocked", (f"udp dport {block.port} drop",), "forward"),),
            )
            for block in data or ()
        )
        return wanted.with_table(self.name, parts, provisional=data is None)

    def statuses(self, data, outcome):
        failed = any(not f.change or f.change.feature == self.name for f in outcome.failures)
        return {block.id: "ERROR" if failed else "ACTIVE" for block in data}

    def report(self, api, router_id, statuses):
        api.call(Method("set_block_statuses"), statuses=statuses)


class NewFeatureTest(CloudTestCase):
    def test_from_its_message_to_its_rule_and_its_status(self):
        host = self.cloud.host(agent={"extensions": "port_blocking"})
        host.features = [PortBlocking]
        external, network = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.1.1.0/24")
        router = self.cloud.router(external, network, hosts=[host])
        guest, outside = self.cloud.vm(network, host), self.cloud.outside(external)
        blocks, statuses = [], {}
        self.neutron.rpc_get_blocks = lambda router_id: blocks
        self.neutron.rpc_set_block_statuses = lambda **told: statuses.update(told["statuses"])

        def passes(port):
            return probes.udp_exchange(guest, outside, FAR[4], port, timeout=PATIENT)[0] is not None

        def announce():
            host.agent.endpoints["port-blocks"][0].blocks_changed({}, router_id=router.id)

        host.start_agent()
        self.assertTrue(passes(5000))
        blocks.append({"id": "first", "port": 5000})
        announce()
        wait_equal({"first": "ACTIVE"}, lambda: statuses, "the status", PATIENT)
        self.assertEqual((False, True), (arrives(guest, outside, FAR[4], 5000), passes(5001)))

        # A reply that is no good leaves the table as it is.
        blocks.append({"id": "second", "port": "5001 accept"})
        host.restart()
        host.start_agent(wait=False)
        wait_for(lambda: "Keeping the last good state" in self.log.output, "the complaint", PATIENT)
        host.wait_until_synced()
        self.assertFalse(arrives(guest, outside, FAR[4], 5000))

        blocks.clear()
        announce()
        edge = host.namespace(router.qrouter)
        wait_equal("table inet l3agent\n", lambda: edge.run("nft", "list tables"), "its table to go", PATIENT)
        self.assertTrue(passes(5000))
