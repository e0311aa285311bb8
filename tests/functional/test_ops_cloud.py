"""`status --cloud`, with real agents. tests/fullstack/test_keystone.py has the API and the broker too."""

import contextlib
import types

from l3agent.cli import cloud
from l3agent.errors import NoListener
from l3agent.model.component_protocol import RPC_VERSION
from lab.waiting import wait_equal
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.operations import Broker, ask, operate, run


class BrokerWithoutOld(Broker):
    def call(self, method, arguments, timeout=None):
        if method.server == "old":
            raise NoListener("no queue")
        return super().call(method, arguments, timeout)


class StatusTest(CloudTestCase):
    def test_what_is_known_to_be_wrong_outweighs_a_missing_host(self):
        net1, net2 = self.cloud.host("net1"), self.cloud.host("net2")
        router = self.cloud.router(None, self.cloud.network("10.1.1.0/24"), hosts=[net1], name="web\x1b")
        router.routes = [("198.18.0.0/24", "192.0.2.77")]
        ours = {"component_rpc_version": RPC_VERSION}
        agents = [types.SimpleNamespace(host=name, configuration=ours) for name in ("net1", "net2")]
        network = types.SimpleNamespace(agents=lambda **filters: agents)
        reached = contextlib.nullcontext(cloud.Cloud(network, BrokerWithoutOld(self.cloud)))
        self.patch(cloud, "connect", lambda given: reached)
        for host in (net1, net2):
            operate(self, host)

        status, text = run(net1, "status", "--os-cloud", "any")
        self.assertEqual(0, status, text)
        self.assertRegex(
            text, r"\nnet2 .* yes .*\n\nunhealthy on net1:\n.*\n.* web\\x1b (.*\n)+.* route +198.18.0.0/24"
        )
        self.assertEqual(
            ["net1"], [row["host"] for row in ask(net1, "status", "--cloud", "--unhealthy")["hosts"]]
        )

        agents.append(types.SimpleNamespace(host="old", configuration=ours))
        status, text = run(net1, "status", "--cloud")
        self.assertEqual(3, status)
        self.assertIn("missing: the agent on old is not running, or is older than this command", text)

        router.overrides["routes"] = 7
        net1.classic.routers_updated({}, routers=[router.id])
        wait_equal(1, lambda: run(net1, "status", "--cloud")[0], "the bad reply to show")
